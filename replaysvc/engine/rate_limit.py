"""Applies a dataset's limiter to its samples, and tells writers how far they may go."""

import contextlib
import time
from collections.abc import Callable
from typing import cast

from replaysvc.engine.read.reader import Reader
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.limiter import ShardLimiter
from replaysvc.engine.write.commit import Committer
from replaysvc.storage.records import Answered, Configure, Record, Sampled
from replaysvc_core.errors import SampleTimeout, StorageError, TooLarge
from replaysvc_core.identity import RequestId
from replaysvc_core.info import LimiterPart
from replaysvc_core.requests import CallLimiter, DrawBatches, Pay
from replaysvc_core.sampling.planner import not_ready

# Longer than the pause between a waiting sample's attempts.
_STARVED_SECONDS = 2.0
# Charges conflict with each other as writes to one episode do. No episode has this id.
_CHARGES = {""}
# Of the tolerance, the most that a learner may pay for ahead of need.
_SPARE_SHARE = 1 / 4


class RateLimit:
    """Holds samples back, or charges for them, as the dataset's `Limiter` says."""

    def __init__(
        self,
        name: str,
        catalog: Catalog,
        reader: Reader,
        committer: Committer,
    ) -> None:
        self._name = name
        self._catalog = catalog
        self._reader = reader
        self._committer = committer
        self._starved_until = 0.0
        # False where no charge could be stored.
        self.applies = True

    def admit(self, request: DrawBatches, id: RequestId | None = None) -> int:
        """Charge for some of the batches, and return how many. Raises SampleTimeout for none.

        A request that is repeated, because its reply was lost, is not charged again.
        """
        options = request.options
        if not (self.applies and options.limited and self._catalog.limiter):
            return request.count
        if request.only and request.count > 1:
            # They would be charged as one batch, and so could overdraw by many.
            raise TooLarge("a dataset with a limiter takes `only` for one batch at a time")
        rows = request.shape[1] * options.length
        if isinstance(self._catalog.limiter, ShardLimiter):
            # Its client has not paid beforehand. The rows count, but holding them back could
            # leave it waiting for this shard while writers wait for another.
            count = self._reader.check_ready(request)
            return self._store(lambda: (Sampled(count * rows), count), id)
        try:
            count = self._reader.check_ready(request)
        except SampleTimeout:
            # Learners need more data, whatever they are owed, so writers must not be held back.
            self._starved_until = time.monotonic() + _STARVED_SECONDS
            raise
        self._starved_until = 0.0
        return self._store(lambda: self._charge(rows, count), id)

    def pay(self, request: Pay, id: RequestId | None) -> int:
        if not (self.applies and (limiter := self._catalog.limiter)):
            return request.batches
        if not isinstance(limiter, ShardLimiter):
            self._starved_until = 0.0
        spare = min(request.spare, int(limiter.band * _SPARE_SHARE) // request.rows)
        return self._store(lambda: self._charge(request.rows, request.batches + spare), id)

    def serve(self, request: CallLimiter) -> LimiterPart | None:
        """Do what a client asks of a shard's part of a limiter, if the dataset has such a part."""
        if self.part is None:
            return None
        if request.start is not None:
            self._start(request.start)
        if request.starved is not None:
            self._starved_until = time.monotonic() + _STARVED_SECONDS * request.starved
        return self.part

    @property
    def part(self) -> LimiterPart | None:
        """The limiter's state, if it is one shard's part of one."""
        with self._catalog.lock:
            limiter, steps = self._catalog.limiter, self._catalog.counters.total_steps
            if not (self.applies and isinstance(limiter, ShardLimiter)):
                return None
            starved = time.monotonic() < self._starved_until
            return cast(LimiterPart, vars(limiter) | {"total_steps": steps, "starved": starved})

    @property
    def lead(self) -> float | None:
        """The rows that learners are owed; None without a limiter that has started."""
        limiter = self._catalog.limiter
        if isinstance(limiter, ShardLimiter) and not limiter.started:
            return None
        return limiter.lead if limiter else None

    @property
    def allowance(self) -> int | None:
        """The steps that paced writers may add between them; None without a limiter."""
        limiter = self._catalog.limiter
        if limiter is None:
            return None
        steps = limiter.allowance(self._catalog.counters.total_steps)
        if time.monotonic() < self._starved_until:
            steps = max(steps, 1 + int(limiter.band / limiter.ratio))
        return steps

    def _start(self, free_steps: int) -> None:
        catalog = self._catalog

        def admit(_: list[Record]) -> tuple[Record | None, None]:
            if not isinstance(catalog.limiter, ShardLimiter) or catalog.limiter.started:
                return None, None
            state = catalog.limiter.after_start(free_steps)
            return Configure(catalog.settings, catalog.schema, state, catalog.sharing), None

        with contextlib.suppress(StorageError):
            return self._committer.commit(admit, None)
        # A full disk must not stop samples.
        with self._committer.exclusive():
            if record := admit([])[0]:
                self._committer.apply([record])

    def _store(self, charge: Callable[[], tuple[Sampled | None, int]], id: RequestId | None) -> int:
        # Charges are journalled, so that a restart hands out no credit a second time.
        with contextlib.suppress(StorageError):
            return self._committer.commit(lambda _: charge(), _CHARGES, id)
        # A full disk must not stop samples.
        with self._committer.exclusive():
            record, count = charge()
            answered = [Answered(id, {"result": count})] if id else []
            self._committer.apply([record, *answered] if record else [])
            return count

    def _charge(self, rows: int, count: int) -> tuple[Sampled | None, int]:
        limiter, steps = self._catalog.limiter, self._catalog.counters.total_steps
        if limiter is None:
            return None, count
        count = min(count, limiter.affordable(rows, steps))
        if not count:
            raise not_ready(f"dataset {self._name!r} {limiter.waiting_for(steps)}")
        return Sampled(count * rows), count
