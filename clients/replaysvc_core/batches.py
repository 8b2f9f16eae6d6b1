"""The messages of sampling: a request for batches, and a reply of small fields, plans and chunks.

A reply does not hold its large fields as arrays. For each it has a plan, which says which rows of
which chunks make up the batch, so that a client can cache chunks and decode them in parallel.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from replaysvc_core.arrays import DTYPES, Array, Columns
from replaysvc_core.checks import check_count
from replaysvc_core.codecs import CODECS, DEFAULT_CODEC, PackedChunks, codec_to_json
from replaysvc_core.errors import InvalidInput, ReplayError
from replaysvc_core.fields import Field, field_to_json, parse_field
from replaysvc_core.info import LimiterPart
from replaysvc_core.messages import Json, Message
from replaysvc_core.options import Goal, SampleOptions, check_index, sample_options

# The key of the chunk that rows without a value come from.
ZEROS = -1
# Any other key is its source's number and, in these low bits, its own. A segment's number is odd.
CHUNK_BITS = 22
CHUNK_MASK = (1 << CHUNK_BITS) - 1
SEALED = 1 << CHUNK_BITS
_MAX_BATCHES = 256


class Cursor(NamedTuple):
    """Where an online stream stands.

    Fresh are the episodes from `serial` on, and older ones from the step ids in `steps` on.
    """

    serial: int
    steps: list[int]


@dataclasses.dataclass(frozen=True)
class BatchRequest:
    """Asks for batches number `index` to `index + count - 1`. The reply may hold fewer."""

    options: SampleOptions
    index: int = 0
    count: int = 1
    # If given, the reply is one batch of just these sequences, numbered through all the batches.
    only: list[int] | None = None
    online: Cursor | None = None
    # For an ordered pass: the step id to go on from, and the serial to stop before.
    ordered: tuple[int, int] | None = None
    # Whether the reply is to carry the chunks that its plans name, or those that have no file yet.
    chunks: bool | Literal["unsealed"] = True
    # For a read: the step id at which each sequence starts.
    at: list[int] | None = None
    # From a stream that prefetches, for the viewer: the last batch that its caller has taken.
    used: int | None = None

    @property
    def draws(self) -> bool:
        """Whether its sequences are drawn, and so wait for data and for the limiter."""
        return self.ordered is None and self.at is None

    @property
    def sequences(self) -> int:
        """The number of sequences in one batch of the reply."""
        return self.options.batch_size if self.only is None else len(self.only)

    def with_options(self, **changes: Any) -> BatchRequest:
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def with_fields(self, names: list[str]) -> BatchRequest:
        return dataclasses.replace(self, options=self.options.with_fields(names))

    def to_json(self) -> Json:
        own = vars(self) | {"options": None, "online": self.online and self.online._asdict()}
        # It travels as a header, which a server of the first release passes over.
        del own["used"]
        return self.options.to_json() | {key: own[key] for key in own if own[key] is not None}

    @classmethod
    def from_json(cls, data: Json) -> BatchRequest:
        """Raises InvalidInput for a request that makes no sense."""
        given = dict(data)
        only, online, ordered = (given.pop(key, None) for key in ("only", "online", "ordered"))
        index, chunks = check_index(given.pop("index", 0)), given.pop("chunks", True)
        count = check_count(given.pop("count", 1), "count", 1, _MAX_BATCHES)
        at, goal = given.pop("at", None), given.pop("goal", None)
        options = sample_options(**given, goal=goal and Goal(*goal))
        if goal and options.mode not in ("within", "pad"):
            raise InvalidInput("a goal needs mode 'within' or 'pad'")
        if at is not None and (
            (len(at), count, options.mode) != (options.batch_size, 1, "pad")
            or any((online, ordered, options.select, goal))
        ):
            raise InvalidInput(
                "a read is one batch in mode 'pad', with a step id for each sequence, and takes "
                "no select, online, ordered or goal"
            )
        if (online or ordered) and count > 1:
            raise InvalidInput("online and ordered batches come one at a time: count must be 1")
        if ordered and (
            online or only is not None or options.select or goal or options.mode != "pad"
        ):
            raise InvalidInput(
                "an ordered pass has mode 'pad', and takes no select, online or only"
            )
        if only is not None:
            sequences = check_count(
                count * options.batch_size, "count times batch_size", 1, 1 << 24
            )
            check_count(max(only, default=0), "a sequence in only", 0, sequences - 1)
        cursor = Cursor(**online) if online else None
        return cls(options, index, count, only, cursor, ordered, chunks, at)


@dataclasses.dataclass(frozen=True)
class SamplingWeight:
    """How much one shard has to draw from, by which a client shares sequences out among shards.

    Over HTTP it is the reply to a request for batches whose `only` is empty.
    """

    weight: int
    steps: int
    # Those that a batch would have; None if the dataset does not exist, or was not asked.
    fields: dict[str, Field] | None = None
    # Why the weight is zero, if it is.
    reason: str | None = None
    # The shard's part of the dataset's limiter, if it has one and was asked only for its weight.
    part: LimiterPart | None = None

    def to_json(self) -> Json:
        data = {key: value for key, value in vars(self).items() if value is not None}
        if self.fields is not None:
            data["fields"] = {name: field_to_json(field) for name, field in self.fields.items()}
        return data

    @classmethod
    def from_json(cls, data: Json) -> SamplingWeight:
        specs = data.get("fields")
        fields = specs and {name: parse_field(name, spec) for name, spec in specs.items()}
        return cls(data["weight"], data["steps"], fields, data.get("reason"), data.get("part"))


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


def chunks_to_arrays(fields: Mapping[str, KeyedChunks]) -> Columns:
    return {
        f"{part}/{name}": array
        for name, (keys, (data, sizes)) in fields.items()
        for part, array in (("chunks", data), ("sizes", sizes), ("keys", keys))
    }


def chunks_from_arrays(arrays: Columns) -> dict[str, KeyedChunks]:
    names = [key.removeprefix("keys/") for key in arrays if key.startswith("keys/")]
    return {
        n: KeyedChunks(
            arrays[f"keys/{n}"], PackedChunks(arrays[f"chunks/{n}"], arrays[f"sizes/{n}"])
        )
        for n in names
    }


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
    # What the next request gives to go on. An ordered pass has `last` in its final reply instead.
    online: Cursor | None = None
    ordered: tuple[int, int] | None = None
    last: bool = False

    def to_message(self) -> Message:
        header: Json = {key: getattr(self, key) for key in _PLAIN_KEYS} | {"chunked": {}}
        arrays = {f"rows/{name}": array for name, array in self.rows.items()}
        for name, plan in self.plans.items():
            spec = {"dtype": plan.dtype.name, "shape": plan.shape}
            header["chunked"][name] = spec | codec_to_json(plan.codec)
            arrays[f"copies/{name}"], arrays[f"ends/{name}"] = plan.copies, plan.ends
        if self.weight:
            header |= self.weight.to_json()
        if self.limiter:
            header["limiter"] = True
        if self.machine:
            header |= {"machine": self.machine, "unsealed_bytes": self.unsealed_bytes}
        if self.online:
            header["online"] = self.online._asdict()
        if self.ordered or self.last:
            header["ordered"] = self.ordered
        return Message(header, arrays | chunks_to_arrays(self.chunks))

    @classmethod
    def from_message(cls, message: Message) -> BatchReply:
        header, arrays = message.header, message.arrays
        reply = cls(**{key: header[key] for key in _PLAIN_KEYS}, chunks=chunks_from_arrays(arrays))
        reply.rows = {
            k.removeprefix("rows/"): a for k, a in arrays.items() if k.startswith("rows/")
        }
        for name, spec in header["chunked"].items():
            if (codec := spec.get("codec", DEFAULT_CODEC)) not in CODECS:
                raise ReplayError(f"field {name!r} needs the codec {codec!r}: upgrade this client")
            where = arrays[f"copies/{name}"], arrays[f"ends/{name}"]
            reply.plans[name] = FieldPlan(
                DTYPES[spec["dtype"]], tuple(spec["shape"]), codec, *where
            )
        reply.weight = SamplingWeight.from_json(header) if "weight" in header else None
        reply.limiter, reply.machine = "limiter" in header, header.get("machine", "")
        reply.unsealed_bytes = header.get("unsealed_bytes", 0)
        reply.online = Cursor(**header["online"]) if "online" in header else None
        if place := header.get("ordered"):
            reply.ordered = place[0], place[1]
        reply.last = "ordered" in header and not place
        return reply


_PLAIN_KEYS = ("count", "epoch", "raw_bytes", "stored_bytes")
