"""Fields: their names, their declarations, and the kinds that handle their values."""

from replaysvc_core.fields import bfloat16, heaped, jpeg, text, video
from replaysvc_core.fields.declaration import (
    awaits_value,
    checked_declaration,
    field_to_json,
    parse_field,
    restated,
)
from replaysvc_core.fields.field import KINDS, LARGE_ROW_BYTES, Field, codec_names, describe
from replaysvc_core.fields.numbers import unexpected_bytes

# Importing a kind's module registers the kind.
__all__ = [
    "KINDS",
    "LARGE_ROW_BYTES",
    "Field",
    "awaits_value",
    "bfloat16",
    "checked_declaration",
    "codec_names",
    "describe",
    "field_to_json",
    "heaped",
    "jpeg",
    "parse_field",
    "restated",
    "text",
    "unexpected_bytes",
    "video",
]
