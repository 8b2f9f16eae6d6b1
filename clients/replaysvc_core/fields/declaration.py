"""A field's declaration, as users give it and as files and JSON hold it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc_core.arrays import DTYPES
from replaysvc_core.checks import brief, check_count, check_field_name
from replaysvc_core.codecs import DEFAULT_CODEC, codec_to_json
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.field import BFLOAT16, KINDS, Field, codec_names
from replaysvc_core.fields.names import FLAGS, ROLES, SCALARS, guess_role, is_outcome
from replaysvc_core.strings import TEXT

_MAX_ROW_BYTES = 2**30
_MAX_DIMENSIONS = 16


def field_to_json(field: Field) -> dict[str, Any]:
    classes = list(field.classes) if isinstance(field.classes, tuple) else field.classes
    return {
        "dtype": field.dtype_name,
        "shape": list(field.shape),
        "role": field.role,
        "optional": field.optional,
        "classes": classes,
        "mutable": field.mutable,
        **({} if field.codec == BFLOAT16 else codec_to_json(field.codec)),
        **({} if field.durable else {"durable": False}),
        **({"quality": field.quality} if field.quality else {}),
        **({} if field.per == "row" else {"per": field.per}),
        **({"derived": True} if field.derived else {}),
    }


def parse_field(name: str, spec: Any) -> Field:
    """A checked field from a declaration such as `{"dtype": "uint8", "shape": [64, 64, 3]}`."""
    label = f"field {brief(check_field_name(name))}"
    if isinstance(spec, Field):
        spec = dataclasses.asdict(spec)
    keys = [key.name for key in dataclasses.fields(Field)]
    if isinstance(spec, Mapping):
        spec = {key: value for key, value in spec.items() if value is not None or key not in keys}
        if str(getattr(spec.get("dtype"), "__name__", spec.get("dtype"))).endswith(BFLOAT16):
            if spec.get("codec", BFLOAT16) not in (BFLOAT16, DEFAULT_CODEC):
                raise SchemaError(f"{label}: bfloat16 takes no codec")
            spec |= {"dtype": "float32", "codec": BFLOAT16}
        for kind in KINDS:
            if kind.dtype and isinstance(codec := spec.get("codec"), str) and codec == kind.codec:
                spec.setdefault("dtype", kind.dtype)
    if not isinstance(spec, Mapping) or "dtype" not in spec or not set(spec) <= set(keys):
        raise SchemaError(f"{label} needs a dict with dtype and any of {keys[1:]}: {brief(spec)}")
    dtype = _parse_dtype(label, spec["dtype"])
    shape = _parse_shape(f"{label}: shape", spec.get("shape", ()))
    if name in SCALARS and shape == (1,):
        shape = ()
    if name in FLAGS and shape:
        raise SchemaError(f"{label} must be one value per row, got shape {list(shape)}")
    optional, mutable, derived = (
        _parse_switch(label, spec, key) for key in ("optional", "mutable", "derived")
    )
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
    if not isinstance(codec, str) or codec not in codec_names():
        raise SchemaError(f"{label}: codec must be one of {codec_names()}, got {brief(codec)}")
    if codec == BFLOAT16 and dtype != np.float32:
        raise SchemaError(f"{label}: give bfloat16 as its dtype, and no codec")
    if (per := spec.get("per", "row")) not in ("row", "episode"):
        raise SchemaError(f"{label}: per must be 'row' or 'episode', got {brief(per)}")
    if per == "episode" and (mutable or role == "log" or name in FLAGS or is_outcome(name, role)):
        raise SchemaError(f"{label} cannot be per episode, as it is mutable or tells of each step")
    if derived and (mutable or per == "episode" or role == "log" or name in (*SCALARS, "discount")):
        raise SchemaError(
            f"{label} cannot be derived, as it is mutable, per episode, a log, a flag or the "
            "reward: use another name"
        )
    optional = optional or mutable or derived or role == "log"
    if (quality := spec.get("quality")) is not None:
        quality = check_count(quality, f"{label}: quality", 1, 100)
    field = Field(
        dtype, shape, role, optional, classes, mutable, codec, durable, quality, per, derived
    )
    field = field.kind.declare(name, field)
    if len(shape) > _MAX_DIMENSIONS or field.row_bytes > _MAX_ROW_BYTES:
        raise SchemaError(
            f"{label}: a row takes at most {_MAX_DIMENSIONS} dimensions and {_MAX_ROW_BYTES} "
            f"bytes, got shape {brief(list(shape))}"
        )
    return field


def checked_declaration(name: str, spec: Any) -> dict[str, Any]:
    """A declaration as JSON, with only the keys that it was given."""
    if not isinstance(spec, Mapping):
        return field_to_json(parse_field(name, spec))
    given = {key: value for key, value in spec.items() if value is not None}
    stand_in = {"dtype": "float32"} if _lacks_dtype(given) else {}
    full = field_to_json(parse_field(name, stand_in | given))
    return {
        key: full.get(key, given.get(key)) for key in {"dtype": 0, **given} if key not in stand_in
    }


def awaits_value(spec: Mapping[str, Any]) -> bool:
    """Whether a checked declaration leaves its dtype or its shape to the field's first value."""
    if "dtype" not in spec:
        return True
    is_open = spec.get("per") == "episode" or spec["dtype"] == BFLOAT16
    return (
        is_open and "shape" not in spec and spec["dtype"] != TEXT.name and not spec.get("mutable")
    )


def _lacks_dtype(spec: Mapping[str, Any]) -> bool:
    """A mutable field has no first value to take one from, and a codec implies its own."""
    has_codec = spec.get("codec", DEFAULT_CODEC) != DEFAULT_CODEC
    return bool(spec) and "dtype" not in spec and not (spec.get("mutable") or has_codec)


def restated(name: str, old: Field, spec: Mapping[str, Any]) -> Field:
    """The field after a second declaration of its type, which keeps what it does not mention."""
    given = {key: value for key, value in spec.items() if value is not None}
    merged = field_to_json(old) | given | {"shape": old.shape}
    # These two settings go with the ones that they depend on.
    if not merged["mutable"]:
        merged["durable"] = given.get("durable")
    if given.get("codec", old.codec) != old.codec:
        merged["quality"] = given.get("quality")
    return parse_field(name, merged)


def _parse_switch(label: str, spec: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = spec.get(key, default)
    if not isinstance(value, bool):
        raise SchemaError(f"{label}: {key} must be true or false, got {brief(value)}")
    return value


def _parse_dtype(label: str, dtype: Any) -> np.dtype[Any]:
    try:
        name = dtype if isinstance(dtype, str) and dtype in DTYPES else np.dtype(dtype).name
        return TEXT if name == TEXT.name else DTYPES[name]
    except (TypeError, ValueError, KeyError, SyntaxError, Warning):
        known = [*DTYPES, BFLOAT16, TEXT.name]
        raise SchemaError(f"{label}: dtype must be one of {known}, got {brief(dtype)}") from None


def _parse_shape(label: str, shape: Any) -> tuple[int | None, ...]:
    if isinstance(shape, (list, tuple)) and any(size is None for size in shape[1:]):
        raise SchemaError(f"{label}: only the first axis may be None, got {brief(shape)}")
    if isinstance(shape, (list, tuple)) and shape and shape[0] is None:
        return None, *_parse_sizes(label, shape[1:])
    return _parse_sizes(label, shape)


def _parse_sizes(label: str, sizes: Any) -> tuple[int, ...]:
    sizes = sizes if isinstance(sizes, (list, tuple, np.ndarray)) else [sizes]
    return tuple(check_count(size, label, 1, 2**31) for size in sizes)
