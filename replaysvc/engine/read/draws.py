"""What has been drawn from a dataset lately: each learner's last batch, and its rows' ages.

It is all for the viewer, so it is kept in memory only.
Everything here needs the catalog's lock.
"""

import collections
import dataclasses
import itertools
import secrets
import time
from typing import Any, NamedTuple

import numpy as np

from replaysvc.engine.call import Learner
from replaysvc.engine.state.catalog import Catalog
from replaysvc_core.arrays import Array
from replaysvc_core.options import SampleOptions
from replaysvc_core.requests import NoteUse, StreamName
from replaysvc_core.sampling.drawn import Drawn
from replaysvc_core.sampling.episodes import arrival, filter_of

_LEARNERS = 128
# The batches that are kept have so many cells in all, and each counts for so many more.
_KEPT_CELLS, _KEPT_COST = 1 << 21, 4096
# A stream that plans further ahead than this many replies shows an earlier batch.
_REPLIES_AHEAD = 512
# Ages and priorities are noted for this many sequences a reply, in at most 100 replies a second.
_NOTED_STARTS, _NOTE_EVERY, _NOTES = 64, 0.01, 512
_HELD_ROWS = 8192


class Seen(NamedTuple):
    """A batch that a learner is known to have had."""

    drawn: Drawn
    number: int
    # When that became known, and whether its stream stopped there.
    time: float
    is_last: bool = False


@dataclasses.dataclass
class Following:
    """One stream's batches, or a learner's samples of one kind."""

    learner: Learner
    number: int
    seen: Seen | None = None
    ahead: collections.deque[Drawn] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_REPLIES_AHEAD)
    )
    # The stream's runs before this one have stopped. Their requests may still be on their way.
    run: int = 0

    def reach(self, seed: int, used: int) -> None:
        """The learner has taken the batch of this index, and so all before it."""
        ahead = self.ahead
        while ahead and (ahead[0].request.options.seed != seed or ahead[0].last < used):
            ahead.popleft()
        if ahead and ahead[0].request.index <= used and not self.is_at(seed, used):
            self.seen = Seen(ahead[0], used, time.time())

    def is_at(self, seed: int, index: int) -> bool:
        seen = self.seen
        if not seen or seen.is_last:
            return False
        return (seen.drawn.request.options.seed, seen.number) == (seed, index)

    def takes(self, stream: StreamName | None) -> bool:
        return not stream or stream.run >= self.run


class Draws:
    """Follows a dataset's learners, and keeps a sample of what they have drawn."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._following: collections.OrderedDict[Any, Following] = collections.OrderedDict()
        self._numbers = itertools.count(1)
        # The batches that people have looked at lately, by the names in their addresses.
        self.kept: dict[str, tuple[Learner | None, Seen]] = {}
        # When some sequences were drawn, and their starts' ages and priorities then.
        self._notes: collections.deque[tuple[float, Array, Array]] = collections.deque(
            maxlen=_NOTES
        )
        self._note_due = 0.0

    def reach(self, learner: Learner, note: NoteUse) -> None:
        following = self._following.get(_kind(learner, note.options, note.stream))
        if not (following and following.takes(note.stream)):
            return
        following.reach(note.options.seed, note.used)
        if note.is_last and note.stream:
            following.run = note.stream.run + 1
            following.ahead.clear()
            if following.seen and following.is_at(note.options.seed, note.used):
                following.seen = following.seen._replace(is_last=True)

    def keep(self, learner: Learner | None, seen: Seen) -> str:
        """Hold on to a batch, however far its learner goes on. Gives its name in `kept`."""
        names = (name for name, (_, other) in self.kept.items() if other is seen)
        name = next(names, None) or secrets.token_hex(6)
        self.kept[name] = self.kept.pop(name, (learner, seen))
        cells = sum(other.drawn.is_first.size + _KEPT_COST for _, other in self.kept.values())
        while cells > _KEPT_CELLS and len(self.kept) > 1:
            cells -= self.kept.pop(next(iter(self.kept)))[1].drawn.is_first.size + _KEPT_COST
        return name

    def drew(self, learner: Learner, drawn: Drawn, slots: Array, rows: Array) -> None:
        """`slots` and `rows` are where the sequences start."""
        request = drawn.request
        if request.options.fields == [] or not drawn.is_first.size:
            # It only asked whether there is data.
            return
        key = _kind(learner, request.options, request.stream, drawn.is_read)
        if (following := self._following.get(key)) is None:
            following = self._following[key] = Following(learner, next(self._numbers))
            if len(self._following) > _LEARNERS:
                self._following.popitem(last=False)
        if not following.takes(request.stream):
            return
        self._following.move_to_end(key)
        if request.used is None:
            following.seen = Seen(drawn, drawn.last, time.time())
        else:
            # The stream has gone back, or has asked for some batches again.
            while following.ahead and following.ahead[-1].last >= request.index:
                following.ahead.pop()
            following.ahead.append(drawn)
            following.reach(request.options.seed, request.used)
        if (now := time.monotonic()) >= self._note_due and len(rows):
            self._note_due = max(self._note_due, now - 1) + _NOTE_EVERY
            some = slice(None, None, -(-len(rows) // _NOTED_STARTS))
            self._notes.append((time.time(), *self._ages_and_priorities(slots[some], rows[some])))

    def learners(self) -> list[Following]:
        """The one that asked last comes first."""
        return [following for following in reversed(self._following.values()) if following.seen]

    def compared(self) -> dict[str, Any] | None:
        """The `ages` and `priorities` of rows that are held, and of those drawn `since` a time."""
        table = self._catalog.table
        if not (self._notes and self._catalog.rows):
            return None
        ends = (table.stop - table.first)[: table.count].cumsum()
        # At random, since even spacing could keep in step with the episodes' lengths.
        places = np.arange(min(ends[-1], _HELD_ROWS))
        if ends[-1] > _HELD_ROWS:
            places = np.random.default_rng(0).integers(ends[-1], size=_HELD_ROWS)
        slots = ends.searchsorted(places, "right")
        held = self._ages_and_priorities(slots, table.stop[slots] - (ends[slots] - places))
        times, *drawn = zip(*self._notes, strict=True)
        ages, priorities = zip(held, map(np.concatenate, drawn), strict=True)
        return {"since": times[0], "until": times[-1], "ages": ages, "priorities": priorities}

    def _ages_and_priorities(self, slots: Array, rows: Array) -> tuple[Array, Array]:
        """An age is the number of rows that have arrived since."""
        catalog, table = self._catalog, self._catalog.table
        held = (table.first[slots] <= rows) & (rows < table.stop[slots])
        slots, rows = slots[held], rows[held]
        ages = catalog.counters.clock - 1 - arrival(table, slots, rows)
        return np.maximum(ages, 0), catalog.priorities.at(table.base[slots] + rows)


def _kind(
    learner: Learner, options: SampleOptions, stream: StreamName | None, is_read: bool = False
) -> tuple[Any, ...]:
    """What tells a learner's batches apart, such as those for training and for validation."""
    shape = None if is_read else options.batch_size, options.length, options.context, options.mode
    return learner, stream and stream.id, shape, filter_of(options)
