"""A handle on a dataset that is spread over shards."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import Any

from .._arrays import Columns
from .._cache import ChunkCache
from .._combiner import in_parallel
from .._dataset import Dataset
from .._link import Link
from .._options import SampleOptions
from .._outbox import Outbox
from .._upload import Upload
from .drawing import ShardCombiner
from .operations import ShardedTransport
from .writing import ShardedOutbox


class ShardedLink(Link):
    def __init__(self, transport: ShardedTransport) -> None:
        super().__init__(transport)
        self._sharded = transport
        self.ring = transport.ring

    def append(self, dataset: str, upload: Upload) -> dict[str, Any]:
        return self._sharded.append(dataset, upload)


class ShardedDataset(Dataset):
    _link: ShardedLink

    def _outbox(self, pace: bool) -> Outbox:
        return ShardedOutbox(self._link.ring, self.name)

    def _new_id(self) -> str:
        ring = self._link.ring
        return ring.new_id(ring.live(secrets.randbelow(len(ring)), set()))

    def _fetcher(
        self, options: SampleOptions, cache: ChunkCache | None, cursor: Any
    ) -> ShardCombiner:
        return ShardCombiner(self._link.ring, self.name, options, cache, cursor)

    def _cursor(self) -> list[Any]:
        return in_parallel(
            lambda shard: Dataset(Link(shard), self.name)._cursor(), self._link.ring.shards
        )

    def _pass(self, options: SampleOptions) -> Iterator[Columns]:
        """One shard after another."""
        ring = self._link.ring
        for number in ring.read(lambda reader: reader.call("schema", {"name": self.name}))[0]:
            for batch in Dataset(Link(ring.shards[number]), self.name)._pass(options):
                if options.ids:
                    batch["sample/step_id"] = ring.global_ids(batch["sample/step_id"], number)
                yield batch
