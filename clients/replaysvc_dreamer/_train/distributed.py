"""The learners of one run: several under torchrun, and otherwise just this one."""

from __future__ import annotations

import datetime
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from replaysvc_client import ReplayError

# A rank may wait for its batch for as long as the actors are away.
_VOTE_TIMEOUT = datetime.timedelta(days=30)


class Ranks:
    """This learner's place among the DDP ranks, and the ways to agree and average across them."""

    def __init__(self, device: torch.device, votes: distributed.ProcessGroup | None = None) -> None:
        self.device = device
        self._votes = votes
        self.rank = distributed.get_rank() if votes else 0
        self.size = distributed.get_world_size() if votes else 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def agree(self, vote: bool = False) -> bool:
        """Wait for every rank, and return whether any has voted yes."""
        return bool(self.total(int(vote)))

    def total(self, number: int) -> int:
        """Wait for every rank, and return the sum of their numbers."""
        if self._votes is None:
            return number
        tally = torch.tensor([number])
        try:
            distributed.all_reduce(tally, group=self._votes)
        except RuntimeError:
            raise ReplayError("another learner of this run has stopped") from None
        return int(tally.item())

    def mean(self, values: Tensor) -> Tensor:
        if self._votes is not None:
            distributed.all_reduce(values)
        return values / self.size


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield Ranks(device)
        return
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    # Ranks on one machine can meet in a file, where torch's default listens on every interface.
    if file := os.environ.get("REPLAYSVC_RENDEZVOUS_FILE"):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = distributed.FileStore(file, size)  # type: ignore[attr-defined]
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    else:
        distributed.init_process_group(backend)
    try:
        # Votes go over gloo, which raises when a peer has gone, where NCCL would hang.
        yield Ranks(device, distributed.new_group(backend="gloo", timeout=_VOTE_TIMEOUT))
    finally:
        distributed.destroy_process_group()


def choose_device(name: str) -> torch.device:
    """The device of that name, checked, or for "auto" the best that this machine has."""
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # what torch raises, by backend
        raise ReplayError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None
    return torch.device(name)
