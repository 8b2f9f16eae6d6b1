"""The priorities that come with an upload's rows, each for the step that led to its row."""

import dataclasses

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import STEP_PRIORITY
from replaysvc_core.ranges import spread
from replaysvc_core.update import ROW_BITS, Update, check_priorities
from replaysvc_core.upload import Upload


class FirstPriorities:
    """Takes them out of an upload before it is stored, and makes an update of them afterwards."""

    def __init__(self, upload: Upload) -> None:
        runs, self.upload = upload.runs, upload
        self._tables = {
            number: check_priorities(table.columns[STEP_PRIORITY], (table.rows,))
            for number, table in enumerate(upload.tables)
            if STEP_PRIORITY in table.columns
        }
        if self._tables:
            if (runs.offset < 0).any():
                raise InvalidInput("rows that come with priorities need their offsets")
            tables = [
                dataclasses.replace(t, columns=t.only(t.columns.keys() - {STEP_PRIORITY}).columns)
                for t in upload.tables
            ]
            self.upload = dataclasses.replace(upload, tables=tables)

    def update(self, catalog: Catalog) -> Update | None:
        """A step's priority is that of the row that it starts from."""
        runs, steps, values = self.upload.runs, [], []
        for number, priorities in self._tables.items():
            (members,) = ((runs.table == number) & (runs.rows > 0)).nonzero()
            with catalog.lock:
                slots = np.array([catalog.table.slots.get(runs.ids[run], -1) for run in members])
                serials = np.where(slots < 0, -1, catalog.table.serial[slots])
            serials = serials.repeat(runs.rows[members])
            starts = spread(runs.offset[members] - 1, runs.rows[members])
            held = (serials >= 0) & (starts >= 0)
            steps.append(serials[held] << ROW_BITS | starts[held])
            values.append(priorities[held])
        return Update(np.concatenate(steps), np.concatenate(values), {}) if steps else None
