"""Packs values before they are sent, such as pictures into JPEG, so that the store need not."""

from __future__ import annotations

from replaysvc_core.fields import KINDS
from replaysvc_core.requests import Channel, schema_or_empty
from replaysvc_core.schema import Schema, Table


class Packer:
    """Asks for a dataset's schema when rows first have values that some kind of field packs.

    The store packs any values that this misses, as when a field is declared meanwhile.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._schema = Schema()

    def packed(self, table: Table) -> Table:
        known = self._schema.fields
        for name, column in table.columns.items():
            unsettled = name not in known or known[name].lacks_shape
            if unsettled and any(kind.can_pack(column) for kind in KINDS):
                self._schema = schema_or_empty(self._channel)
                break
        return self._schema.pack(table)
