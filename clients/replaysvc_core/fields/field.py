"""A field, and the kind that handles its values.

A value has up to three forms. Writers give it and reads return it as an array. It travels and is
copied *packed*, such as a picture's JPEG file. And it is *stored* in chunks, in a column of fixed
width, or as bytes in a heap that such a column has the spans of.

To add a kind, subclass `Kind` in a file of its own, and `register` an instance.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from replaysvc_core.arrays import DTYPES, Array, Columns
from replaysvc_core.checks import brief
from replaysvc_core.codecs import CODECS, DEFAULT_CODEC
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.names import FLAGS, is_reward
from replaysvc_core.strings import objects, same_values

# Fields with rows of this size or more are stored and sent as compressed chunks.
LARGE_ROW_BYTES = 1024
BFLOAT16 = "bfloat16"
# Given spans and a function, it returns what that makes of each span's bytes, as objects.
Heap = Callable[[Array, Callable[[memoryview], object]], Array]
# Turns a column into an array of bytes objects.
Pack = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Field:
    """The type of one field in one row, and how it is kept.

    Attributes:
        dtype: Bool, an integer or a float of at most 64 bits, or `str` for text.
        shape: The shape of one row's value. If rows differ in their first axis, that is None.
        role: "observation", "action", "extra" or "log". Batches leave logs out by default.
        optional: Whether a row may lack the field. It then reads as zeros.
        classes: For a discrete field, how many values it takes, or that for each element.
        mutable: Whether `Dataset.update` may replace its values.
        codec: "blosc", which loses nothing, or "jpeg" or "video" for uint8 grey or RGB pictures.
            The dtype "bfloat16" stands for float32 with the codec of that name.
        durable: False makes a mutable field a cache, whose values are overwritten in place and
            never synced. After a crash each one is an old value, the new one, or unset.
        quality: With "jpeg" or "video", the quality from 1 to 100 at which pixels are encoded.
        per: "row", or "episode" for one value that all of an episode's rows share.
        derived: Whether `Dataset.derive` fills it in.
    """

    dtype: np.dtype[Any]
    shape: tuple[Any, ...]
    role: str
    optional: bool = False
    classes: int | tuple[int, ...] | None = None
    mutable: bool = False
    codec: str = DEFAULT_CODEC
    durable: bool = True
    quality: int | None = None
    per: str = "row"
    derived: bool = False

    @cached_property
    def kind(self) -> Kind:
        return max((kind for kind in KINDS if kind.claims(self)), key=lambda kind: kind.rank)

    @cached_property
    def row_bytes(self) -> int:
        """The size of one row's value in a batch."""
        return self.kind.row_bytes(self)

    @cached_property
    def packed_bytes(self) -> int:
        """The likely size of one row's packed value, before any compression."""
        return self.kind.packed_bytes(self)

    @cached_property
    def stored(self) -> Field:
        """The type of the array that a segment holds for this field."""
        return self.kind.stored(self)

    @cached_property
    def storage(self) -> Literal["memory", "chunks", "values"]:
        """Where a store reads it from: mapped memory, compressed chunks, or files of values."""
        if self.mutable:
            return "values"
        return "chunks" if self.kind.is_chunked(self) else "memory"

    @property
    def lacks_shape(self) -> bool:
        """Whether the field is to take its shape from its first value."""
        return self.kind.infers_shape and not self.shape

    @property
    def is_ragged(self) -> bool:
        return None in self.shape

    @property
    def dtype_name(self) -> str:
        """As a declaration gives it."""
        return BFLOAT16 if self.codec == BFLOAT16 else self.dtype.name

    def zeros(self, *sizes: int) -> Array:
        """What rows that lack the field read as."""
        return self.kind.zeros(self, (*sizes, *self.shape))

    def packed_name(self, name: str) -> str:
        """The name under which a read gives the field's packed values."""
        return f"sample/{self.kind.codec or 'packed'}/{name}" if self.kind.is_packed else name


# The stored type of a field whose values lie in a heap: the start and the stop of each one's bytes.
SPANS = Field(DTYPES["int64"], (2,), "extra")


class Kind(abc.ABC):
    """Sizes, checks, packs, stores and gathers the values of some fields.

    The defaults suit numbers that are stored as they come.
    """

    # What messages call the values.
    noun: ClassVar[str]
    # The `codec` by which a declaration asks for this kind, and the dtype that it then implies.
    codec: ClassVar[str | None] = None
    dtype: ClassVar[str | None] = None
    # Of several kinds that claim a field, the one with the highest rank has it.
    rank: ClassVar[int] = 1
    # Whether reads give numbers; and whether those are also what is stored, so that the store can
    # sum them and replace them.
    is_numeric: ClassVar[bool] = True
    is_plain: ClassVar[bool] = False
    # Whether each is as many numbers, which the store can read as cheaply as plain ones.
    is_fixed: ClassVar[bool] = False
    # Whether a read gives back every bit that was written.
    is_exact: ClassVar[bool] = True
    # Whether `pack` turns values into bytes, which writers may also give in their place.
    is_packed: ClassVar[bool] = False
    takes_classes: ClassVar[bool] = False
    # Whether a declaration may leave the shape to `shape_of`.
    infers_shape: ClassVar[bool] = False
    # If a packed picture is cheap to decode at a fraction of its size: (packed, shape, divisor).
    decode_smaller: Callable[[bytes, tuple[int, ...], int], Array] | None = None

    def claims(self, field: Field) -> bool:
        return field.codec == self.codec

    def remark(self, field: Field) -> str:
        """What a listing of fields says of this one, beside its type."""
        return self.codec or ""

    # Sizes.

    def row_bytes(self, field: Field) -> int:
        return field.dtype.itemsize * math.prod(field.shape)

    def packed_bytes(self, field: Field) -> int:
        return field.row_bytes

    # Checks. Each raises SchemaError.

    def declare(self, name: str, field: Field) -> Field:
        """The declared field, with this kind's defaults."""
        label = f"field {brief(name)}"
        if field.quality is not None:
            raise SchemaError(f"{label}: quality is for a lossy codec, as in codec='jpeg'")
        if not self.is_plain and (name in (*FLAGS, "discount") or is_reward(name)):
            raise SchemaError(f"{label} must hold numbers, not {self.noun}")
        if (field.mutable and not self.is_fixed) or (field.classes and not self.takes_classes):
            raise SchemaError(f"{label} holds {self.noun}, so it cannot be mutable or have classes")
        return field

    def shape_of(self, name: str, column: Array) -> tuple[int, ...]:
        """The shape that a field's first column gives it."""
        return column.shape[1:]

    @abc.abstractmethod
    def conform(self, name: str, field: Field, column: Array) -> Array:
        """A writer's column in the field's type. Packed values stay packed."""

    def takes_all_like(self, field: Field, column: Array) -> bool:
        """Whether every column of this dtype and shape conforms, so a writer can skip the check."""
        return (column.dtype, column.shape[1:], None) == (field.dtype, field.shape, field.classes)

    def verify(
        self, name: str, field: Field, packed: Array, reserve: Callable[[int], None]
    ) -> None:
        """Refuse packed values that would spoil a read. It may be slow, as no write waits for it.

        `reserve` is given the bytes that checking one value is about to take.
        """
        return

    # Packing.

    def can_pack(self, column: Array) -> bool:
        """Whether `pack` takes such columns, so that a writer has reason to ask for the schema."""
        return False

    def pack(self, field: Field, column: Array) -> Array:
        """An array of bytes objects, for a column that `can_pack` and has the field's type."""
        return column

    def packer(self, field: Field) -> Pack:
        """`pack` for the rows of one episode, in order. It may keep what it needs of them."""
        return functools.partial(self.pack, field)

    def take(self, packed: Array, rows: Array) -> Array:
        """Some rows of a packed column, as one that stands by itself."""
        return packed.take(rows, axis=0)

    def same(self, one: Array, other: Array) -> bool:
        """Whether two packed columns of one type and length hold the same values."""
        return same_values(one, other)

    def packed_zeros(self, field: Field) -> Array:
        """The packed value of one row that lacks the field."""
        return field.zeros(1)

    def all_zeros(self, field: Field, packed: Array) -> bool:
        """Whether each row holds what an absent one does."""
        zeros = self.take(self.packed_zeros(field), np.zeros(len(packed), np.intp))
        return not (packed != zeros).any()

    # Storing.

    def stored(self, field: Field) -> Field:
        return field

    def is_chunked(self, field: Field) -> bool:
        return field.stored.row_bytes >= LARGE_ROW_BYTES

    def store(self, field: Field, packed: Array) -> Array:
        """A packed column in the stored type, or as strings or bytes that go into a heap."""
        return packed

    # Gathering. The codec of a chunked field decodes it, so that a learner can do that.

    def gather(self, field: Field, stored: Array, heap: Heap) -> Array:
        """The packed values that these rows of the stored column stand for."""
        return self.widen(field, stored)

    def widen(self, field: Field, stored: Array) -> Array:
        """The same for a kind that `is_fixed`, and so needs no heap."""
        return stored

    def from_files(self, files: Mapping[int, bytes], copies: Array) -> Array:
        """The packed values of these stretches of chunks, if the field's codec keeps files."""
        return objects([files[key] for key in copies[:, 0].repeat(copies[:, 2]).tolist()])

    def unpack(self, field: Field, packed: Array) -> Array:
        return packed

    def present(self, name: str, field: Field, packed: Array, width: int | None) -> Columns:
        """What a read gives for a column. `dense` finishes it, which a learner can do.

        `width` is the field's `pad_to`.
        """
        return {name: self.unpack(field, packed)}

    def zeros(self, field: Field, shape: tuple[int, ...]) -> Array:
        return np.zeros(shape, field.dtype)


KINDS: list[Kind] = []


def register(kind: Kind) -> None:
    KINDS.append(kind)


def codec_names() -> list[str]:
    """What a declaration may give as its `codec`."""
    return list(dict.fromkeys([*CODECS, *filter(None, (kind.codec for kind in KINDS))]))


def describe(dtype: np.dtype[Any], shape: tuple[Any, ...]) -> str:
    return f"{'str' if dtype.kind in 'OU' else dtype} {list(shape)}"
