"""How a dataset's shards come to have the same settings, fields and list of shards.

Each change is a new version. It goes first to one shard, which takes only one of any number, and
from there to the others. Any writer finishes what another has left half done.
"""

from __future__ import annotations

import dataclasses
import hashlib
import secrets

from replaysvc_client._shards.ring import Shard
from replaysvc_client._shards.seating import Seating
from replaysvc_core.errors import Conflict, Unreachable
from replaysvc_core.requests import Share
from replaysvc_core.sharing import Era, Shared, Sharing

# Writers may go on for a while before their shards have heard of a new era.
_SERIALS_TO_SPARE = 1 << 16


def next_step(seating: Seating, proposed: Shared | None) -> dict[Shard, Share]:
    """What to send to which shards now, if anything. Then they are to be surveyed again."""
    sharing, holders = seating.sharing, seating.holders
    if seating.is_read_only or not (shared := seating.shared or proposed):
        return {}
    behind = {
        shard: _share(shared, number)
        for number, shard in enumerate(seating.shards)
        if shard in seating.infos
        and (holders[shard].version if shard in holders else 0) < sharing.version
    }
    if behind:
        return behind
    if proposed and proposed.sharing and proposed.version == sharing.version > 0:
        shared = proposed
    servers = [*seating.shards, *seating.newcomers]
    if all(server in seating.infos for server in servers):
        sharing = _with_servers(seating)
    elif not sharing.version:
        silent = [server for server in servers if server not in seating.infos]
        raise Unreachable(f"a dataset is made on all its shards at once, but {silent} are lost")
    if sharing == seating.sharing and shared is not proposed:
        return {}
    # Until they have places, clients may list them in any order.
    first = (
        seating.shards[0]
        if sharing.version
        else min(seating.shards, key=lambda s: seating.infos[s].instance)
    )
    sharing = dataclasses.replace(sharing, version=sharing.version + 1)
    return {
        first: _share(dataclasses.replace(shared, sharing=sharing), seating.shards.index(first))
    }


def _with_servers(seating: Seating) -> Sharing:
    """The dataset's sharing with the newcomers, and with each server's present address."""
    sharing, servers = seating.sharing, [*seating.shards, *seating.newcomers]
    infos = [seating.infos[server] for server in servers]
    instances = sorted({info.instance for info in infos})
    if len(instances) < len(servers):
        raise Conflict(f"a shard is listed twice, by different addresses, in {servers}")
    known = dict(enumerate(sharing.addresses))
    addresses = tuple(
        known[n] if n in known and known[n][1] == info.url else (repr(servers[n]), info.url)
        for n, info in enumerate(infos)
    )
    eras = sharing.eras
    if seating.newcomers:
        first = max(eras[-1].first, *(info.next_serial for info in infos)) + _SERIALS_TO_SPARE
        eras = (*eras, Era(first, len(servers)))
    return dataclasses.replace(
        sharing,
        count=len(servers),
        whole=sharing.count if sharing.version else sharing.whole,
        family=sharing.family or secrets.token_hex(16),
        # The same for clients that make these servers' first datasets at the same moment.
        group=sharing.group
        or hashlib.blake2b("".join(instances).encode(), digest_size=16).hexdigest(),
        addresses=addresses,
        eras=eras,
    )


def _share(shared: Shared, number: int) -> Share:
    assert shared.sharing
    sharing = dataclasses.replace(shared.sharing, number=number)
    return Share(dataclasses.replace(shared, sharing=sharing), number < sharing.whole)
