"""Shards, actors and learners on a Ray cluster. Rows and batches still travel over HTTP."""

try:
    # A name from inside it, because any folder called `ray` can be imported as an empty package.
    from ray import remote  # noqa: F401
except ImportError as error:
    raise ModuleNotFoundError(
        'this needs Ray, from the ray extra: run pip install ".[ray]" in a clone of replaysvc',
        name="ray",
    ) from error

from replaysvc.ray._shards import Shards, start_shards
from replaysvc.ray._training import train

__all__ = ["Shards", "start_shards", "train"]
