"""Typed values as messages and as JSON. A dataclass is a message's only definition."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from replaysvc_core.arrays import DTYPES, Columns, array_to_json, json_number
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields import Field, field_to_json
from replaysvc_core.messages import Message
from replaysvc_core.strings import TEXT

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
# A negative one counts from an episode's end.
RowNumber = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
# JSON spells one that is not finite as a string.
Number = Annotated[float, msgspec.Meta(extra_json_schema={"type": ["number", "string"]})]
_DTYPES = DTYPES | {TEXT.name: TEXT}


def to_message(value: Any) -> Message:
    """The header has the value, with a name in place of each array. No array is copied."""
    arrays: Columns = {}

    def encode(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            arrays[name := str(len(arrays))] = item
            return name
        return item.name if isinstance(item, np.dtype) else item.item()

    return Message({"value": msgspec.to_builtins(value, enc_hook=encode)}, arrays)


def from_message(kind: type[T], message: Message) -> T:
    """The reverse of `to_message`. Raises InvalidInput unless every part has its declared type."""
    # Each is taken once, or a small message could name one array as many.
    unused = dict(message.arrays)

    def decode(wanted: Any, name: Any) -> Any:
        is_dtype = getattr(wanted, "__origin__", wanted) is np.dtype
        return _DTYPES[name] if is_dtype else unused.pop(name)

    try:
        return msgspec.convert(message.header["value"], kind, dec_hook=decode, str_keys=True)
    except (msgspec.ValidationError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"not a valid message: {error!r:.300}") from None


def to_json(value: Any, omit: tuple[str, ...] = ()) -> Any:
    """A value in types that `json` writes. Dataclasses go without the attributes in `omit`."""
    if isinstance(value, float):
        return json_number(value)
    if isinstance(value, dict):
        return {key: to_json(item, omit) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item, omit) for item in value]
    if isinstance(value, np.ndarray):
        return array_to_json(value)
    if isinstance(value, Field):
        return field_to_json(value)
    if dataclasses.is_dataclass(value):
        return {key: to_json(item, omit) for key, item in vars(value).items() if key not in omit}
    return value
