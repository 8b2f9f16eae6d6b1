"""Catalogs that are filled directly, with rows that have no fields."""

import numpy as np

from replaysvc.storage.records import Append, Entries, StoredTable


def append(catalog, ids, lengths, end):
    """Give each of these episodes, in order of age, more rows."""
    table, lengths = catalog.table, np.asarray(lengths)
    slots = table.by_id(ids)
    new = slots < 0
    serials = np.where(new, catalog.counters.next_serial + new.cumsum() - 1, table.serial[slots])
    starts, zeros = lengths.cumsum() - lengths, np.zeros_like(lengths)
    where = serials, table.stop[slots], zeros, starts, lengths
    matrix = np.array((*where, zeros + end, starts, starts + lengths - 1))
    started = [id for id, is_new in zip(ids, new, strict=True) if is_new]
    entries = Entries(matrix, np.zeros(len(ids)), {}, started, {})
    catalog.apply(Append(0.0, [StoredTable(int(lengths.sum()), {}, {})], entries))
