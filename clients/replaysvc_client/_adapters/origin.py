"""What can be seen of the run that makes an adapter, by which its dataset is told from others."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

_CONFIGS = ("config", "cfg", "args")
_LOG_FOLDERS = ("logdir", "log_dir", "work_dir")


def callers() -> Iterator[FrameType]:
    """The frames on the stack, nearest first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def origin(seed: Any = None, logdir: Any = None) -> dict[str, Any]:
    """The script and the host, and the seed and the log folder if they are known.

    Trainers tell their buffers neither of those, so they are looked up in the callers' configs.
    The command line is left out, since it may hold secrets.
    """
    for config in (frame.f_locals.get(name) for frame in callers() for name in _CONFIGS):
        if seed is None:
            seed = _setting(config, "seed", numbers.Integral)
        for key in _LOG_FOLDERS:
            logdir = logdir or _setting(config, key, (str, os.PathLike))
    found = {
        "script": (sys.argv and sys.argv[0] and os.path.abspath(sys.argv[0])) or None,
        "host": socket.gethostname(),
        "seed": None if seed is None else int(seed),
        "logdir": folder_name(logdir) if logdir else None,
    }
    return {key: value for key, value in found.items() if value is not None}


def folder_name(folder: Any) -> str:
    """A local folder's absolute path, or a bucket's URL."""
    text = str(folder)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def _setting(config: Any, key: str, kinds: Any) -> Any:
    # Each library of configs raises an error of its own for a key that is missing.
    with contextlib.suppress(Exception):
        value = config[key] if isinstance(config, Mapping) else getattr(config, key)
        return value if isinstance(value, kinds) else None
    return None
