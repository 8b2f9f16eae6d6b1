"""A mirror of all shards of a dataset, from which a learner plans as one server would."""

from __future__ import annotations

import dataclasses

import numpy as np

from replaysvc_client._shards.chunks import joined_keys
from replaysvc_core.arrays import Array
from replaysvc_core.batches import BatchReply, Cursor, Delta, machine_digest
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields import Field
from replaysvc_core.ranges import grown, spread
from replaysvc_core.requests import BatchRequest, DrawBatches, ReadWindows
from replaysvc_core.sampling.cells import Cells, ReadMutable
from replaysvc_core.sampling.drawn import Drawn
from replaysvc_core.sampling.mirror import Mirror, MirroredEpisodes
from replaysvc_core.sampling.planner import Planned, uses_priorities
from replaysvc_core.sampling.windows import unserved
from replaysvc_core.schema import Schema
from replaysvc_core.sharing import Sharing
from replaysvc_core.update import NO_STEP, ROW_BITS

# Past this many shards, a learner asks less often, so that more shards mean less work for each.
_SHARDS_AT_FULL_RATE = 4


class JoinedEpisodes(MirroredEpisodes):
    """Each shard's episodes in a region of their own, which has spare slots at its end."""

    TYPES = MirroredEpisodes.TYPES | {"started": np.float64, "updated": np.float64}
    TYPES |= dict.fromkeys(("key", "own_born", "own_last"), np.int64)
    has_own_layout = True
    started: Array
    updated: Array
    # Rises with the slots.
    key: Array
    # `born` and `last` by its own shard's count of rows.
    own_born: Array
    own_last: Array

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        self._starts, self._used = np.zeros((2, sharing.count), np.int64)
        self._aligned = -1
        super().__init__()

    def region(self, shard: int) -> slice:
        return slice(self._starts.item(shard), (self._starts + self._used).item(shard))

    def add_slots(self, serials: Array) -> slice:
        """All are of one shard."""
        if not len(serials):
            return slice(0, 0)
        shard = self._sharing.own_serials(serials[:1])[0].item()
        if self.region(shard).stop + len(serials) > np.append(self._starts, self.count)[shard + 1]:
            self._lay_out(self.live(), len(serials) * (np.arange(len(self._used)) == shard))
        slots = slice(first := self.region(shard).stop, first + len(serials))
        self.serial[slots], self.key[slots] = serials, shard << ROW_BITS | serials
        self._used[shard] += len(serials)
        return slots

    def by_serial(self, serials: Array) -> Array:
        keys = self._sharing.own_serials(serials)[0] << ROW_BITS | serials
        slots: Array = self.key[: self.count].searchsorted(keys)
        slots[(self.key[slots] != keys) | (serials < 0)] = self.count
        return slots

    def compact(self, live: int) -> bool:
        return self._used.sum() >= 2 * live + 64 and super().compact(live)

    def shards_of(self, slots: Array) -> Array:
        return np.asarray(self.key[slots] >> ROW_BITS)

    def align_clocks(self) -> None:
        """Count `born` and `last` in the rows of all shards, by the times at which those came."""
        if self._aligned == self.changes:
            return
        live = self.live()
        shards = self.shards_of(live)
        times = np.stack([self.started[live], self.updated[live]])
        own = np.stack([self.own_born[live], self.own_last[live]])
        counts = own.astype(np.float64)
        for shard in np.unique(shards):
            here = shards == shard
            arrived = np.sort((own[:, here] + [[0], [1]]).ravel())
            counts += np.interp(times, np.sort(times[:, here].ravel()), arrived) * ~here
        self.born[live], self.last[live] = np.rint(counts)
        self.changed(live)
        self._aligned = self.changes

    def _rebuild(self, kept: Array) -> None:
        self._lay_out(kept, 0)

    def _lay_out(self, kept: Array, extra: Array | int) -> None:
        self._used = np.bincount(self.shards_of(kept), minlength=len(self._used))
        sizes = (self._used + extra) * 5 // 4 + 16
        self._starts, self.count = sizes.cumsum() - sizes, int(sizes.sum())
        order = np.full(self.count + 1, len(kept))
        order[spread(self._starts, self._used)] = np.arange(len(kept))
        for name in self.TYPES:
            setattr(self, name, grown(getattr(self, name)[kept], len(kept) + 1)[order])
        spare = np.flatnonzero(order == len(kept))
        self.key[spare] = (self._starts.searchsorted(spare, "right") << ROW_BITS) - 1
        self.layout += 1
        self._all_changed()


class JoinedMirror(Mirror):
    """Its serials, step ids and chunk keys are the whole dataset's."""

    table: JoinedEpisodes

    def __init__(
        self, name: str, schema: Schema, fields: dict[str, Field], sharing: Sharing
    ) -> None:
        super().__init__(name, schema, fields, JoinedEpisodes(sharing))
        self.sharing, self.max_batch_bytes = sharing, 0
        self.lag = Mirror.lag * max(1, sharing.count / _SHARDS_AT_FULL_RATE)

    def apply_all(self, deltas: dict[int, Delta]) -> None:
        for number, delta in deltas.items():
            self.apply(self._joined(delta, number), number)
        self.is_complete = all(delta.is_complete for delta in deltas.values())
        self.max_batch_bytes = min(delta.max_batch_bytes for delta in deltas.values())
        self.empty_reply = _joined_reply(
            {n: d.empty_reply for n, d in deltas.items()}, self.sharing
        )

    def plan(self, request: DrawBatches | ReadWindows) -> Planned:
        is_online = isinstance(request, DrawBatches) and request.online
        if is_online or "recent" in (request.options.select or ()):
            self.table.align_clocks()
        return super().plan(request)

    def read(
        self,
        request: BatchRequest,
        planned: Planned,
        cells: Cells,
        read_mutable: ReadMutable | None = None,
    ) -> tuple[BatchReply, Drawn]:
        reply, drawn = super().read(request, planned, cells, read_mutable)
        is_urgent = reply.online or reply.limiter or uses_priorities(request.options)
        reply.seconds_ahead = 0.0 if is_urgent else self.lag
        return reply, drawn

    def unserved(self, cursors: list[Cursor]) -> tuple[Array, Array]:
        if len(cursors) > self.sharing.count:
            raise InvalidInput(f"this state is that of an online stream over {len(cursors)} shards")
        # All of a shard that has been added since is fresh.
        self._cursors = cursors + [Cursor.start()] * (self.sharing.count - len(cursors))
        found = []
        for number, cursor in enumerate(self._cursors):
            region = self.table.region(number)
            places, rows = unserved(
                self.sharing.own_serials(self.table.serial[region])[1], [cursor]
            )
            found.append((places + region.start, rows))
        slots, rows = map(np.concatenate, zip(*found, strict=True))
        return slots, rows

    def cursors_at(self, steps: Array) -> list[Cursor]:
        """A shard that is lost keeps the cursor that `unserved` was given."""
        numbers, own = self.sharing.own_steps(steps)
        return [
            Cursor(self.positions[n].cursor.serial, own[numbers == n])
            if n in self.positions
            else old
            for n, old in enumerate(self._cursors)
        ]

    def _joined(self, delta: Delta, number: int) -> Delta:
        sharing, episodes = self.sharing, dict(delta.episodes)
        has_link = episodes["follows"] > 0
        episodes["serial"] = sharing.serials(episodes["serial"], number)
        links = sharing.steps(np.where(has_link, episodes["follows"] - 1, NO_STEP), number)
        episodes |= {
            "follows": links + 1,
            "own_born": episodes["born"],
            "own_last": episodes["last"],
        }
        for ranges in delta.ranges:
            ranges[0] = sharing.serials(ranges[0], number)
        for copies in delta.copies.values():
            copies[:, 0] = joined_keys(copies[:, 0], number, sharing.count)
        return dataclasses.replace(delta, episodes=episodes)


def _joined_reply(replies: dict[int, BatchReply], sharing: Sharing) -> BatchReply:
    epoch = "+".join(replies[n].epoch if n in replies else "" for n in range(sharing.count))
    parts = replies.values()
    is_here = all(part.machine == machine_digest(part.epoch, "store") for part in parts)
    return BatchReply(
        0,
        epoch=epoch,
        machine=machine_digest(epoch, "store") if is_here else "",
        raw_bytes=sum(part.raw_bytes for part in parts),
        stored_bytes=sum(part.stored_bytes for part in parts),
        unsealed_bytes=sum(part.unsealed_bytes for part in parts),
        limiter=any(part.limiter for part in parts),
    )
