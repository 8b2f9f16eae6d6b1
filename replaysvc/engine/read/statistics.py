"""The statistics of the rows that a dataset holds, from one pass over its vector fields."""

from collections.abc import Iterator

import numpy as np

from replaysvc.engine.read.located import LocatedRows
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.statistics import is_vector
from replaysvc_core.arrays import Array
from replaysvc_core.fields.names import SET
from replaysvc_core.ranges import distinct, groups, spread
from replaysvc_core.sampling.cells import small_names, without_row_0
from replaysvc_core.statistics import Summary, finite_rows
from replaysvc_core.update import ROW_BITS

_BYTES_AT_ONCE = 8 << 20


def summarise(
    catalog: Catalog, steps: Array | None, keep: int | None, where: tuple[str, ...]
) -> dict[str, Summary]:
    """Holds the lock only to find rows, so any that are erased meanwhile may be left out."""
    table = catalog.table
    with catalog.lock:
        fields = {name: f for name, f in catalog.schema.fixed.items() if is_vector(f)}
        slots = table.live() if steps is None else table.by_serial(distinct(steps >> ROW_BITS))
        slots, first, stop = table.passing(where, table.held(slots)) if where else table.held(slots)
        serials = table.serial[slots]
    keep = keep or Summary.keep_for(int((stop - first).sum()))
    # With fewer rows at a time, most of the work would go to sorting the same extremes again.
    at_once = max(keep, _BYTES_AT_ONCE // max(1, sum(f.row_bytes for f in fields.values())))
    names = [*small_names(fields), *(SET + name for name in fields)]
    found: dict[str, Summary] = {}
    for portion in portions(serials, first, stop, at_once):
        with catalog.lock:
            ranges = table.clip(*portion)[1]
            located = LocatedRows.of(catalog, ranges, names)
        small, is_row_0 = located.small(), spread(ranges.first, ranges.rows) == 0
        for name, field in fields.items():
            is_set = without_row_0(name, field, small.get(SET + name, is_row_0 | True), is_row_0)
            if len(rows := finite_rows(located.values(name, field, small, packed=False)[is_set])):
                with np.errstate(all="ignore"):
                    so_far = found.get(name) or Summary.of(rows[:0])
                    found[name] = so_far.merged(Summary.of(rows), keep)
    return found


def portions(
    serials: Array, first: Array, stop: Array, size: int
) -> Iterator[tuple[Array, Array, Array]]:
    """The same ranges of rows, in groups of under twice `size` rows."""
    counts = -((first - stop) // size)
    episode = np.arange(len(serials)).repeat(counts)
    first = first[episode] + size * spread(0 * counts, counts)
    stop = np.minimum(first + size, stop[episode])
    for some in groups((stop - first).cumsum() // size) if len(first) else ():
        yield serials[episode[some]], first[some], stop[some]
