"""Which server is which of a dataset's shards, from what each says of itself."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Callable

from replaysvc_client._shards.ring import Ring, Server, Shard
from replaysvc_core.errors import Conflict, Unreachable
from replaysvc_core.info import BUDGETS, EpisodeQuery
from replaysvc_core.requests import Channel, GetShard, ListEpisodes
from replaysvc_core.sharing import Era, ShardInfo, Shared, Sharing, union
from replaysvc_core.threads import in_parallel


def home(episode: str, count: int) -> int:
    """Where an episode goes unless it must be elsewhere. Stored data relies on this hash."""
    digest = hashlib.blake2b(episode.encode(), digest_size=8, person=b"shard").digest()
    return int.from_bytes(digest, "little") % count


@dataclasses.dataclass
class Seating:
    """A dataset's shards by number. With version 0, they have not been told their places yet."""

    sharing: Sharing
    shards: list[Shard]
    # Servers that are listed, and that the next write makes shards too.
    newcomers: list[Shard]
    # Of those that have answered.
    infos: dict[Shard, ShardInfo]

    @property
    def holders(self) -> dict[Shard, Shared]:
        infos = {shard: self.infos.get(shard) for shard in self.shards}
        return {shard: info.shared for shard, info in infos.items() if info and info.shared}

    @property
    def is_read_only(self) -> bool:
        return any(self.infos[shard].is_read_only for shard in self.holders)

    @property
    def is_certain(self) -> bool:
        """Whether the servers would refuse a request once it is out of date."""
        return bool(self.sharing.version or self.sharing.whole or self.is_read_only)

    @functools.cached_property
    def shared(self) -> Shared | None:
        """None if there is no such dataset. Raises SchemaError if its parts do not fit together."""
        if not (holders := self.holders):
            return None
        newest = max(holders.values(), key=lambda shared: shared.version)
        if newest.version:
            return newest
        filled = [shard for shard in holders if self.infos[shard].has_rows] or list(holders)
        schema = union({f"shard {shard}": holders[shard].schema for shard in filled})
        # Until they know each other, each has an equal share of the budget.
        shares = [[getattr(s.settings, key) for s in holders.values()] for key in BUDGETS]
        count = self.sharing.count if self.sharing.whole else len(holders)
        steps, nbytes = (all(own) * sum(own) * count // len(own) for own in shares)
        settings = dataclasses.replace(newest.settings, max_steps=steps, max_bytes=nbytes)
        return Shared(settings, schema, newest.limiter, None)


class Survey:
    """Asks the servers about one dataset."""

    def __init__(
        self, ring: Ring, name: str, channel: Callable[[Shard], Channel], seconds: float | None
    ) -> None:
        self._ring, self._name, self._channel, self._seconds = ring, name, channel, seconds
        self._infos: dict[Shard, ShardInfo] = {}

    def seating(self) -> Seating:
        """Raises Conflict if the list has a server that cannot be one of the dataset's shards."""
        ring = self._ring
        servers = ring.listed
        self._ask(servers, needed=False)
        if not self._newest():
            # The dataset may be on those that are silent, or on others of their group.
            ring.until_one_answers(lambda: self._ask(servers, needed=True) or None, self._seconds)
        if not self._newest():
            servers = self._with_neighbours(servers)
            self._ask(servers, needed=True)
        if sharing := self._newest():
            return self._as_told(sharing, servers)
        return self._untold(servers)

    def _ask(self, servers: list[Shard], *, needed: bool) -> dict[Shard, ShardInfo]:
        def ask(server: Shard) -> None:
            send = functools.partial(self._channel(server).send, GetShard())
            if info := self._ring.ask(server, send, self._seconds, needed=needed):
                self._infos[server] = info

        in_parallel(ask, [server for server in servers if server not in self._infos])
        return self._infos

    def _own(self, server: Shard) -> Sharing | None:
        info = self._infos.get(server)
        return info.shared.sharing if info and info.shared else None

    def _newest(self) -> Sharing | None:
        told = [own for own in map(self._own, self._infos) if own and own.version]
        # Of two families, the one that has more of the servers is meant.
        votes = collections.Counter(own.family for own in told)
        return max(told, key=lambda own: (votes[own.family], own.version), default=None)

    def _as_told(self, sharing: Sharing, servers: list[Shard]) -> Seating:
        def claim(server: Shard) -> int | None:
            own = self._own(server)
            return own.number if own and own.family == sharing.family else None

        shards, rest = self._seated(sharing, servers, claim)
        if (newest := self._newest()) and newest.count > sharing.count:
            return self._as_told(newest, servers)
        for number, server in enumerate([*shards, *rest]):
            info = self._infos.get(server)
            own = self._own(server)
            is_early = sharing.whole <= number or sharing.version == 1 or own
            may_be_untold = number < sharing.count and is_early and not (own and own.version)
            if info and info.shared and claim(server) != number and not may_be_untold:
                raise self._foreign(server, "it has another dataset of that name")
            if (
                info
                and not info.shared
                and info.neighbour
                and info.neighbour.group != sharing.group
            ):
                raise self._foreign(server, "it is a shard of other servers")
        told = filter(None, map(self._own, shards))
        return Seating(max(told, key=lambda own: own.version), shards, rest, self._infos)

    def _seated(
        self, sharing: Sharing, servers: list[Shard], claim: Callable[[Shard], int | None]
    ) -> tuple[list[Shard], list[Shard]]:
        """A server for each place, and those of `servers` that have none."""
        seats: dict[int, Shard] = {}
        for server in servers:
            if (number := claim(server)) is not None and seats.setdefault(number, server) != server:
                raise self._foreign(server, f"{seats[number]} is shard {number} already")
        rest = [server for server in servers if server not in seats.values()]
        announced = [url for _, url in sharing.addresses]
        for number, (used, url) in enumerate(sharing.addresses):
            # Servers in containers may all announce the same URL.
            names = {used, url} if announced.count(url) == 1 else {used}
            same = [server for server in rest if self._names(server) & names]
            if number not in seats and same:
                seats[number] = rest.pop(rest.index(same[0]))
        lacking = {n: self._ring.at(a) for n, a in enumerate(sharing.addresses) if n not in seats}
        self._ask([server for found in lacking.values() for server in found[:1]], needed=False)
        for number, found in lacking.items():
            # Another server may have taken its address, and have a place of its own.
            found = [
                s for s in found if self._instance(s) not in map(self._instance, seats.values())
            ]
            if found[1:] and found[0] not in self._infos:
                found.sort(key=lambda server: server not in self._ask([server], needed=False))
            seats[number] = self._in_place_of(number, sharing, found[:1], rest)
        return [seats[number] for number in range(sharing.count)], rest

    def _in_place_of(
        self, number: int, sharing: Sharing, found: list[Shard], rest: list[Shard]
    ) -> Shard:
        """For a shard that is not listed by its address: one of the `rest`, or the one `found`."""
        if found and not rest:
            return found[0]
        answers = bool(found) and found[0] in self._infos
        for server in rest:
            info, is_same = (
                self._infos.get(server),
                self._instance(server) in map(self._instance, found),
            )
            place = info and info.neighbour and (info.neighbour.group, info.neighbour.number)
            may_move = isinstance(server.store, Server) and server.store.may_move
            may_replace = place == (sharing.group, number) or may_move or self._ring.allow_lost
            if is_same or (not answers and (not info or may_replace)):
                return rest.pop(rest.index(server))
        lacks = (
            f"shard {number} of dataset {self._name!r}, which was at {sharing.addresses[number][0]}"
        )
        if not rest:
            raise Unreachable(f"cannot find {lacks}: list it with the others")
        raise Conflict(
            f"{rest[0]} is listed, but not {lacks}. If that is lost for good, and this is to start "
            "empty in its place, connect once with allow_lost_shards=True and write"
        )

    def _with_neighbours(self, servers: list[Shard]) -> list[Shard]:
        """Servers that share other datasets share a new one too, in the same order."""
        infos = {server: self._infos[server] for server in servers if server in self._infos}
        places = {server: info.neighbour for server, info in infos.items() if info.neighbour}
        if not places:
            return servers
        largest = max(places.values(), key=lambda place: place.count)
        for server, place in places.items():
            if place.group != largest.group:
                raise self._foreign(server, "it is a shard of other servers")
        if len(places) >= largest.count:
            return sorted(servers, key=lambda s: places[s].number if s in places else len(servers))
        numbers = {s: place.number for s, place in places.items() if place.family == largest.family}
        shards, rest = self._seated(largest, servers, numbers.get)
        return shards + rest

    def _untold(self, servers: list[Shard]) -> Seating:
        """For a dataset that is new, is one server's, or is from before shards knew each other."""
        holders = [s for s in servers if s in self._infos and self._infos[s].shared]
        noted = max((own.count for own in map(self._own, holders) if own), default=0)
        if noted > len(servers):
            raise Conflict(
                f"dataset {self._name!r} is on {noted} shards, but only {servers} are listed: list "
                "them all, after which any one will do"
            )
        if len(holders) == 1 and not noted:
            shards = holders
        else:
            count = noted if noted >= len(holders) > 0 else len(servers)
            others = [server for server in servers if server not in holders][: count - len(holders)]
            shards = self._by_homes([s for s in servers if s in holders or s in others], holders)
        groups = [info.neighbour.group for info in self._infos.values() if info.neighbour]
        count, whole = len(shards), noted * (noted == len(shards))
        sharing = Sharing(count, whole=whole, group=min(groups, default=""), eras=(Era(0, count),))
        return Seating(sharing, shards, [s for s in servers if s not in shards], self._infos)

    def _by_homes(self, shards: list[Shard], holders: list[Shard]) -> list[Shard]:
        """In the order that they had when they were written, if their episodes' ids tell that."""

        def number(server: Shard) -> int | None:
            page = self._channel(server).send(
                ListEpisodes(EpisodeQuery(order="desc")), self._seconds
            )
            homes = {home(episode.id, len(shards)) for episode in page.episodes}
            return homes.pop() if len(homes) == 1 else -1 if homes else None

        found = zip(holders, in_parallel(number, holders), strict=True)
        numbers = {server: number for server, number in found if number is not None}
        if -1 in numbers.values() or len(set(numbers.values())) < len(numbers):
            return shards
        seats, others = {n: s for s, n in numbers.items()}, (s for s in shards if s not in numbers)
        return [seats.get(number) or next(others) for number in range(len(shards))]

    def _names(self, server: Shard) -> set[str]:
        info = self._infos.get(server)
        return {repr(server), repr(server).rstrip("/"), info.url if info else ""} - {""}

    def _instance(self, server: Shard) -> object:
        return self._infos[server].instance if server in self._infos else server

    def _foreign(self, server: Shard, why: str) -> Conflict:
        return Conflict(f"{server} is no shard of dataset {self._name!r}: {why}")
