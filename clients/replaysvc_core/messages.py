"""Messages: a JSON header and named arrays in one buffer, laid out as a safetensors file.

The safetensors library copies on load and cannot read from a buffer of ours, so the layout is
read and written here. The header travels as a string under `__metadata__`, and an array of objects
as two arrays, under names that no field can have.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from replaysvc_core.arrays import DTYPES, Array, Columns, from_bfloat16, raw_bytes
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.strings import as_text, is_arrays, is_text, pack_strings, unpack_strings

Buffer = bytes | bytearray | memoryview
Json = dict[str, Any]

_CODES = {
    dtype: "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{dtype.itemsize * 8}"
    for dtype in DTYPES.values()
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()} | {"BF16": DTYPES["uint16"]}
_MAX_HEADER_BYTES = 32 << 20
_SMALL_PART = 1 << 17
_SPANS, _TEXT, _FILES, _ARRAYS = (f"sample/{n}/" for n in ("spans", "text", "files", "arrays"))
_DECODERS: dict[str, Callable[[Any], object]] = {_TEXT: as_text, _FILES: bytes, _ARRAYS: np.asarray}


@dataclasses.dataclass
class Message:
    """A message or a file's content: a JSON header, and arrays by name."""

    header: dict[str, Any] = dataclasses.field(default_factory=dict)
    arrays: Columns = dataclasses.field(default_factory=dict)


def encode_message(message: Message) -> list[Buffer]:
    """The message as buffers to be written in order. They share memory with its arrays."""
    arrays = _packed(message.arrays)
    entries: dict[str, Any] = dict.fromkeys(arrays)
    parts: list[Buffer] = []
    position = 0
    # The format allows no padding between arrays; widest first keeps each one aligned.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        entries[name] = {
            "dtype": _CODES[array.dtype],
            "shape": array.shape,
            "data_offsets": (position, position + array.nbytes),
        }
        position += array.nbytes
        if array.nbytes:
            parts.append(raw_bytes(array))
    if message.header:
        entries["__metadata__"] = {"replaysvc": json.dumps(message.header, separators=(",", ":"))}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return [len(text).to_bytes(8, "little") + text, *parts]


def pieces(parts: Iterable[Buffer], size: int) -> Iterator[memoryview]:
    """The same bytes, as views of at most `size` each."""
    for part in parts:
        view = memoryview(part)
        yield from (view[start : start + size] for start in range(0, len(view), size))


def coalesce(parts: list[Buffer]) -> list[Buffer]:
    """Small neighbours joined, since a system call for each costs more than copying them."""
    joined: list[Buffer] = []
    for small, group in itertools.groupby(parts, lambda part: len(part) < _SMALL_PART):
        members = list(group)
        joined += [b"".join(members)] if small else members
    return joined


def decode_message(buffer: Buffer) -> Message:
    """Arrays are views of the buffer. Anything malformed raises InvalidInput."""
    view = memoryview(buffer)
    size = int.from_bytes(view[:8], "little")
    if size > min(len(view) - 8, _MAX_HEADER_BYTES):
        raise InvalidInput("not a safetensors file: its header is cut off or too long")
    try:
        entries = json.loads(bytes(view[8 : 8 + size]))
        header = json.loads((entries.pop("__metadata__", None) or {}).get("replaysvc", "{}"))
        if not isinstance(header, dict):
            raise TypeError("its metadata is not an object")
        data = view[8 + size :]
        arrays = {name: _array(name, entry, data) for name, entry in entries.items()}
        # Without this, a small file could name the same bytes as many large arrays.
        position = 0
        for start, stop in sorted(entry["data_offsets"] for entry in entries.values()):
            if start != position:
                raise ValueError("its arrays overlap or leave a gap")
            position = stop
        if position != len(data):
            raise ValueError("bytes follow its last array")
        arrays = _unpacked(arrays)
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InvalidInput(f"not a valid safetensors file: {error}") from None
    return Message(header, arrays)


def _packed(arrays: Columns) -> Columns:
    packed = {}
    for name, array in arrays.items():
        if array.dtype.hasobject:
            kind = _TEXT if is_text(array) else _ARRAYS if is_arrays(array) else _FILES
            packed[_SPANS + name], packed[kind + name] = pack_strings(array)
        else:
            packed[name] = array
    return packed


def _unpacked(packed: Columns) -> Columns:
    arrays = {}
    for key, array in packed.items():
        if not key.startswith((_SPANS, *_DECODERS)):
            arrays[key] = array
        elif (name := key.removeprefix(_SPANS)) != key:
            (kind,) = (kind for kind in _DECODERS if kind + name in packed)
            arrays[name] = unpack_strings(array, packed[kind + name], _DECODERS[kind])
    return arrays


def _array(name: str, entry: dict[str, Any], data: memoryview) -> Array:
    code, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
    dtype = _DTYPES.get(code)
    if dtype is None:
        raise ValueError(f"field {brief(name)} has the unsupported dtype {brief(code)}")
    if len(shape) > 32 or not all(type(n) is int and n >= 0 for n in (*shape, start, stop)):
        raise ValueError(f"field {brief(name)} has a bad shape or offset")
    if stop > len(data) or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"field {brief(name)} is cut off or does not match its shape")
    array = np.frombuffer(data[start:stop], dtype).reshape(shape)
    if code == "BF16":
        return from_bfloat16(array)
    return array if array.flags.aligned else array.copy()
