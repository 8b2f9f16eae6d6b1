"""Packs values before they are sent, such as pictures into JPEG, so that the store need not."""

from __future__ import annotations

from replaysvc_core import upload
from replaysvc_core.fields import KINDS
from replaysvc_core.requests import Channel, schema_or_empty
from replaysvc_core.schema import Schema, Table
from replaysvc_core.strings import is_bytes


class Packer:
    """Asks for a dataset's schema when rows first have values that some kind of field packs.

    The store packs any values that this misses, as when a field is declared meanwhile.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._schema = Schema()
        self._packers: upload.Packers = {}

    def packed(self, tables: list[Table], runs: upload.Runs) -> list[Table]:
        """An upload's tables. A clip of video goes on from the episode's last upload."""
        for table in tables:
            self.schema_for(table)
        return upload.packed(tables, runs, self._schema, self._packers)

    def schema_for(self, table: Table) -> Schema:
        known = self._schema.fields
        for name, column in table.columns.items():
            unsettled = name not in known or known[name].lacks_shape
            if unsettled and (is_bytes(column) or any(kind.can_pack(column) for kind in KINDS)):
                self._schema = schema_or_empty(self._channel)
                break
        return self._schema
