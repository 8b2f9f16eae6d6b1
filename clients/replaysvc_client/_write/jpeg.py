"""Encodes the pictures of JPEG fields before they are sent, so that the store need not."""

from __future__ import annotations

from replaysvc_core.identity import DatasetRef
from replaysvc_core.pictures import is_picture
from replaysvc_core.schema import Schema, Table
from replaysvc_core.store import Store, schema_or_empty
from replaysvc_core.upload import with_jpeg_files


class PictureEncoder:
    """Asks for a dataset's schema when rows first have pictures, and encodes what that says to.

    Pixels that it misses, as when a field is declared meanwhile, are encoded by the store.
    """

    def __init__(self, store: Store, dataset: DatasetRef) -> None:
        self._store = store
        self._dataset = dataset
        self._schema = Schema()

    def encoded(self, tables: list[Table]) -> list[Table]:
        names = {
            name
            for table in tables
            for name, column in table.columns.items()
            if is_picture(column.dtype, column.shape[1:])
        }
        if not names:
            return tables
        known = self._schema.fields
        if not all(name in known and known[name].shape for name in names):
            self._schema = schema_or_empty(self._store, self._dataset)
        return [with_jpeg_files(table, self._schema.pictures) for table in tables]
