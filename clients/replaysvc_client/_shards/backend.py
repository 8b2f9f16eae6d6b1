"""A handle on a dataset that is spread over shards."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Iterator
from typing import Any

from replaysvc_client._backend import Link
from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.batches import pass_batches
from replaysvc_client._core.frames import Frame
from replaysvc_client._core.options import SampleOptions
from replaysvc_client._core.store import Transport, log
from replaysvc_client._core.upload import Upload
from replaysvc_client._dataset import Dataset
from replaysvc_client._read.combine import in_parallel
from replaysvc_client._read.fetch import ChunkCache
from replaysvc_client._shards.drawing import ShardCombiner
from replaysvc_client._shards.schemas import all_fields, asking_for, filled
from replaysvc_client._shards.store import ShardedTransport
from replaysvc_client._shards.writing import ShardedOutbox
from replaysvc_client._write.queue import Outbox
from replaysvc_client.errors import Unreachable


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
        query, fields = {"name": self.name}, all_fields(ring, self.name)
        ends = ring.read(self.name, lambda reader: reader.call("cursor", query).header["serial"])[0]
        names = options.fields
        if names is None:
            names = [name for name, field in fields.items() if field.role != "log"]
        request = query | options.to_request() | {"timeout": 0}
        wanted = {name: fields[name] for name in names if name in fields}

        def ask(reader: Transport, place: list[int]) -> Frame:
            def call(some: list[str]) -> Frame:
                return reader.call("batches", request | {"ordered": place, "fields": some})

            return asking_for(names, lambda: fields, call)[0]

        for number, end in ends.items():
            try:
                for batch in (
                    pass_batches(functools.partial(ask, ring.readers[number]), end) if end else ()
                ):
                    if options.ids:
                        batch["sample/step_id"] = ring.global_ids(batch["sample/step_id"], number)
                    yield filled(batch, wanted, batch["is_first"].shape)
            except Unreachable as error:
                if not ring.allow_lost:
                    raise
                log.warning("a pass goes on without the rest of a shard: %s", error)
