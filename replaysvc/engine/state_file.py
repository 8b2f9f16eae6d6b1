"""What a checkpoint keeps beside the segments: priorities, references and statistics."""

import numpy as np

from replaysvc_client._frames import Frame
from replaysvc_client._update import ROW_BITS

from ..sampling.ranges import spread
from .catalog import Catalog
from .priorities import COLUMN
from .references import PREFIX
from .statistics import Moments, Totals


def capture_marks(catalog: Catalog) -> Frame:
    """Copies, so that the dataset can go on while they are written."""
    table, marks = catalog.table, catalog.arena.marks
    if not marks:
        return Frame()
    live = table.live()
    first, counts = table.first[live], table.stop[live] - table.first[live]
    positions = spread(table.base[live] + first, counts)
    arrays = {f"marks/{name}": column[positions] for name, column in marks.items()}
    return Frame({}, arrays | {"steps": table.serial[live] << ROW_BITS | first, "rows": counts})


def with_statistics(marks: Frame, totals: Totals) -> Frame:
    counts = {name: moments[:2] for name, moments in totals.fields.items()}
    arrays = {f"statistics/{name}": moments.values for name, moments in totals.fields.items()}
    return Frame({"rows": totals.rows, "counts": counts}, marks.arrays | arrays)


def restore(catalog: Catalog, state: Frame) -> None:
    """Into a catalog that has its episodes. Damage may have cost it some that the state has."""
    header, arrays = state.header, state.arrays
    fields = {
        name: Moments(given, rows, np.array(arrays[f"statistics/{name}"]))
        for name, (given, rows) in header["counts"].items()
    }
    catalog.statistics.totals = Totals(header["rows"], fields)
    if "steps" not in arrays:
        return
    held, slots, rows = catalog.table.locate(spread(arrays["steps"], arrays["rows"]))
    positions = catalog.table.base[slots] + rows
    if (priorities := arrays.get(f"marks/{COLUMN}")) is not None:
        catalog.priorities.set(slots, rows, positions, priorities[held])
    for name in catalog.schema.mutable:
        catalog.references.put(name, positions, arrays[f"marks/{PREFIX}{name}"][held])
