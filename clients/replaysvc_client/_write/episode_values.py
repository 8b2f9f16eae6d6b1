"""A writer's memory of the fields that are per episode.

Every row that it sends has them, so an episode that goes on under a new id, as after its shard was
lost, still does. A message holds a value once however many rows have it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from replaysvc_client._write.pending import Item, Pending
from replaysvc_core.arrays import Array
from replaysvc_core.episode_values import Known, Stretch, carried
from replaysvc_core.fields import Field


class EpisodeValues:
    """For each field, the values of the episodes by their numbers."""

    def __init__(self) -> None:
        self._known: dict[str, Known] = {}
        self._tidy_at = 0

    def carry(
        self,
        items: list[Item],
        fields: Mapping[str, Field],
        new: range,
        running: Callable[[], Array],
    ) -> list[Item]:
        """The items with those fields in all rows. `running` gives the episodes before them."""
        if new.stop > self._tidy_at:
            kept = running().tolist()
            self._known = {n: {e: k[e] for e in kept if e in k} for n, k in self._known.items()}
            self._tidy_at = new.stop + len(kept) + 16
        pending = Pending.join(items)
        places = (column.tolist() for column in (pending.episode, pending.table, pending.row))
        tables, stretches = (
            pending.tables,
            [Stretch(e, t, r, 1) for e, t, r in zip(*places, strict=True)],
        )
        for name, field in fields.items():
            known = self._known.setdefault(name, {})
            # A call that was refused has had these numbers before.
            for episode in new:
                known.pop(episode, None)
            tables = carried(name, field, tables, stretches, known, new)
        return [dataclasses.replace(pending, tables=tables)]
