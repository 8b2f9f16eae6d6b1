"""The learners of one run: several under torchrun, and otherwise just this one."""

from __future__ import annotations

import datetime
import os
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, distributed

from replaysvc_client import ReplayError
from replaysvc_core.errors import cause_of
from replaysvc_dreamer._train.silence import cutting_silence, open_sockets

# A rank may wait for its batch for as long as the actors are away.
_VOTE_TIMEOUT = datetime.timedelta(days=30)
_LOOPBACK = "127.0.0.1"
# Linux's SIOCGIFADDR.
_GET_ADDRESS = 0x8915


class Ranks:
    """This learner's place among the ranks, and the ways to agree and average across them."""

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
        with _reporting_failures():
            distributed.all_reduce(tally, group=self._votes)
        return int(tally.item())

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the ranks, in place. On CUDA the host does not wait for it."""
        if self._votes is not None:
            with _reporting_failures():
                distributed.all_reduce(values)
            values /= self.size
        return values

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these with the leader's. One seed need not give two machines equal weights."""
        if self._votes is not None:
            with _reporting_failures():
                for tensor in tensors:
                    distributed.broadcast(tensor, 0)


@contextmanager
def _reporting_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ReplayError(
            f"the learners of this run cannot communicate: {cause_of(error)}"
        ) from error


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield Ranks(device)
        return
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store: distributed.Store  # type: ignore[name-defined]
    # Ranks on one machine can meet in a file, where torch's default listens on every interface.
    if file := os.environ.get("REPLAYSVC_RENDEZVOUS_FILE"):
        store, host = distributed.FileStore(file, size), _LOOPBACK  # type: ignore[attr-defined]
    else:
        store, host = next(distributed.rendezvous("env://"))[0], os.environ["MASTER_ADDR"]  # type: ignore[attr-defined]
    # torchrun's store outlives the ranks that it restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = distributed.PrefixStore(f"replaysvc/{attempt}", store)  # type: ignore[attr-defined]
    store.set(f"leader/{rank}", _resolve(host))
    leader = [store.get(f"leader/{other}").decode() for other in range(size)]
    # Left to itself, gloo offers the address of the host's name, which is often loopback.
    if interface := _interface_towards(leader):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    backend = "nccl" if device.type == "cuda" else "gloo"
    earlier = open_sockets()
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        # Votes go over gloo, which raises when a peer has gone, where NCCL would hang.
        votes = distributed.new_group(backend="gloo", timeout=_VOTE_TIMEOUT)
        with cutting_silence(store, rank, size, open_sockets() - earlier):
            yield Ranks(device, votes)
    finally:
        distributed.destroy_process_group()


def _resolve(host: str) -> str:
    """Its IPv4 address, or "" if it has none."""
    try:
        return socket.gethostbyname(host)
    except OSError:
        return ""


def _interface_towards(leader: Sequence[str]) -> str | None:
    """The name of the interface on which this machine meets the others, if Linux and IPv4 tell.

    `leader` is the leader's address as each rank knows it. That is loopback for all of them only
    if they are on one machine.
    """
    address = next((item for item in leader if not item.startswith("127.")), _LOOPBACK)
    if sys.platform != "linux" or not address:
        return None
    import fcntl

    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        # This only looks up the route: nothing is sent.
        probe.connect((address, 1))
        local_address = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                if (
                    fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(40, b"\0"))[20:24]
                    == local_address
                ):
                    return name
    return None
