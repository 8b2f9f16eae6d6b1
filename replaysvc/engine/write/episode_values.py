"""Gives an upload's rows the values of the fields that are per episode."""

import numpy as np

from replaysvc.engine.read.located import LocatedRows
from replaysvc.engine.state.catalog import Catalog
from replaysvc_core.episode_values import Known, Stretch, carried
from replaysvc_core.fields.names import SET
from replaysvc_core.sampling.episodes import Ranges
from replaysvc_core.schema import Schema, Table
from replaysvc_core.upload import Upload


def with_episode_values(catalog: Catalog, schema: Schema, upload: Upload) -> list[Table]:
    """Call it in the committer's turn. A repeat of row 0 keeps its own, to be compared."""
    episodes, fields = catalog.table, catalog.schema.per_episode
    stretches, done, offsets = [], [0] * len(upload.tables), dict[str, int | None]()
    for run in filter(lambda run: run.rows, upload.runs.to_list()):
        stretches.append(Stretch(run.episode, run.table, done[run.table], run.rows))
        done[run.table] += run.rows
        offsets.setdefault(run.episode, run.offset)
    held = [id for id, offset in offsets.items() if offset != 0 and id in episodes.slots]
    new = {id for id, offset in offsets.items() if not offset} - {*held}
    slots = episodes.by_id(held)
    last = Ranges(slots, episodes.stop[slots] - 1, episodes.stop[slots])
    stored = LocatedRows.of(catalog, last, [*fields, *(SET + name for name in fields)]).verified()
    tables = upload.tables
    for name, field in schema.per_episode.items():
        is_set = stored.get(SET + name, np.full(len(held), name in fields)).tolist()
        known: Known = {
            id: stored[name][at : at + 1] if is_set[at] else None for at, id in enumerate(held)
        }
        tables = carried(name, field, tables, stretches, known, new)
    return tables
