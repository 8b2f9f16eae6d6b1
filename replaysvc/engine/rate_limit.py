"""Applies a dataset's limiter to its samples, and tells writers where they stand."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from replaysvc.engine.read.batches import Request, not_ready
from replaysvc.engine.read.reader import Reader
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.write.commit import Committer
from replaysvc_client._core.frames import Frame
from replaysvc_client.errors import SampleTimeout, StorageError, TooLarge

# Longer than the pause between a waiting sample's attempts.
_STARVED_SECONDS = 2.0
# Charges conflict with each other as writes to one episode do. No episode has this id.
_CHARGES = {""}


class Pacing:
    def __init__(
        self,
        name: str,
        catalog: Catalog,
        reader: Reader,
        committer: Committer,
        apply: Callable[[list[Frame]], None],
    ) -> None:
        self._name = name
        self._catalog = catalog
        self._reader = reader
        self._committer = committer
        self._apply = apply
        self._starved_until = 0.0

    def admit(self, request: Request) -> int:
        """Charge for some of the batches, and return how many. Raises SampleTimeout for none."""
        options = request.options
        if not (options.limited and self._catalog.limiter and request.sequences):
            return request.count
        if request.only and request.count > 1:
            # They would be charged as one batch, and so could overdraw by many.
            raise TooLarge("a dataset with a limiter takes `only` for one batch at a time")
        try:
            count = self._reader.check_ready(request)
        except SampleTimeout:
            # Learners need more data, whatever they are owed, so writers must not be held back.
            self._starved_until = time.monotonic() + _STARVED_SECONDS
            raise
        self._starved_until, rows = 0.0, request.sequences * options.length
        # Charges are journalled, so that a restart hands out no credit a second time.
        with contextlib.suppress(StorageError):
            return self._committer.commit(lambda _: self._charge(rows, count), _CHARGES)
        # A full disk must not stop samples.
        with self._committer.exclusive():
            change, count = self._charge(rows, count)
            self._apply([change] if change else [])
            return count

    def standing(self) -> dict[str, Any]:
        """The lead in rows, and the steps that paced writers may add; None without a limiter."""
        limiter = self._catalog.limiter
        if limiter is None:
            return {"lead": None, "room": None}
        room = limiter.room(self._catalog.counters.total_steps)
        if time.monotonic() < self._starved_until:
            room = max(room, 1 + int(limiter.tolerance / limiter.ratio))
        return {"lead": limiter.lead, "room": room}

    def _charge(self, rows: int, count: int) -> tuple[Frame | None, int]:
        limiter, steps = self._catalog.limiter, self._catalog.counters.total_steps
        if limiter is None:
            return None, count
        count = min(count, limiter.affordable(rows, steps))
        if not count:
            raise not_ready(f"dataset {self._name!r} {limiter.waiting_for(steps)}")
        return Frame({"sampled": count * rows}), count
