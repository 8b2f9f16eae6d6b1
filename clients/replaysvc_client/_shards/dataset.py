"""One handle's way to each of a dataset's shards."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Container, Iterable
from typing import TypeVar

from replaysvc_client._shards.agreement import next_step
from replaysvc_client._shards.ring import Ring, Shard
from replaysvc_client._shards.seating import Seating, Survey
from replaysvc_client._store_channel import StoreChannel
from replaysvc_core.errors import (
    AccessDenied,
    Conflict,
    DatasetGone,
    NotFound,
    SchemaError,
    ShardsChanged,
    Unreachable,
)
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import DatasetSettings
from replaysvc_core.requests import R, Request
from replaysvc_core.sharing import Shared, proposed
from replaysvc_core.threads import in_parallel

T = TypeVar("T")
# A request is refused once or twice for each change that comes in between.
_MOST_REFUSALS = 100


class ShardedDataset:
    """Finds a dataset's shards, keeps them agreed, and carries requests to them by number."""

    def __init__(self, ring: Ring, name: str, settings: DatasetSettings) -> None:
        self.ring, self.name, self._settings = ring, name, settings
        self.refs: dict[Shard, DatasetRef] = {}
        self._seating: Seating | None = None
        self._is_agreed = False

    def seating(self, seconds: float | None = None) -> Seating:
        """As last found, if that is certain."""
        if self._seating and self._seating.is_certain:
            return self._seating
        seating = self._survey(seconds)
        if seating.sharing.whole and not (seating.sharing.version or seating.newcomers):
            # They are known to belong together, so even a reader may tell them so.
            with contextlib.suppress(AccessDenied, SchemaError, Unreachable):
                return self.agree(None, seconds)
        return seating

    def agreed(self, seconds: float | None = None) -> Seating:
        """For a write: with every shard that answers up to date, and listed newcomers added."""
        if self._is_agreed and self._seating and self._seating.is_certain:
            return self._seating
        return self.agree(None, seconds)

    def agree(self, change: Shared | None, seconds: float | None = None) -> Seating:
        """The `change` is dropped if another has come first."""
        for _ in range(_MOST_REFUSALS):
            seating = self._survey(seconds)
            if not (shares := next_step(seating, change)):
                self._is_agreed = True
                return seating
            in_parallel(lambda pair: self._at(pair[0]).send(pair[1], seconds), [*shares.items()])
        raise self._unsettled()

    def retrying(self, call: Callable[[], T], seconds: float | None) -> T:
        """Make a call again whenever a shard says that the shards have changed, or must."""
        for refusals in range(_MOST_REFUSALS):
            try:
                return call()
            except ShardsChanged as error:
                change = proposed(error)
            time.sleep(refusals * 1e-3)
            if change:
                self.agree(change, seconds)
            else:
                self._survey(seconds)
        raise self._unsettled()

    def shard(self, seating: Seating, number: int) -> StoreChannel:
        return self._at(seating.shards[number], seating.sharing.seat(number))

    def each(
        self,
        seating: Seating,
        request: Request[R] | Callable[[int], Request[R]],
        seconds: float | None = None,
        *,
        numbers: Iterable[int] | None = None,
        needed: bool = True,
    ) -> dict[int, R]:
        """The replies of all shards, but those that lack the dataset or may be done without.

        Raises NotFound if all lack it. Unless they are `needed`, it waits for none.
        """
        asked = list(range(len(seating.shards)) if numbers is None else numbers)

        def ask(number: int) -> tuple[R] | NotFound | None:
            own, channel = (
                request(number) if callable(request) else request,
                self.shard(seating, number),
            )
            try:
                return self.ring.ask(
                    seating.shards[number],
                    lambda s: (channel.send(own, s),),
                    seconds,
                    needed=needed,
                )
            except DatasetGone:
                raise
            except NotFound as error:
                if seating.is_read_only and error.details.get("dataset"):
                    raise Conflict(
                        f"{self.name!r} is not whole: {channel.address} lacks it"
                    ) from None
                if not error.details.get("dataset"):
                    raise
                return error

        def attempt() -> list[tuple[R] | NotFound | None] | None:
            results = in_parallel(ask, asked)
            return results if any(results) or not needed or numbers is not None else None

        results = self.ring.until_one_answers(attempt, seconds)
        found = {n: r[0] for n, r in zip(asked, results, strict=True) if isinstance(r, tuple)}
        if not found and numbers is None and (errors := list(filter(None, results))):
            assert isinstance(errors[0], NotFound)
            raise errors[0]
        return found

    def live(
        self, seating: Seating, first: int, shunned: Container[int] = (), count: int = 0
    ) -> int:
        """The first shard from this one on that answers, of the first `count` if that is given."""
        count = count or len(seating.shards)
        numbers = sorted(((first + n) % count for n in range(count)), key=shunned.__contains__)
        shards = seating.shards
        return self.ring.until_one_answers(
            lambda: next(
                (n for n in numbers if not shards[n].is_lost() and shards[n].answers()), None
            ),
            None,
        )

    def _survey(self, seconds: float | None) -> Seating:
        survey = functools.partial(Survey, self.ring, self.name, self._at, seconds)
        try:
            seating = survey().seating()
        except Conflict:
            # Some may have answered before another client's change, and some after.
            seating = survey().seating()
        self._seating, self._is_agreed = seating, False
        return seating

    def _at(self, shard: Shard, seat: str = "/0/0") -> StoreChannel:
        return _Seated(
            shard, self.refs.setdefault(shard, DatasetRef(self.name)), self._settings, seat
        )

    def _unsettled(self) -> Conflict:
        return Conflict(f"the shards of dataset {self.name!r} do not come to agree: {self.ring}")


class _Seated(StoreChannel):
    """Its requests say which shard they are for. Each has its own ref, since others share this."""

    def __init__(self, shard: Shard, ref: DatasetRef, settings: DatasetSettings, seat: str) -> None:
        super().__init__(shard, DatasetRef(ref.name, ref.identity, seat), settings)
        self._known = ref

    def send(self, request: Request[R], retry_seconds: float | None = None) -> R:
        try:
            return super().send(request, retry_seconds)
        finally:
            self._known.identity = self.ref.identity or self._known.identity
