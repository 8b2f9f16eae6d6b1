"""What has been drawn from a dataset lately: each learner's last batch, and its rows' ages.

It is all for the viewer, so it is kept in memory only.
Everything here needs the catalog's lock.
"""

import collections
import dataclasses
import itertools
import time
from typing import Any

import numpy as np

from replaysvc.engine.call import Learner
from replaysvc.engine.state.catalog import Catalog
from replaysvc_core.arrays import Array
from replaysvc_core.options import SampleOptions
from replaysvc_core.sampling.drawn import Drawn
from replaysvc_core.sampling.episodes import arrival

_LEARNERS = 32
# A stream that plans further ahead than this many replies shows an earlier batch.
_REPLIES_AHEAD = 512
# Ages and priorities are noted for this many sequences a reply, in at most 100 replies a second.
_NOTED_STARTS, _NOTE_EVERY, _NOTES = 64, 0.01, 512
_HELD_ROWS = 8192


@dataclasses.dataclass
class Following:
    """One learner's batches of one kind."""

    learner: Learner
    number: int
    # The last batch that the learner is known to have had, its index, and when that became known.
    seen: tuple[Drawn, int, float] | None = None
    ahead: collections.deque[Drawn] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_REPLIES_AHEAD)
    )

    def reach(self, seed: int, used: int) -> None:
        """The learner has taken the batch of this index, and so all before it."""
        ahead = self.ahead
        while ahead and (ahead[0].request.options.seed != seed or ahead[0].last < used):
            ahead.popleft()
        if ahead and ahead[0].request.index <= used:
            known = self.seen and self.seen[0] is ahead[0] and self.seen[1] == used
            self.seen = self.seen if known else (ahead[0], used, time.time())


class Draws:
    """Follows a dataset's learners, and keeps a sample of what they have drawn."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._following: collections.OrderedDict[Any, Following] = collections.OrderedDict()
        self._numbers = itertools.count(1)
        # When some sequences were drawn, and their starts' ages and priorities then.
        self._notes: collections.deque[tuple[float, Array, Array]] = collections.deque(
            maxlen=_NOTES
        )
        self._note_due = 0.0

    def reach(self, learner: Learner, options: SampleOptions, used: int) -> None:
        if following := self._following.get(_kind(learner, options)):
            following.reach(options.seed, used)

    def drew(self, learner: Learner, drawn: Drawn, slots: Array, rows: Array) -> None:
        """`slots` and `rows` are where the sequences start."""
        request = drawn.request
        if request.options.fields == [] or not drawn.is_first.size:
            # It only asked whether there is data.
            return
        key = _kind(learner, request.options, drawn.is_read)
        if (following := self._following.get(key)) is None:
            following = self._following[key] = Following(learner, next(self._numbers))
            if len(self._following) > _LEARNERS:
                self._following.popitem(last=False)
        self._following.move_to_end(key)
        ahead = following.ahead
        # The stream has gone back, or has asked for some batches again.
        while ahead and (request.used is None or ahead[-1].last >= request.index):
            ahead.pop()
        ahead.append(drawn)
        following.reach(request.options.seed, drawn.last if request.used is None else request.used)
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


def _kind(learner: Learner, options: SampleOptions, is_read: bool = False) -> tuple[Any, ...]:
    """What tells a learner's streams apart, such as those for training and for validation."""
    size = None if is_read else options.batch_size
    return learner, size, options.length, options.context, options.mode, options.split, options.tags
