"""One field of a schema: its type and its role."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ._arrays import DTYPES
from ._checks import brief, check_count, check_field_name
from .errors import SchemaError

FLAGS = ("is_first", "is_last", "is_terminal")
SCALARS = (*FLAGS, "reward")
ROLES = ("observation", "action", "extra", "log")
# Fields with rows of this size or more are stored and sent as compressed chunks.
LARGE_ROW_BYTES = 1024
_MAX_ROW_BYTES = 2**30
_MAX_DIMENSIONS = 16


@dataclasses.dataclass(frozen=True)
class Field:
    """The type of one field in one row."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    role: str
    optional: bool = False
    classes: int | tuple[int, ...] | None = None
    mutable: bool = False

    @cached_property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


def is_large(field: Field) -> bool:
    return field.row_bytes >= LARGE_ROW_BYTES


def describe(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype} {list(shape)}"


def guess_role(name: str) -> str:
    parts = name.split("/")
    if parts[0] == "log" or any(part.startswith("log_") for part in parts):
        return "log"
    if parts[0] in ("action", "actions"):
        return "action"
    if name in (*SCALARS, "discount", "logprob"):
        return "extra"
    return "observation"


def field_to_json(field: Field) -> dict[str, Any]:
    classes = list(field.classes) if isinstance(field.classes, tuple) else field.classes
    return {
        "dtype": field.dtype.name,
        "shape": list(field.shape),
        "role": field.role,
        "optional": field.optional,
        "classes": classes,
        "mutable": field.mutable,
    }


def parse_field(name: str, spec: Any) -> Field:
    """A checked field from a declaration such as `{"dtype": "uint8", "shape": [64, 64, 3]}`."""
    label = f"field {brief(check_field_name(name))}"
    if isinstance(spec, Field):
        spec = dataclasses.asdict(spec)
    keys = [key.name for key in dataclasses.fields(Field)]
    if not isinstance(spec, Mapping) or "dtype" not in spec or not set(spec) <= set(keys):
        raise SchemaError(f"{label} needs a dict with dtype and any of {keys[1:]}: {brief(spec)}")
    dtype = _parse_dtype(label, spec["dtype"])
    shape = _parse_sizes(f"{label}: shape", spec.get("shape", ()))
    if name in SCALARS and shape == (1,):
        shape = ()
    if name in FLAGS and shape:
        raise SchemaError(f"{label} must be one value per row, got shape {list(shape)}")
    optional, mutable = (_parse_switch(label, spec, key) for key in ("optional", "mutable"))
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
    field = Field(dtype, shape, role, optional or mutable or role == "log", classes, mutable)
    if len(shape) > _MAX_DIMENSIONS or field.row_bytes > _MAX_ROW_BYTES:
        raise SchemaError(
            f"{label}: a row takes at most {_MAX_DIMENSIONS} dimensions and {_MAX_ROW_BYTES} "
            f"bytes, got shape {brief(list(shape))}"
        )
    return field


def _parse_switch(label: str, spec: Mapping[str, Any], key: str) -> bool:
    value = spec.get(key, False)
    if not isinstance(value, bool):
        raise SchemaError(f"{label}: {key} must be true or false, got {brief(value)}")
    return value


def _parse_dtype(label: str, dtype: Any) -> np.dtype[Any]:
    try:
        name = dtype if isinstance(dtype, str) and dtype in DTYPES else np.dtype(dtype).name
        if dtype is not None:
            return DTYPES[name]
    except (TypeError, ValueError, KeyError, SyntaxError, Warning):
        pass
    raise SchemaError(f"{label}: dtype must be one of {list(DTYPES)}, got {brief(dtype)}")


def _parse_sizes(label: str, sizes: Any) -> tuple[int, ...]:
    sizes = sizes if isinstance(sizes, (list, tuple, np.ndarray)) else [sizes]
    return tuple(check_count(size, label, 1, 2**31) for size in sizes)
