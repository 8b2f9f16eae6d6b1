"""The reply to a request for batches: small fields, plans and chunks.

A reply does not hold its large fields as arrays. For each it has a plan, which says which rows of
which chunks make up the batch, so that a client can cache chunks and decode them in parallel.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import platform
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.codecs import PackedChunks
from replaysvc_core.fields import Field
from replaysvc_core.info import LimiterPart
from replaysvc_core.wire import Count

# The key of the chunk that rows without a value come from.
ZEROS = -1
# Any other key is its source's number and, in these low bits, the chunk's.
# A segment's number is odd.
CHUNK_BITS = 22
CHUNK_MASK = (1 << CHUNK_BITS) - 1
SEALED = 1 << CHUNK_BITS


class Cursor(NamedTuple):
    """Where an online stream stands.

    Fresh are the episodes from `serial` on, and older ones from the step ids in `steps` on.
    """

    serial: Count
    steps: list[Annotated[int, Meta(ge=0, le=2**63 - 1)]]


@dataclasses.dataclass(frozen=True)
class SamplingWeight:
    """How much one shard has to draw from, by which a client shares sequences out among shards."""

    weight: int
    steps: int
    # The fields that a batch would have; None if the dataset does not exist, or in a `BatchReply`.
    fields: dict[str, Field] | None = None
    # Why the weight is zero, if it is.
    reason: str | None = None
    # The shard's part of the dataset's limiter, if it has one and was asked only for its weight.
    part: LimiterPart | None = None


class FieldPlan(NamedTuple):
    """How to put together one large field of a reply's batches, each of which has `shape`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    codec: str
    # For each stretch of rows, in order: its chunk's key, its first row there, and its length.
    copies: Array
    # For each batch, the index in `copies` at which it ends.
    ends: Array


class KeyedChunks(NamedTuple):
    """Chunks of one field, and the key of each."""

    keys: Array
    packed: PackedChunks


class ChunkFile(NamedTuple):
    """The file in which a segment has one field's chunks."""

    path: str
    # Where each chunk starts, and where the last ends.
    bounds: list[int]
    # The last four bytes of each chunk, in hex.
    checksums: str


# By field, and by the segment's number.
ChunkFiles = dict[str, dict[int, ChunkFile]]


@functools.lru_cache(256)
def machine_digest(epoch: str, speaker: Literal["store", "reader"]) -> str:
    """What a store and a reader each send, to show that they run under the same kernel."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    machine = boot.read_text() if boot.exists() else platform.node()
    return hashlib.blake2b(
        f"{speaker}/{epoch}/{machine}".encode(errors="replace"), digest_size=16
    ).hexdigest()


@dataclasses.dataclass
class BatchReply:
    """`count` batches: their small fields ready, and a plan for each large one."""

    count: int
    # Each is `[count, batch_size, ...]`.
    rows: Columns = dataclasses.field(default_factory=dict)
    plans: dict[str, FieldPlan] = dataclasses.field(default_factory=dict)
    chunks: dict[str, KeyedChunks] = dataclasses.field(default_factory=dict)
    # A chunk's key means something only together with this, which changes when a store restarts.
    epoch: str = ""
    # If the store offers its files to readers on its machine, `machine_digest` of its epoch.
    machine: str = ""
    # The size of the dataset's large fields, decoded and compressed, for a cache to fit itself to.
    raw_bytes: int = 0
    stored_bytes: int = 0
    # With `machine`: how much of `stored_bytes` is in no file that a reader could map.
    unsealed_bytes: int = 0
    # With `only` in the request: the dataset's weight, and whether it has a limiter.
    weight: SamplingWeight | None = None
    limiter: bool = False
    # For an online stream: the cursor that its next request gives.
    online: Cursor | None = None
