"""Gets the next few batches of a stream from the store."""

from __future__ import annotations

from ._batches import Recipe, read_batches
from ._options import SampleOptions
from ._transport import Transport, Wait

# About this much a request: less pays for round trips, more delays the first batch in it.
_REQUEST_BYTES = 4 << 20


class Fetcher:
    def __init__(self, transport: Transport, dataset: str, options: SampleOptions) -> None:
        self._transport = transport
        self._request = {"name": dataset, **vars(options)}
        self._affordable = 1

    def fetch(self, index: int, count: int, wait: Wait) -> list[Recipe]:
        """Up to `count` batches from `index` on, or none if the dataset is not ready yet."""
        request = self._request | {"index": index, "count": min(count, self._affordable)}
        reply = wait.attempt(self._transport, "batches", request)
        if reply is None:
            return []
        recipes = read_batches(reply)
        received = sum(array.nbytes for array in reply.arrays.values())
        self._affordable = max(1, _REQUEST_BYTES * len(recipes) // received)
        return recipes
