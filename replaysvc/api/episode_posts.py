"""Posts to one episode, as rows or as transitions."""

from typing import Any

import numpy as np

from replaysvc.api.json_rows import tables_from_rows
from replaysvc.api.models import Posted, PostQuery, RowsQuery
from replaysvc.engine.call import Call
from replaysvc.engine.service import Service
from replaysvc_core.alignment import (
    check_only_last_ends,
    flag_column,
    names_an_ending,
    with_ending_flags,
)
from replaysvc_core.arrays import convert, flatten
from replaysvc_core.checks import brief, check_name
from replaysvc_core.errors import Conflict, InvalidInput, NotFound, SchemaError
from replaysvc_core.fields.names import ENDINGS
from replaysvc_core.identity import REQUEST_HEADER
from replaysvc_core.messages import Json
from replaysvc_core.requests import GetEpisode, ReadRows
from replaysvc_core.schema import Schema, Table
from replaysvc_core.tags import check_tags
from replaysvc_core.upload import Link, Run, Runs, Upload

_REQUIRED = ("obs", "action", "reward", "next_obs")
_FLAGS = ("terminated", "truncated")


def post_rows(
    service: Service, call: Call, episode: str, tables: list[Table], query: RowsQuery
) -> Posted:
    offset, end = query.offset, query.end
    service.limits.check_name(episode, "an episode's id")
    tables = [table for table in tables if table.rows]
    if any(names_an_ending(table.columns) for table in tables):
        tables, ends = _with_ending_flags(tables, service.current_schema(call))
        end |= ends
    if not (tables or end):
        raise InvalidInput("the request holds no rows, and does not end the episode")
    checked_tags = check_tags(query.tag) if query.tag else None
    runs = []
    for number, rows in enumerate([table.rows for table in tables] or [0]):
        runs.append(Run(episode, offset, number, rows, tags=checked_tags))
        offset = None if offset is None else offset + rows
    runs[-1] = runs[-1]._replace(end=end)
    if call.id and offset is None:
        raise InvalidInput(f"a post is made safe to repeat by `offset`, not by {REQUEST_HEADER}")
    upload = Upload(tables, Runs.of(runs), retags=True)
    if query.follows is not None:
        upload.runs.follows[0] = Link(check_name(query.follows, "follows"))
    receipt = service.store_upload(call, upload)
    return {
        "id": episode,
        "rows": receipt.rows.item(0),
        "stored": receipt.stored,
        "running": receipt.running.item(0),
        "erased": bool(receipt.erased),
        "lead": service.store.require(call).rate_limit.lead,
    }


def post_transitions(
    service: Service, call: Call, episode: str, transitions: list[Json], query: PostQuery
) -> Posted:
    """Transition t becomes row t + 1, and the first one's `obs` becomes row 0."""
    if not transitions:
        raise InvalidInput("transitions is empty")
    rows = [_row(number, transition) for number, transition in enumerate(transitions)]
    for number in range(1, len(rows)):
        if rows[number - 1]["is_last"]:
            raise InvalidInput(
                f"transition {number - 1} ends the episode, but more follow: "
                "post those under another id"
            )
        if transitions[number]["obs"] != transitions[number - 1]["next_obs"]:
            raise InvalidInput(f"the obs of transition {number} is not the next_obs before it")
    stored = _stored_rows(service, call, episode)
    offset = max(0, stored.stop - 1) if query.offset is None else query.offset
    start = _observation(transitions[0]["obs"])
    schema = service.current_schema(call)
    if offset == 0:
        rows.insert(0, start | {"is_terminal": False, "is_last": False})
    elif offset in stored:
        _check_joins(service, call, episode, offset, tables_from_rows([start], schema)[0])
    tables = tables_from_rows(rows, schema)
    as_rows = RowsQuery(offset and offset + 1, query.tag, query.follows, rows[-1]["is_last"])
    return post_rows(service, call, episode, tables, as_rows)


def _with_ending_flags(tables: list[Table], schema: Schema) -> tuple[list[Table], bool]:
    """The tables in the store's own flags, and whether their last row ends the episode."""
    changed, ends = [], []
    for table in tables:
        columns, is_last = table.columns, np.zeros(table.rows, bool)
        if names_an_ending(columns):
            columns = with_ending_flags(columns, schema, flag_column)
            is_last = columns["is_last"] if table.columns.keys() & ENDINGS else is_last
        changed.append(Table(table.rows, columns, table.only(columns).untyped))
        ends.append(is_last)
    check_only_last_ends(np.concatenate(ends))
    return changed, bool(ends[-1][-1])


def _row(number: int, transition: Json) -> Json:
    rest = dict(transition)
    if "done" in rest and not any(flag in rest for flag in _FLAGS):
        raise InvalidInput(
            f"transition {number} has only `done`, which is ambiguous: send `terminated` for a "
            "true end and `truncated` for a time limit"
        )
    for key in _REQUIRED:
        if key not in rest:
            raise SchemaError(f"transition {number} lacks {key!r}; each needs {_REQUIRED}")
    terminated, truncated = (rest.pop(flag, False) for flag in _FLAGS)
    if terminated not in (True, False) or truncated not in (True, False):
        raise SchemaError(f"transition {number}: terminated and truncated must be true or false")
    if rest.pop("done", terminated or truncated) != (terminated or truncated):
        raise InvalidInput(f"transition {number}: `done` disagrees with terminated and truncated")
    del rest["obs"]
    observation = _observation(rest.pop("next_obs"))
    row = flatten(rest) | {
        "is_terminal": bool(terminated),
        "is_last": bool(terminated or truncated),
    }
    if clash := (observation.keys() & row.keys()) | (rest.keys() & {"is_terminal", "is_last"}):
        raise SchemaError(f"transition {number}: field {brief(min(clash))} would be set twice")
    return observation | row


def _observation(value: Any) -> dict[str, Any]:
    return flatten(value) if isinstance(value, dict) else {"obs": value}


def _stored_rows(service: Service, call: Call, episode: str) -> range:
    try:
        summary = service.serve(call, GetEpisode(episode))
    except NotFound:
        return range(0)
    return range(summary.first_row, summary.first_row + summary.rows)


def _check_joins(service: Service, call: Call, episode: str, row: int, start: Table) -> None:
    """The first `obs` is not stored, so this is the only chance to see that it fits."""
    try:
        stored = service.serve(call, ReadRows(episode, row, row + 1, list(start.columns)))
    except SchemaError:
        raise
    except (NotFound, InvalidInput):
        return  # The row has just been erased.
    fields = service.current_schema(call).fields
    for field, column in start.columns.items():
        if not (fields[field].kind.is_exact and column.size + stored[field].size):
            # The stored values are near the given ones, and not equal to them.
            continue
        text = column.dtype.hasobject or stored[field].dtype.hasobject
        given = column if text else convert(field, column, stored[field].dtype)
        if not np.array_equal(given, stored[field], equal_nan=not text):
            rows = _stored_rows(service, call, episode).stop
            raise Conflict(
                f"episode {brief(episode)} has {rows} rows, and the first obs here is not the "
                f"next_obs of its transition {row - 1}",
                episode=episode,
                rows=rows,
            )
