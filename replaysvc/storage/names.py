"""Users' names as file names that are safe on any file system and in zarr."""

import hashlib
import re
from urllib.parse import quote, unquote

_MAX_LENGTH = 120


def file_name(name: str) -> str:
    """Plain lower-case names stay as they are. No two names give the same result."""
    text = quote(name, safe="").replace("~", "%7E")
    if text.startswith((".", "__")) or text == "zarr.json":
        text = f"%{ord(text[0]):02X}{text[1:]}"
    # A digest tells apart names that were cut short, or that differ only in case.
    if len(text) > _MAX_LENGTH or re.search("[A-Z]", name):
        return f"{text[:_MAX_LENGTH]}~{hashlib.blake2b(name.encode(), digest_size=8).hexdigest()}"
    return text


def original_name(text: str) -> str:
    """The reverse of `file_name`, except that a name which was cut short stays so."""
    return unquote(text.partition("~")[0], errors="ignore")
