"""A dataset's part on each shard: its share of the budgets, and how a lost one is made anew."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from replaysvc_core.errors import DatasetGone, NotFound, ReplayError, Unreachable
from replaysvc_core.fields import field_to_json
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import (
    BUDGETS,
    LIMITER_SETTINGS,
    DatasetInfo,
    DatasetSettings,
    Sharing,
)
from replaysvc_core.store import RemoteStore, Transport

T = TypeVar("T")


class ShardStore(RemoteStore):
    """One shard as a `Store`. A write never creates a part with other settings than its peers'."""

    def __init__(self, transports: Sequence[Transport], number: int) -> None:
        super().__init__(transports[number])
        self._transports, self._number = transports, number

    def prepare(self, ref: DatasetRef, *, again: bool = False) -> None:
        """Give this shard the dataset if only others have it. It looks once, unless `again`."""
        if again or not self._own(ref).identity:
            try:
                self.schema(ref)
            except DatasetGone:
                raise
            except NotFound:
                self._restore(ref)

    def _own(self, ref: DatasetRef) -> DatasetRef:
        return ref.part(self._number)

    def _creating(self, ref: DatasetRef, write: Callable[[], T]) -> T:
        self.prepare(ref)
        result = super()._creating(ref, write)
        if not ref.recorded_whole and len(ref.identities()) == len(self._transports):
            with contextlib.suppress(ReplayError):
                record_whole([s.retrying_for(0) for s in shard_stores(self._transports)], ref)
        return result

    def _restore(self, ref: DatasetRef) -> None:
        count, lost = len(self._transports), bool(self._own(ref).identity)
        settings = share_of(ref.settings, self._number, count)
        for number, peer in enumerate(shard_stores(self._transports)):
            with contextlib.suppress(Unreachable), _unless_absent():
                if number != self._number:
                    settings, was_whole = self._like(peer.retrying_for(0), number, ref)
                    lost |= was_whole
                    break
        if settings or lost:
            self.configure(ref, settings | ({"lost": True} if lost else {}))

    def _like(
        self, peer: RemoteStore, number: int, ref: DatasetRef
    ) -> tuple[DatasetSettings, bool]:
        """This shard's settings, from a peer's, and whether it is known to have had the dataset."""
        count, info, schema = len(self._transports), peer.info(ref), peer.schema(ref)
        names = schema.declared if schema.provisional else schema.fields
        settings = DatasetSettings(
            max_steps=info.max_steps,
            max_bytes=info.max_bytes,
            idle_timeout=info.idle_timeout,
            fields={name: field_to_json(schema.fields[name]) for name in names},
        )
        if info.erase != "episodes":
            settings["erase"] = info.erase
        if info.about:
            settings["about"] = info.about
        if info.precision:
            settings["precision"] = info.precision
        if info.limiter and "shards" in info.limiter:
            kept = {key: info.limiter[key] for key in LIMITER_SETTINGS}
            settings["limiter"] = kept | {"shards": count}
        if not (sharing := whole_on(peer, ref, count)):
            return settings, False
        for key in BUDGETS:
            # Unless a client that keeps no such note has changed the budget since.
            if (sharing[key] + number) // count == settings[key]:
                settings[key] = (sharing[key] + self._number) // count
        return settings | {"sharing": sharing}, True


def shard_stores(transports: Sequence[Transport]) -> list[ShardStore]:
    return [ShardStore(transports, number) for number in range(len(transports))]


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


def whole_on(shard: RemoteStore, ref: DatasetRef, count: int) -> Sharing | None:
    """A shard's note that all `count` have had the dataset. The first release keeps none."""
    with _unless_absent():
        sharing = shard.sharing(ref)
        return sharing if sharing and sharing["count"] == count else None
    return None


def record_whole(shards: Sequence[RemoteStore], ref: DatasetRef) -> None:
    """Note on each shard that all have the dataset, so that a later absence shows as a loss."""
    if len(ref.identities()) == len(shards):
        infos: list[DatasetInfo] = [shard.info(ref) for shard in shards]
        steps, nbytes = (sum(getattr(info, key) for info in infos) for key in BUDGETS)
        sharing = Sharing(count=len(shards), max_steps=steps, max_bytes=nbytes)
        for shard in shards:
            if shard.sharing(ref) != sharing:
                shard.configure(ref, {"sharing": sharing})
        ref.recorded_whole = True


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except DatasetGone:
        raise
    except NotFound:
        pass
