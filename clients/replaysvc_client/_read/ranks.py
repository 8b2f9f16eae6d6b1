"""The ranks of a distributed job: which one this process is, and the seeds of their streams."""

from __future__ import annotations

import collections
import hashlib
import os
import secrets
import sys
from typing import Any

# How many streams of each description have taken a seed from the job's.
_taken = collections.Counter[str]()
# A child that a rank has forked seems to be in its process group, and is not.
_is_forked = False


def own_rank(default: int | None = None) -> int:
    """That in torch's process group, or else `default`, or else the variable RANK."""
    if group := _process_group():
        return int(group.get_rank())
    return int(os.environ.get("RANK") or 0) if default is None else default


def own_worker() -> int | None:
    """The number of the DataLoader's worker that this process is, if any."""
    find = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return int(worker.id) if find and (worker := find()) else None


def derived_seed(seed: int, identity: Any) -> int:
    digest = hashlib.blake2b(repr((seed, identity)).encode(), digest_size=8)
    return int.from_bytes(digest.digest(), "little")


def shared_seed(description: str) -> int | None:
    """A fresh seed that every rank gets for its nth stream of this description, if in a group.

    The first rank to come leaves the job's seed in the group's store, so no rank waits for another.
    """
    if _is_forked or not (group := _process_group()):
        return None
    store = group.distributed_c10d._get_default_store()  # noqa: SLF001
    job = int(store.compare_set("replaysvc/seed", "", str(secrets.randbits(53))))
    _taken[description] += 1
    return derived_seed(job, (description, _taken[description])) >> 11


def _process_group() -> Any:
    group = sys.modules.get("torch.distributed")
    is_ready = hasattr(group, "is_initialized") and group and group.is_initialized()
    return group if is_ready else None


def _note_fork() -> None:
    global _is_forked
    _is_forked = bool(_process_group())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
