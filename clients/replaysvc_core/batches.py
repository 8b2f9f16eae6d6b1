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
from typing import Any, Literal, NamedTuple

import numpy as np

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.codecs import PackedChunks
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields import Field
from replaysvc_core.schema import Schema
from replaysvc_core.wire import Count, Positive

# A chunk's key is its source's number and, in these low bits, its own. A segment's number is odd.
CHUNK_BITS = 22
CHUNK_MASK = (1 << CHUNK_BITS) - 1
SEALED = 1 << CHUNK_BITS


class Cursor(NamedTuple):
    """Where an online stream stands.

    Fresh are the episodes from `serial` on, and older ones from the step ids in `steps` on.
    """

    serial: Count
    steps: Array

    @classmethod
    def start(cls) -> Cursor:
        """The one for which everything is fresh."""
        return cls(0, np.zeros(0, np.int64))

    def check(self) -> None:
        if self.steps.dtype != np.int64 or self.steps.ndim != 1 or (self.steps < 0).any():
            raise InvalidInput("a cursor's steps must be a list of step ids")


def cursors_to_state(cursors: list[Cursor]) -> Any:
    """A stream's state has a dict for one store, and a list of those for shards."""
    return [cursor._asdict() for cursor in cursors] if cursors[1:] else cursors[0]._asdict()


def cursors_from_state(state: Any) -> list[Cursor]:
    given = state if isinstance(state, list) else [state]
    if not all(isinstance(one, dict) and one.keys() == set(Cursor._fields) for one in given):
        raise InvalidInput("this state is not that of an online stream over one dataset")
    return [Cursor(one["serial"], np.asarray(one["steps"], np.int64)) for one in given]


class FieldPlan(NamedTuple):
    """How to put together one large field of a reply's batches, whose sequences make `shape`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    codec: str
    # For each stretch of rows, in order: its chunk's key, its first row there, and its length.
    copies: Array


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


class SegmentField(NamedTuple):
    """One large field of one segment."""

    # The same for the same chunks, in any store and after any restart.
    identity: str
    rows: Positive
    chunk_rows: Positive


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
    # The batches' sequences lie end to end.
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
    limiter: bool = False
    # If a request goes to several shards, and batches may lag: for how long to plan ahead.
    seconds_ahead: float = 0.0
    # For an online stream: the cursors that its next request gives.
    online: list[Cursor] | None = None


class Position(NamedTuple):
    """How far a learner's mirror has followed a dataset."""

    # Changes when the store restarts, and with the dataset's schema.
    epoch: str
    # Those of the store's episode table.
    layout: Count
    changes: Count
    # How many updates of priorities there have been.
    updates: Count
    # The rows that the mirror lacks are the fresh ones.
    cursor: Cursor


@dataclasses.dataclass
class Delta:
    """What a dataset has that a mirror at some position lacks, or as much of it as fits."""

    position: Position
    # Whether the mirror now has every row.
    is_complete: bool
    # If the mirror is to start anew: the schema, and the fields of a batch.
    start: tuple[Schema, dict[str, Field]] | None
    # Some columns of the episodes that have changed, and `passes` as `named` gives it.
    episodes: Columns
    # If so, an episode that is not among them has been erased.
    lists_all: bool
    # Three rows: the serial, the first row and the stop of each range of new rows.
    new: Array
    values: Columns
    # The same for rows that now lie in other chunks. Each large field has `FieldPlan.copies` for
    # the new rows and then these.
    moved: Array
    copies: Columns
    # The same for rows whose priorities are new or have changed, if the options need those.
    weighed: Array
    priorities: Array
    # And for the rows of `episodes` that pass the filter's `where`.
    where: tuple[str, ...]
    true: Array
    max_steps: Count
    max_batch_bytes: Count
    # What a reply says of the store and the dataset's size.
    empty_reply: BatchReply

    @property
    def ranges(self) -> tuple[Array, ...]:
        return self.new, self.moved, self.weighed, self.true
