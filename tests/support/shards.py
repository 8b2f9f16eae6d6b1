"""Shards in this process, and handles that reach one shard alone."""

import zlib

from replaysvc.embedded import owned_store
from replaysvc.engine.limits import Limits
from replaysvc_client import Client
from replaysvc_client._shards import placing
from replaysvc_client._shards.ring import Ring


def open_shards(folder, numbers=range(3)):
    return Client(Ring([owned_store(folder / f"shard-{n}", Limits()) for n in numbers], False, 0))


def make_unequal(patch):
    """Whole episodes go to three shards as 1 : 3 : 6."""
    shares = [0, 1, 1, 1, 2, 2, 2, 2, 2, 2]
    patch.setattr(placing, "home", lambda id, count: shares[zlib.crc32(id.encode()) % 10] % count)


def part(client, name, number):
    """A handle whose requests all go to one shard."""
    data = client.dataset(name)
    data._channel.send = placing.ShardWriter(data._channel._to._dataset, number).send
    return data
