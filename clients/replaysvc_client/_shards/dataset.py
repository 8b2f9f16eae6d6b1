"""One dataset on every shard: each shard's share of the settings, and restoring a lost one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from replaysvc_client._channel import StoreChannel
from replaysvc_client._shards.ring import Ring, Shard
from replaysvc_core.errors import Conflict, DatasetGone, NotFound, ReplayError, Unreachable
from replaysvc_core.fields import field_to_json
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import BUDGETS, LIMITER_SETTINGS, DatasetSettings, Sharing
from replaysvc_core.requests import (
    Configure,
    GetInfo,
    GetSchema,
    GetSharing,
    ListSnapshots,
    R,
    Request,
)
from replaysvc_core.threads import in_parallel

T = TypeVar("T")


class ShardedDataset:
    """A dataset's channels to its shards, which are numbered as in the ring."""

    def __init__(self, ring: Ring, name: str) -> None:
        self.ring, self.name = ring, name
        self.refs = [DatasetRef(name) for _ in ring.shards]
        # The settings that the handle was given, for when no shard has the dataset any more.
        self.settings = DatasetSettings()
        # For requests that wait for a lost shard, and for reads that may go on without it.
        self.shards = list(map(StoreChannel, ring.shards, self.refs))
        self.readers = list(map(StoreChannel, ring.readers, self.refs))
        # Whether every shard is known to have noted that all have the dataset.
        self.recorded_whole = False

    def writer(self, number: int) -> StoreChannel:
        """For writes that may create the dataset on this shard."""
        return _ShardWriter(self, number)

    def read(
        self, call: Callable[[StoreChannel], T], retry_seconds: float | None = None
    ) -> tuple[dict[int, T], list[str]]:
        """Each shard's result, and the shards that are lost. Raises NotFound if all of them do."""
        ring = self.ring

        def one(reader: StoreChannel) -> T | ReplayError:
            try:
                return call(reader)
            except (NotFound, Unreachable) as error:
                if isinstance(error, Unreachable) and not ring.allow_lost:
                    raise
                return error

        def attempt() -> list[T | ReplayError] | None:
            results = in_parallel(one, self.readers)
            return None if all(isinstance(r, Unreachable) for r in results) else results

        results = ring.until_one_answers(attempt, retry_seconds)
        found = {n: r for n, r in enumerate(results) if not isinstance(r, ReplayError)}
        if not found:
            # What was asked for may be on a lost shard.
            errors = [r for r in results if isinstance(r, ReplayError)]
            raise max(errors, key=lambda error: isinstance(error, (Unreachable, DatasetGone)))
        lacking = [s for s, r in zip(ring.shards, results, strict=True) if isinstance(r, NotFound)]
        self.check_whole(min(found), lacking)
        for result in results:
            if isinstance(result, DatasetGone):
                raise result
        lost = [repr(ring.shards[n]) for n, r in enumerate(results) if isinstance(r, Unreachable)]
        return found, lost

    def check_whole(self, holder: int, lacking: list[Shard]) -> None:
        """A shard may not have had a dataset's first write yet, but it must have a snapshot."""
        owner, _, name = self.name.rpartition("@")
        if owner and lacking:
            with contextlib.suppress(NotFound):
                snapshots = self.ring.shards[holder].send(DatasetRef(owner), ListSnapshots())
                if any(snapshot.name == name for snapshot in snapshots):
                    raise Conflict(f"snapshot {self.name!r} is not whole: {lacking} lack it")

    def prepare(self, number: int, retry_seconds: float | None = None) -> None:
        """Give a shard the dataset if only others have it."""
        with _unless_absent():
            self.shards[number].send(GetSchema(), retry_seconds)
            return
        self.restore(number, retry_seconds)

    def restore(self, number: int, retry_seconds: float | None) -> None:
        """Make the dataset on a shard, with the settings of the first peer that has it."""
        lost = bool(self.refs[number].identity)
        settings = share_of(self.settings, number, len(self.ring))
        for peer in range(len(self.ring)):
            with contextlib.suppress(Unreachable), _unless_absent():
                if peer != number:
                    settings, was_whole = self._settings_like(peer, number)
                    lost |= was_whole
                    break
        if settings or lost:
            self.shards[number].send(
                Configure(settings | ({"lost": True} if lost else {})), retry_seconds
            )

    def sharing_on(self, shard: StoreChannel, retry_seconds: float | None = None) -> Sharing | None:
        """A shard's note that every shard of this ring has had the dataset, if it has one."""
        with _unless_absent():
            sharing = shard.send(GetSharing(), retry_seconds)
            return sharing if sharing and sharing["count"] == len(self.ring) else None
        return None

    def record_whole(self, retry_seconds: float | None = None) -> None:
        """Note on each shard that all have the dataset, so that a later absence shows as a loss."""
        if all(ref.identity for ref in self.refs):
            infos = [shard.send(GetInfo(), retry_seconds) for shard in self.shards]
            steps, nbytes = (sum(getattr(info, key) for info in infos) for key in BUDGETS)
            sharing = Sharing(count=len(infos), max_steps=steps, max_bytes=nbytes)
            for shard in self.shards:
                if shard.send(GetSharing(), retry_seconds) != sharing:
                    shard.send(Configure({"sharing": sharing}), retry_seconds)
            self.recorded_whole = True

    def _settings_like(self, peer: int, number: int) -> tuple[DatasetSettings, bool]:
        """A shard's settings, from a peer's, and whether it is known to have had the dataset."""
        count, channel = len(self.ring), self.shards[peer]
        info, schema = channel.send(GetInfo(), 0), channel.send(GetSchema(), 0)
        names = schema.declared if schema.provisional else schema.fields
        settings = DatasetSettings(
            max_steps=info.max_steps,
            max_bytes=info.max_bytes,
            idle_timeout=info.idle_timeout,
            erase=info.erase,
            about=info.about,
            fields={name: field_to_json(schema.fields[name]) for name in names},
            implied=schema.implied,
        )
        if info.precision:
            settings["precision"] = info.precision
        if info.limiter and "shards" in info.limiter:
            kept = {key: info.limiter[key] for key in LIMITER_SETTINGS}
            settings["limiter"] = kept | {"shards": count}
        if not (sharing := self.sharing_on(channel, 0)):
            return settings, False
        for key in BUDGETS:
            # Unless the budget has been changed on that shard alone since.
            if (sharing[key] + peer) // count == settings[key]:
                settings[key] = (sharing[key] + number) // count
        return settings | {"sharing": sharing}, True


class _ShardWriter(StoreChannel):
    """A write through it never creates the dataset with other settings than its peers have."""

    def __init__(self, dataset: ShardedDataset, number: int) -> None:
        super().__init__(dataset.ring.shards[number], dataset.refs[number])
        self._dataset, self._number = dataset, number

    def send(self, request: Request[R], retry_seconds: float | None = None) -> R:
        if request.creates and not self._ref.identity:
            self._dataset.prepare(self._number, retry_seconds)
        reply = super().send(request, retry_seconds)
        if request.creates and not self._dataset.recorded_whole:
            with contextlib.suppress(ReplayError):
                self._dataset.record_whole(0)
        return reply

    def _restore(self, retry_seconds: float | None) -> None:
        self._dataset.restore(self._number, retry_seconds)


def share_of(settings: DatasetSettings, number: int, count: int) -> DatasetSettings:
    """The settings of one of `count` shards, which divide the budgets evenly."""
    share = settings.copy()
    for key in BUDGETS:
        if key in settings:
            share[key] = (settings[key] + number) // count
    if isinstance(limiter := settings.get("limiter"), dict):
        share["limiter"] = limiter | {"shards": count}
    if number:
        share.pop("lifetime", None)
    return share


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except DatasetGone:
        raise
    except NotFound:
        pass
