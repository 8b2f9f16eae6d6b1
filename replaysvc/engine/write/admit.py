"""Admission: what an upload or a change of settings means for a dataset, without changing it."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from replaysvc.engine.limits import Limits
from replaysvc.engine.state.catalog import Catalog, is_summed
from replaysvc.engine.state.limiter import check_limiter
from replaysvc.storage.records import Append, Configure, Entry, StoredTable
from replaysvc_client._core.arrays import Columns, raw_bytes
from replaysvc_client._core.checks import brief, check_count, check_seconds
from replaysvc_client._core.codecs import CODECS, DEFAULT_CODEC, rows_per_chunk
from replaysvc_client._core.info import BUDGETS, DatasetSettings
from replaysvc_client._core.schema import Schema, Table
from replaysvc_client._core.update import MAX_SERIALS, ROW_BITS
from replaysvc_client._core.upload import Upload, check_is_first
from replaysvc_client.errors import Conflict, InvalidInput, NotFound

# Reads all fields of an episode's rows: (id, start, stop).
ReadRows = Callable[[str, int, int], Columns]
_MAX_ROWS = 1 << ROW_BITS


@dataclasses.dataclass
class Receipt:
    """What an upload did. `rows` is each episode's row count afterwards."""

    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    running: dict[str, bool] = dataclasses.field(default_factory=dict)
    erased: list[str] = dataclasses.field(default_factory=list)
    stored: int = 0


def admit_upload(
    catalog: Catalog, upload: Upload, limits: Limits, next_serial: int, read_rows: ReadRows
) -> tuple[Append | None, Receipt]:
    """The record that stores what is new in the upload; None if it is all a repeat."""
    entries, repeats, receipt = _locate(catalog, upload, next_serial)
    later = [False] * len(upload.tables)
    for entry in (*entries, *repeats):
        if entry.rows and entry.offset + entry.rows > 1:
            later[entry.table] = True
    pairs = list(zip(upload.tables, later, strict=True))
    for table in upload.tables:
        limits.check("max_fields", len(table.columns), "the number of fields")
    schema = catalog.schema.absorb(pairs)
    limits.check_schema(schema, catalog.schema)
    # What the rows will take here, with the small fields that they leave out.
    size = sum(
        table.rows * field.row_bytes
        for table in upload.tables
        for name, field in schema.fixed.items()
        if name in table.columns or field.storage == "memory"
    )
    limits.check("max_decoded_bytes", size, "the size of the rows in bytes")
    tables = [schema.conform(table, flag) for table, flag in pairs]
    for number, columns in enumerate(tables):
        flags = columns.pop("is_first", None)
        if flags is not None and flags.any():
            for entry in (*repeats, *entries):
                if entry.table == number:
                    rows = flags[entry.start : entry.start + entry.rows]
                    check_is_first(rows, entry.offset, entry.episode)
    for entry in repeats:
        _compare(catalog, entry, tables[entry.table], read_rows)
    if not entries:
        return None, receipt
    opened = sum(receipt.running[entry.episode] for entry in entries if entry.offset == 0)
    if opened:
        running = len(catalog.touched) + opened
        limits.check("max_running_episodes", running, "the number of running episodes")
    stored = [
        _stored(table, columns, schema)
        for table, columns in zip(upload.tables, tables, strict=True)
    ]
    changed = None if schema is catalog.schema else schema
    return Append(
        time.time(), stored, _summed(entries, tables, schema), upload.limited, changed
    ), receipt


def _locate(
    catalog: Catalog, upload: Upload, next_serial: int
) -> tuple[list[Entry], list[Entry], Receipt]:
    """Split the runs into new rows and rows that repeat stored ones."""
    table, receipt = catalog.table, Receipt()
    serials: dict[str, int] = {}
    reached: dict[str, int] = {}
    ended: dict[str, int] = {}
    entries, repeats = [], []
    starts, tick, born = [0] * max(1, len(upload.tables)), 0, 0
    for run in upload.runs:
        episode = run.episode
        if episode not in serials:
            if (slot := table.slots.get(episode)) is not None:
                state = table.serial.item(slot), table.stop.item(slot), table.running.item(slot)
            elif (rows := catalog.tombstones.get(episode)) is not None:
                state = -1, rows, False
                receipt.erased.append(episode)
            elif next_serial >= MAX_SERIALS:
                raise InvalidInput(
                    f"a dataset takes {MAX_SERIALS} episodes in its life; use another"
                )
            else:
                state = next_serial, 0, True
                next_serial += 1
            serials[episode], receipt.rows[episode], receipt.running[episode] = state
        have = receipt.rows[episode]
        offset = reached.get(episode, have) if run.offset is None else run.offset
        if offset != reached.get(episode, offset):
            raise InvalidInput(f"the runs of episode {brief(episode)} do not follow each other")
        stop = reached[episode] = offset + run.rows
        start = starts[run.table]
        starts[run.table] += run.rows
        first_tick, last_tick = run.ticks or (tick, tick + run.rows - 1)
        tick += run.rows
        if stop > have and not receipt.running[episode]:
            ended[episode] = have
            continue
        if offset > have or (run.end and stop < have):
            doing = f"start at row {offset}" if offset > have else f"end after {stop}"
            raise Conflict(
                f"episode {brief(episode)} has {have} rows, so this write cannot {doing}",
                episode=episode,
                rows=have,
            )
        if not stop and not have:
            raise NotFound(f"there is no episode {brief(episode)}, and no rows were given for it")
        if stop > _MAX_ROWS:
            raise InvalidInput(f"an episode takes at most {_MAX_ROWS} rows; start another")
        repeated = min(have, stop) - offset
        if repeated:
            repeats.append(
                Entry(episode, serials[episode], offset, run.table, start, repeated, False)
            )
        if stop > have or (run.end and receipt.running[episode]):
            if not have:
                # Erasure relies on episodes being born in the order of their serials.
                first_tick = born = max(born, first_tick)
            where = (have, run.table, start + repeated, stop - have, run.end)
            ticks = first_tick, max(last_tick, first_tick)
            entries.append(Entry(episode, serials[episode], *where, *ticks, tags=run.tags))
            receipt.rows[episode], receipt.running[episode] = stop, not run.end
            receipt.stored += stop - have
    if ended:
        episode, rows = next(iter(ended.items()))
        raise Conflict(
            f"episode {brief(episode)} has ended with {rows} rows and takes no more",
            episode=episode,
            rows=rows,
            ended=ended,
        )
    return entries, repeats, receipt


def _compare(catalog: Catalog, entry: Entry, columns: Columns, read_rows: ReadRows) -> None:
    """A repeat must equal what is stored, bit for bit, as far as that is still held."""
    slot = catalog.table.slots.get(entry.episode)
    if slot is None:
        return
    first, stop = max(entry.offset, catalog.table.first.item(slot)), entry.offset + entry.rows
    if first >= stop:
        return
    for name, stored in read_rows(entry.episode, first, stop).items():
        if name in columns:
            given = columns[name][entry.start + first - entry.offset : entry.start + entry.rows]
            if (given.dtype, given.shape) == (stored.dtype, stored.shape):
                same = np.array_equal(raw_bytes(given), raw_bytes(stored))
            else:
                same = not given.any() and not stored.any()
        else:
            same = name == "is_first" or not stored.any()
        if not same:
            rows = catalog.table.stop.item(slot)
            raise Conflict(
                f"episode {brief(entry.episode)} has {rows} rows, and field {brief(name)} of "
                f"rows {first} to {stop - 1} differs from what this write holds",
                episode=entry.episode,
                rows=rows,
            )


def _stored(given: Table, columns: Columns, schema: Schema) -> StoredTable:
    """A table's conformed columns, with the large ones compressed unless they arrived so."""
    table = StoredTable(given.rows, dict(columns), {})
    for name, column in columns.items():
        field = schema.fields[name]
        if field.storage == "chunks":
            as_sent = column is given.columns[name] and field.codec == DEFAULT_CODEC
            sent = given.chunks.get(name) if as_sent else None
            table.columns[name] = sent or CODECS[field.codec].encode_column(column)
            table.chunk_rows[name] = rows_per_chunk(field.row_bytes)
    return table


def _summed(entries: list[Entry], tables: list[Columns], schema: Schema) -> list[Entry]:
    """The entries, each with the sums of its rows' rewards and logs."""
    logs, summed = [name for name in schema.fields if is_summed(name, schema)], []
    with np.errstate(all="ignore"):
        for entry in entries:
            columns = tables[entry.table] if entry.rows else {}
            rows = slice(entry.start, entry.start + entry.rows)
            sums = {
                name: float(columns[name][rows].sum(dtype=np.float64))
                for name in ("reward", *logs)
                if name in columns
            }
            summed.append(entry._replace(score=sums.pop("reward", 0.0), logs=sums or None))
    return summed


def admit_settings(catalog: Catalog, given: DatasetSettings, limits: Limits) -> Configure | None:
    """The record that applies the settings given; None if they are in force already."""
    settings, schema = catalog.settings, catalog.schema
    for key in BUDGETS:
        size = catalog.steps if key == "max_steps" else catalog.stored_bytes
        if key in given:
            budget = check_count(given[key], key)
            if 0 < budget < size and budget != getattr(settings, key) and not given.get("shrink"):
                raise Conflict(
                    f"{key}={budget} is below the current size of {size}, so it would erase data: "
                    "pass shrink=True if you mean that"
                )
            changes: dict[str, Any] = {key: budget}
            settings = dataclasses.replace(settings, **changes)
    if "idle_timeout" in given:
        seconds = check_seconds(given["idle_timeout"], "idle_timeout") or 0.0
        settings = dataclasses.replace(settings, idle_timeout=seconds)
    if "fields" in given:
        limits.check("max_fields", len(given["fields"]), "the number of fields")
        schema = schema.declare(given["fields"], empty=not catalog.counters.total_episodes)
    if "precision" in given:
        if given["precision"] not in (16, 32):
            raise InvalidInput(f"precision must be 16 or 32, got {brief(given['precision'])}")
        schema = schema.with_precision(int(given["precision"]))
    limits.check_schema(schema, catalog.schema)
    limiter = old = catalog.limiter.settings() if catalog.limiter else None
    if "limiter" in given:
        limiter = check_limiter(given["limiter"], catalog.limiter)
    sharing = given.get("sharing", catalog.sharing)
    same = (settings, limiter, sharing) == (catalog.settings, old, catalog.sharing)
    if same and schema is catalog.schema:
        return None
    return Configure(settings, schema, limiter, sharing)
