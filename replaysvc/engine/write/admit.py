"""Admission: what an upload or a change of settings means for a dataset, without changing it."""

import dataclasses
import functools
import json
import time
from collections.abc import Callable

import numpy as np

from replaysvc.engine.limits import Limits
from replaysvc.engine.state.catalog import Catalog, is_summed
from replaysvc.engine.state.limiter import check_limiter
from replaysvc.engine.write.absence import mark_undrawn, settle_absent
from replaysvc.engine.write.episode_values import with_episode_values
from replaysvc.engine.write.runs import LocatedRuns, Receipt, Repeat, going_on
from replaysvc.storage.records import Append, Configure, Entries, SetTags, StoredTable
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.checks import brief, check_about, check_seconds
from replaysvc_core.codecs import CODECS, DEFAULT_CODEC
from replaysvc_core.errors import Conflict, InvalidInput
from replaysvc_core.fields import unexpected_bytes
from replaysvc_core.fields.names import SET
from replaysvc_core.info import DatasetSettings, check_budget
from replaysvc_core.schema import FLAG, Schema, Table
from replaysvc_core.strings import is_bytes
from replaysvc_core.upload import Upload, packed

# Reads an episode's rows, with their values packed: (id, start, stop, fields).
ReadRows = Callable[[str, int, int, list[str]], Columns]
_NO_ROWS = np.zeros((0, 2), np.int64)


def admit_upload(
    catalog: Catalog, upload: Upload, limits: Limits, next_serial: int, read_rows: ReadRows
) -> tuple[Append | SetTags | None, Receipt]:
    """The record that stores what is new in the upload; None if it is all a repeat."""
    if simple := going_on(catalog, upload):
        runs, past_first_row, (entries, receipt) = None, [True], simple
    else:
        runs = LocatedRuns(catalog, upload, limits, next_serial)
        past_first_row, entries, receipt = (
            runs.past_first_row(len(upload.tables)),
            runs.entries(),
            runs.receipt,
        )
        if len(firsts := runs.rows_0()):
            cleared = [
                catalog.schema.without_filler(table, firsts[firsts[:, 0] == number, 1])
                for number, table in enumerate(upload.tables)
            ]
            upload = dataclasses.replace(upload, tables=cleared)
    for table in upload.tables:
        limits.check("max_fields", len(table.columns), "the number of fields")
    schema = catalog.schema.absorb(zip(upload.tables, past_first_row, strict=False))
    limits.check_schema(schema, catalog.schema)
    if schema.per_episode and upload.tables:
        upload = dataclasses.replace(upload, tables=with_episode_values(catalog, schema, upload))
    pairs = list(zip(upload.tables, past_first_row, strict=False))
    # What the rows will take here, with the small fields that they leave out.
    size = sum(
        table.rows * field.packed_bytes
        for table in upload.tables
        for name, field in schema.fixed.items()
        if name in table.columns or field.storage == "memory"
    )
    limits.check("max_decoded_bytes", size, "the size of the rows in bytes")
    conformed = [Table(table.rows, schema.conform(table, flag)) for table, flag in pairs]
    tables = [table.columns for table in packed(conformed, upload.runs, schema, {})]
    has_absent = any(not schema.set_flags.keys().isdisjoint(columns) for columns in tables)
    for number, columns in enumerate(tables):
        if has_absent:
            edges = (runs.rows_0(), runs.last_rows()) if runs else (_NO_ROWS, _NO_ROWS)
            settle_absent(schema, columns, *(rows[rows[:, 0] == number, 1] for rows in edges))
        flags = columns.pop("is_first", None)
        if runs and flags is not None and flags.any():
            runs.check_is_first(number, flags)
    for repeat in runs.repeats() if runs else ():
        _compare(catalog, repeat, tables[repeat.table], read_rows)
    if not len(entries.score):
        return SetTags(entries.tags) if entries.tags else None, receipt
    if entries.ids and (opened := int(np.count_nonzero(receipt.running[-len(entries.ids) :]))):
        running = catalog.running + opened
        limits.check("max_running_episodes", running, "the number of running episodes")
    stored = [
        _stored(table, columns, schema)
        for table, columns in zip(upload.tables, tables, strict=True)
    ]
    if has_absent:
        mark_undrawn(schema, tables, entries, functools.partial(_was_rewarded, catalog, read_rows))
    changed = None if schema is catalog.schema else schema
    _add_sums(entries, tables, schema)
    return Append(time.time(), stored, entries, upload.limited, changed), receipt


def _compare(catalog: Catalog, entry: Repeat, columns: Columns, read_rows: ReadRows) -> None:
    """A repeat must equal what is stored, bit for bit, as far as that is still held."""
    slot = catalog.table.slots.get(entry.episode)
    if slot is None:
        return
    first, stop = max(entry.offset, catalog.table.first.item(slot)), entry.offset + entry.rows
    if first >= stop:
        return
    schema, given_rows = (
        catalog.schema,
        slice(entry.start + first - entry.offset, entry.start + entry.rows),
    )
    held = Table(
        stop - first, read_rows(entry.episode, first, stop, [*schema.fixed, *schema.set_flags])
    )
    # Rows of format version 1 may hold the NaN with which some trainers fill row 0.
    for name, stored in schema.without_filler(held, slice(first == 0)).columns.items():
        if name.startswith(SET):
            # Only a value for a cell that lacks one differs: earlier formats recorded no absence.
            has_value = (
                columns[name][given_rows] if name in columns else name[len(SET) :] in columns
            )
            same = not (has_value & ~stored)[first == 0 :].any()
        elif name in columns:
            kind = schema.fields[name].kind
            given = kind.take(columns[name], np.arange(given_rows.start, given_rows.stop))
            if schema.fields[name].derived and SET + name in columns:
                (rows,) = columns[SET + name][given_rows].nonzero()
                given, stored = kind.take(given, rows), kind.take(stored, rows)
            if (given.dtype, given.shape) == (stored.dtype, stored.shape):
                same = kind.same(given, stored)
            else:
                same = not given.any() and not stored.any()
        else:
            field = schema.fields[name]
            same = name == "is_first" or field.derived or field.kind.all_zeros(field, stored)
        if not same:
            count = catalog.table.stop.item(slot)
            raise Conflict(
                f"episode {brief(entry.episode)} has {count} rows, and field {brief(name)} of "
                f"rows {first} to {stop - 1} differs from what this write holds",
                episode=entry.episode,
                rows=count,
            )


def _was_rewarded(catalog: Catalog, read_rows: ReadRows, serial: int) -> bool:
    table, slot = catalog.table, catalog.table.by_serial(np.array([serial])).item()
    if slot == table.count or table.score[slot]:
        return bool(slot < table.count)
    held = table.first.item(slot), table.stop.item(slot)
    rewards = read_rows(table.ids[slot], *held, catalog.schema.rewards)
    return any(rewards[name].any() for name in catalog.schema.rewards)


def _stored(given: Table, columns: Columns, schema: Schema) -> StoredTable:
    """A table's conformed columns, with the large ones compressed unless they arrived so."""
    table = StoredTable(given.rows, {}, {})
    for name, column in columns.items():
        field = schema.fields.get(name, FLAG)
        table.columns[name] = stored = field.kind.store(field, column)
        if field.storage == "chunks":
            codec, is_as_sent = CODECS[field.codec], column is given.columns.get(name)
            sent = given.chunks.get(name) if is_as_sent and field.codec == DEFAULT_CODEC else None
            table.columns[name] = sent or codec.encode_column(stored)
            table.chunk_rows[name] = codec.chunk_rows(field.stored.row_bytes)
    return table


def _add_sums(entries: Entries, tables: list[Columns], schema: Schema) -> None:
    """Fill in the sums of each entry's rewards and logs."""
    given = {name for columns in tables for name in columns}
    logs = [name for name in schema.fields if name in given and is_summed(name, schema)]
    entries.logs = {name: np.zeros(len(entries.score)) for name in logs}
    sums = dict.fromkeys(schema.rewards, entries.score) | entries.logs
    with np.errstate(all="ignore"):
        for number, columns in enumerate(tables):
            for name in filter(columns.__contains__, sums):
                _sum_rows(columns[name], entries, number, sums[name])


def _sum_rows(column: Array, entries: Entries, table: int, out: Array) -> None:
    """Add the sum of its rows to `out`, for each entry of the table that has this column."""
    if len(out) == 1:
        _, _, its_table, start, rows, *_ = entries.matrix[:, 0].tolist()
        if its_table == table:
            out[0] += column[start : start + rows].sum(dtype=np.float64)
        return
    (its_table,) = ((entries.table == table) & (entries.rows > 0)).nonzero()
    its_table = its_table[entries.start[its_table].argsort(kind="stable")]
    bounds = entries.start[its_table].repeat(2)
    bounds[1::2] += entries.rows[its_table]
    # With a row to spare, since a bound must be a row.
    values = np.zeros(len(column) + 1)
    column.reshape(len(column), -1).sum(1, np.float64, values[:-1])
    out[its_table] += np.add.reduceat(values, bounds)[::2]


def verify_packed(
    upload: Upload, schema: Schema, limits: Limits, reserve: Callable[[int], None]
) -> None:
    """Refuse packed values that cannot be decoded, which would spoil every batch that drew them."""
    reserved = 0

    def reserve_one(size: int) -> None:
        nonlocal reserved
        limits.check("max_decoded_bytes", size, "the decoded size of one value in bytes")
        reserve(max(0, size - reserved))
        reserved = max(reserved, size)

    for table in upload.tables:
        for name, column in table.columns.items():
            if is_bytes(column):
                if (field := schema.packed.get(name)) is None:
                    raise unexpected_bytes(name)
                field.kind.verify(name, field, column, reserve_one)


def admit_settings(catalog: Catalog, given: DatasetSettings, limits: Limits) -> Configure | None:
    """The record that applies the settings given; None if they are in force already."""
    settings, schema = catalog.settings, catalog.schema
    max_steps = check_budget(given, "max_steps", catalog.steps, settings.max_steps)
    max_bytes = check_budget(given, "max_bytes", catalog.stored_bytes, settings.max_bytes)
    settings = dataclasses.replace(settings, max_steps=max_steps, max_bytes=max_bytes)
    if "idle_timeout" in given:
        seconds = check_seconds(given["idle_timeout"], "idle_timeout") or 0.0
        settings = dataclasses.replace(settings, idle_timeout=seconds)
    if "erase" in given:
        settings = dataclasses.replace(settings, erase=given["erase"])
    if "about" in given:
        settings = dataclasses.replace(settings, about=check_about(given["about"]))
    if "drop" in given:
        if both := given.get("fields", {}).keys() & given["drop"]:
            raise InvalidInput(f"field {brief(min(both))} cannot be dropped and declared at once")
        schema = schema.without(given["drop"])
    if "fields" in given:
        limits.check("max_fields", len(given["fields"]), "the number of fields")
        schema = schema.declare(
            given["fields"], empty=not catalog.counters.clock, implied=given.get("implied", ())
        )
    if "precision" in given:
        if given["precision"] not in (16, 32):
            raise InvalidInput(f"precision must be 16 or 32, got {brief(given['precision'])}")
        schema = schema.with_precision(int(given["precision"]))
    limits.check_schema(schema, catalog.schema)
    limiter = old = catalog.limiter.settings() if catalog.limiter else None
    if "limiter" in given:
        limiter = check_limiter(given["limiter"], catalog.limiter)
    same = (settings, limiter) == (catalog.settings, old)
    # By their JSON, since 1 and True are equal in Python.
    same &= json.dumps(settings.about) == json.dumps(catalog.settings.about)
    if same and schema is catalog.schema and "lifetime" not in given:
        return None
    return Configure(settings, schema, limiter, catalog.sharing, given.get("lifetime"))
