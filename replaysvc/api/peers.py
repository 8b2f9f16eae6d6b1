"""How a shard reaches the others: for its viewer, and for senders that know of no other."""

import functools

from replaysvc.engine.store import OpenStore
from replaysvc_client import connect
from replaysvc_client._dataset import channel_of
from replaysvc_core.requests import Channel, Ping

_RETRY_SECONDS = 5.0
_KEPT = 64


class Peers:
    """A client of the shards, with this server's own token. It reads on without lost ones."""

    def __init__(self, store: OpenStore, token: str | None) -> None:
        self._store, self._token = store, token or ""
        self._channel = functools.lru_cache(_KEPT)(self._open)

    def whole(self, name: str) -> Channel:
        """The way to all shards of a dataset that this store has a part of."""
        dataset, url = self._store.get(name), self._store.url
        if (sharing := dataset.catalog.shard) and url.startswith("https"):
            # Its certificate may be only for the name that clients use.
            used, announced = sharing.addresses[sharing.number]
            url = used if announced == url else url
        return self._channel(url, name, dataset.identity)

    def _open(self, url: str, name: str, identity: str) -> Channel:
        client = connect(url, self._token, retry_seconds=_RETRY_SECONDS, allow_lost_shards=True)
        channel = channel_of(client.dataset(name))
        # From then on it knows that there are others.
        channel.send(Ping())
        return channel
