"""One field: its type, what its name implies, and how its declaration is checked."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np

from replaysvc_core.arrays import DTYPES, Array
from replaysvc_core.checks import brief, check_count, check_field_name
from replaysvc_core.codecs import CODECS, DEFAULT_CODEC, JPEG, codec_to_json
from replaysvc_core.errors import SchemaError
from replaysvc_core.pictures import DEFAULT_QUALITY, is_picture
from replaysvc_core.strings import TEXT

FLAGS = ("is_first", "is_last", "is_terminal")
SCALARS = (*FLAGS, "reward")
ROLES = ("observation", "action", "extra", "log")
# What a read of rows may name beside fields. The last two go before a field's name: for whether a
# mutable value is set, and for a JPEG field's files in place of their pixels.
STEP_ID, PRIORITY, SET, JPEG_FILES = (
    "sample/step_id",
    "sample/priority",
    "sample/set/",
    "sample/jpeg/",
)
# Fields with rows of this size or more are stored and sent as compressed chunks.
LARGE_ROW_BYTES = 1024
_MAX_ROW_BYTES = 2**30
_MAX_DIMENSIONS = 16
_JPEG_RATIO = 10
_REWARDS = ("reward", "rewards")
_LOGPROB = re.compile(r"(action_)?log(p|_?probs?)(/.*)?")


@dataclasses.dataclass(frozen=True)
class Field:
    """The type of one field in one row, and how it is kept.

    Attributes:
        dtype: Bool, an integer or a float of at most 64 bits, or `str` for text.
        shape: The shape of one row's value.
        role: "observation", "action", "extra" or "log". Batches leave logs out by default.
        optional: Whether a row may lack the field. It then reads as zeros.
        classes: For a discrete field, how many values it takes, or that for each element.
        mutable: Whether `Dataset.update` may replace its values.
        codec: "blosc", which loses nothing, or "jpeg" for uint8 grey or RGB pictures.
        durable: False makes a mutable field a cache, whose values are overwritten in place and
            never synced. After a crash each one is an old value, the new one, or unset.
        quality: With "jpeg", the quality from 1 to 100 at which pixels are encoded.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    role: str
    optional: bool = False
    classes: int | tuple[int, ...] | None = None
    mutable: bool = False
    codec: str = DEFAULT_CODEC
    durable: bool = True
    quality: int | None = None

    @cached_property
    def row_bytes(self) -> int:
        """The size of one row's value, uncompressed. For text, that of the span which finds it."""
        if self.dtype == TEXT:
            return _SPANS.row_bytes
        return self.dtype.itemsize * math.prod(self.shape)

    @cached_property
    def storage(self) -> Literal["memory", "chunks", "values"]:
        """Where a store reads it from: mapped memory, compressed chunks, or files of values."""
        if self.mutable:
            return "values"
        return "chunks" if self.row_bytes >= LARGE_ROW_BYTES or self.codec == JPEG else "memory"


_SPANS = Field(DTYPES["int64"], (2,), "extra")


def as_stored(field: Field) -> Field:
    """The type of the array that holds a field's rows. For text it holds spans of its bytes."""
    return _SPANS if field.dtype == TEXT else field


def zeros(field: Field, *sizes: int) -> Array:
    """What rows that lack the field read as."""
    shape = (*sizes, *field.shape)
    return np.full(shape, "", object) if field.dtype == TEXT else np.zeros(shape, field.dtype)


def likely_bytes(field: Field) -> int:
    """About what one row's value takes before any compression but JPEG's."""
    return field.row_bytes // _JPEG_RATIO + 1 if field.codec == JPEG else field.row_bytes


def lacks_shape(field: Field) -> bool:
    """Whether it is a JPEG field that is to take its shape from its first picture."""
    return field.codec == JPEG and not field.shape


def describe(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{'str' if dtype.kind in 'OU' else dtype} {list(shape)}"


def guess_role(name: str) -> str:
    parts = name.split("/")
    if parts[0] == "log" or any(part.startswith("log_") for part in parts):
        return "log"
    if parts[0] in ("action", "actions"):
        return "action"
    if parts[0] in (*FLAGS, *_REWARDS, "discount", "logprob"):
        return "extra"
    return "observation"


def is_reward(name: str) -> bool:
    """Whether this is the name of the reward, or of one agent's or one term's."""
    return name.partition("/")[0] in _REWARDS


def goes_with_action(name: str, role: str) -> bool:
    """Whether a field is an action, or the probability with which that was chosen."""
    return role == "action" or bool(_LOGPROB.fullmatch(name))


def is_outcome(name: str, role: str) -> bool:
    """Whether a field tells of the step that led to its row, so that row 0 has only a filler."""
    of_step = is_reward(name) or name.partition("/")[0] == "discount"
    return of_step or goes_with_action(name, role)


def field_to_json(field: Field) -> dict[str, Any]:
    classes = list(field.classes) if isinstance(field.classes, tuple) else field.classes
    return {
        "dtype": field.dtype.name,
        "shape": list(field.shape),
        "role": field.role,
        "optional": field.optional,
        "classes": classes,
        "mutable": field.mutable,
        **codec_to_json(field.codec),
        **({} if field.durable else {"durable": False}),
        **({"quality": field.quality} if field.quality else {}),
    }


def parse_field(name: str, spec: Any) -> Field:
    """A checked field from a declaration such as `{"dtype": "uint8", "shape": [64, 64, 3]}`."""
    label = f"field {brief(check_field_name(name))}"
    if isinstance(spec, Field):
        spec = dataclasses.asdict(spec)
    keys = [key.name for key in dataclasses.fields(Field)]
    if isinstance(spec, Mapping) and isinstance(codec := spec.get("codec"), str) and codec == JPEG:
        spec = {"dtype": "uint8", **spec}
    if not isinstance(spec, Mapping) or "dtype" not in spec or not set(spec) <= set(keys):
        raise SchemaError(f"{label} needs a dict with dtype and any of {keys[1:]}: {brief(spec)}")
    dtype = _parse_dtype(label, spec["dtype"])
    shape = _parse_sizes(f"{label}: shape", spec.get("shape", ()))
    if name in SCALARS and shape == (1,):
        shape = ()
    if name in FLAGS and shape:
        raise SchemaError(f"{label} must be one value per row, got shape {list(shape)}")
    optional, mutable = (_parse_switch(label, spec, key) for key in ("optional", "mutable"))
    durable = _parse_switch(label, spec, "durable", default=True)
    if not (durable or mutable):
        raise SchemaError(f"{label}: durable=False is for a field that has mutable=True")
    if mutable and name in (*SCALARS, "discount"):
        raise SchemaError(f"{label} cannot be mutable: store the new values under another name")
    role = spec.get("role") or ("extra" if mutable else guess_role(name))
    if role not in ROLES:
        raise SchemaError(f"{label}: role must be one of {ROLES}, got {brief(role)}")
    if mutable and role == "log":
        raise SchemaError(f"{label} cannot be mutable, since a log is summed as it arrives")
    classes = spec.get("classes")
    if classes is not None:
        sizes = _parse_sizes(f"{label}: classes", classes)
        classes = sizes if isinstance(classes, (list, tuple, np.ndarray)) else sizes[0]
    codec = spec.get("codec", DEFAULT_CODEC)
    if not isinstance(codec, str) or codec not in CODECS:
        raise SchemaError(f"{label}: codec must be one of {list(CODECS)}, got {brief(codec)}")
    optional = optional or mutable or role == "log"
    if (quality := spec.get("quality")) is not None:
        quality = check_count(quality, f"{label}: quality", 1, 100)
        if codec != JPEG:
            raise SchemaError(f"{label}: quality is for a field that has codec='jpeg'")
    elif codec == JPEG:
        quality = DEFAULT_QUALITY
    field = Field(dtype, shape, role, optional, classes, mutable, codec, durable, quality)
    check_kind(name, field)
    if len(shape) > _MAX_DIMENSIONS or field.row_bytes > _MAX_ROW_BYTES:
        raise SchemaError(
            f"{label}: a row takes at most {_MAX_DIMENSIONS} dimensions and {_MAX_ROW_BYTES} "
            f"bytes, got shape {brief(list(shape))}"
        )
    return field


def check_kind(name: str, field: Field) -> None:
    """Refuse what a field of text or of JPEG files cannot be."""
    label, type_ = f"field {brief(name)}", describe(field.dtype, field.shape)
    if field.codec == JPEG and not is_picture(field.dtype, field.shape or (1, 1)):
        raise SchemaError(
            f"{label}: JPEG holds uint8 pictures shaped [height, width], [height, width, 1] or "
            f"[height, width, 3], not {type_}. The default codec keeps every bit of any type"
        )
    if field.codec != JPEG and field.dtype != TEXT:
        return
    kind = "text" if field.dtype == TEXT else "JPEG"
    if name in (*FLAGS, "discount") or is_reward(name):
        raise SchemaError(f"{label} must hold numbers, not {kind}")
    if field.mutable or field.classes is not None:
        raise SchemaError(f"{label} holds {kind}, so it cannot be mutable or have classes")
    if field.dtype == TEXT and (field.shape or field.codec != DEFAULT_CODEC):
        raise SchemaError(f"{label}: text is one string in each row, with no codec; got {type_}")


def _parse_switch(label: str, spec: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = spec.get(key, default)
    if not isinstance(value, bool):
        raise SchemaError(f"{label}: {key} must be true or false, got {brief(value)}")
    return value


def _parse_dtype(label: str, dtype: Any) -> np.dtype[Any]:
    try:
        name = dtype if isinstance(dtype, str) and dtype in DTYPES else np.dtype(dtype).name
        if dtype is not None:
            return TEXT if name == TEXT.name else DTYPES[name]
    except (TypeError, ValueError, KeyError, SyntaxError, Warning):
        pass
    raise SchemaError(f"{label}: dtype must be one of {[*DTYPES, TEXT.name]}, got {brief(dtype)}")


def _parse_sizes(label: str, sizes: Any) -> tuple[int, ...]:
    sizes = sizes if isinstance(sizes, (list, tuple, np.ndarray)) else [sizes]
    return tuple(check_count(size, label, 1, 2**31) for size in sizes)
