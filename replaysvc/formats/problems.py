"""What can go wrong with a source, and whether the import goes on."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from replaysvc_client.errors import InvalidInput, ReplayError


class Unreadable(InvalidInput):
    """One file or episode cannot be imported. The others can."""

    def __init__(self, origin: str, problem: str) -> None:
        super().__init__(problem)
        self.origin = origin


class Stop(ReplayError):
    """Nothing more can be done until the command or the installation changes."""


class MissingExtra(Stop):
    pass


@contextlib.contextmanager
def blame(origin: str) -> Iterator[None]:
    """Turn whatever reading `origin` raises into an error that names it."""
    try:
        yield
    except (Unreadable, Stop):
        raise
    except InvalidInput as error:
        raise Unreadable(origin, str(error)) from error
    except FileNotFoundError as error:
        raise Unreadable(origin, f"it is missing ({error})") from error
    # A damaged file makes HDF5, Arrow, FFmpeg and zipfile raise errors of almost any class.
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise Unreadable(origin, f"it is cut off or unreadable ({cause})") from error


def need(module: str, extra: str) -> Any:
    """A module that one of the extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"this format needs {module.partition('.')[0]}, which cannot be imported ({error}): "
            f'in a clone of replaysvc, run pip install ".[{extra}]"'
        ) from None
