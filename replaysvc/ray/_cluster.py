"""Joining Ray or starting a private one, asking it for nodes, and running functions on them.

A node goes by its IP address: that outlasts a restart of Ray there, as its disk does.
"""

import contextlib
import logging
import os
import secrets
import signal
import site
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import psutil
import ray
from ray._private import ray_constants, state
from ray.exceptions import RayError, RayTaskError
from ray.util import placement_group, placement_group_table, remove_placement_group

from replaysvc_client import InvalidInput, ReplayError, Unreachable

_LOOPBACK = "127.0.0.1"
# Nothing of ours passes through it on one node, and what does not fit spills to disk.
_OBJECT_STORE_BYTES = 256 * 2**20
T = TypeVar("T")
POLL_SECONDS = 0.1
_REMINDER_SECONDS = 20.0
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class NodeLost(ReplayError):
    """A node, or a worker on it, has gone while something was being started there."""


@contextlib.contextmanager
def session(address: str | None) -> Iterator[bool]:
    """Be connected to Ray. Gives whether it is a private one, where nothing need be reserved."""
    if ray.is_initialized():
        if address is not None:
            raise InvalidInput(f"this process has joined Ray already, so it cannot join {address}")
        yield False
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with contextlib.ExitStack() as stack:
        if address == "local":
            _start_private(stack)
        else:
            try:
                _init(stack, address=address)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise Unreachable(f"cannot join the Ray cluster at {address}: {error}") from None
        yield address == "local"


def _start_private(stack: contextlib.ExitStack) -> None:
    """On loopback only, behind a token, and talking to no other host."""
    added = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    if not os.environ.keys() & {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        # Otherwise any user of this machine could run code in it, and so learn the shards' token.
        added |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    stack.enter_context(_variables(added))
    # Ray read its variable at import. Left on, it swaps loopback for the address that faces out.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with usage statistics off, Ray asks three clouds' metadata addresses where it runs,
    # unless this file in its home folder says so. Its workers get the real home back.
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="replaysvc-ray-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    workers = {"env_vars": {"HOME": str(Path.home())}}
    with _variables({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
        _init(
            stack,
            address="local",
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            runtime_env=workers,
            _node_ip_address=_LOOPBACK,
        )


def _init(stack: contextlib.ExitStack, **options: Any) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    stack.callback(ray.shutdown)
    try:
        ray.init(logging_level=logging.WARNING, **options)
    finally:
        # Ray installs one that exits at once. The caller's may have a checkpoint to wait for.
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and handler not in (None, signal.SIG_DFL):
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(earlier)


def live_nodes() -> dict[str, str]:
    """Addresses by Ray's node id."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["NodeManagerAddress"] for node in nodes if node["Alive"]}


def offers_gpus() -> bool:
    """Whether a node has a GPU, or the cluster's autoscaler could start one that does."""
    if ray.cluster_resources().get("GPU"):
        return True
    # A client of a `ray://` address has no such state, so a worker is asked.
    return on_node(min(live_nodes().values()), _could_scale_to_gpus)


def _could_scale_to_gpus() -> bool:
    return bool((state.state.get_max_resources_from_cluster_config() or {}).get("GPU"))


def interface_variables(address: str, given: Mapping[str, str]) -> dict[str, str]:
    """On a node: the variables that have gloo and NCCL use the interface with this address.

    Left alone, gloo goes by the host's name, which often stands for loopback. The node's own
    values come first, and then those `given`.
    """
    chosen = {name: os.environ.get(name) or given.get(name) for name in INTERFACE_VARIABLES}
    if all(chosen.values()):
        return {name: value for name, value in chosen.items() if value}
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            # Without the sign, NCCL takes it for a prefix.
            found = zip(INTERFACE_VARIABLES, (interface, f"={interface}"), strict=True)
            return {name: chosen[name] or value for name, value in found}
    raise ReplayError(
        f"no network interface of node {address} has that address: name the one that the "
        f"learners are to use in {' and '.join(INTERFACE_VARIABLES)}"
    )


def pinned(node: str) -> dict[str, float]:
    """Resources that only this node has."""
    return {f"node:{node}": 0.001}


def choose_nodes(count: int, each: Mapping[str, float], what: str) -> list[str]:
    """Where Ray would put this many processes, apart from each other if it can."""
    if not count:
        return []
    # A bundle must ask for something, and every node has memory.
    bundle = {name: amount for name, amount in each.items() if amount} or {"memory": 1.0}
    group = placement_group([bundle] * count, strategy="SPREAD")
    try:
        wait_until(lambda: group.wait(1), lambda: lack(what, count, bundle))
        chosen, addresses = placement_group_table(group)["bundles_to_node_id"], live_nodes()
    finally:
        remove_placement_group(group)
    if not addresses.keys() >= set(chosen.values()):
        # A node has gone in this very moment.
        return choose_nodes(count, each, what)
    return [addresses[chosen[number]] for number in range(count)]


def lack(what: str, count: int, each: Mapping[str, float]) -> str:
    free = ray.available_resources()
    needs = (
        f"{count * each[name]:g} {name} needed, {free.get(name, 0):g} free"
        for name in ("CPU", "GPU")
        if each.get(name)
    )
    return "; ".join([f"Ray to place {what}", *needs])


def wait_until(condition: Callable[[], object], reason: Callable[[], str]) -> None:
    """There is no deadline: an autoscaler, or a restore from an archive, may take long."""
    reminder = time.monotonic() + _REMINDER_SECONDS
    while not condition():
        if time.monotonic() >= reminder:
            print(f"Waiting for {reason()}", flush=True)
            reminder = time.monotonic() + _REMINDER_SECONDS
        time.sleep(POLL_SECONDS)


def is_ready(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0, fetch_local=False)[0])


def submit(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    return ray.remote(function).options(num_cpus=0, resources=pinned(node)).remote(*arguments)


def on_node(node: str, function: Callable[..., T], *arguments: Any) -> T:
    result: T = _result(node, submit(node, function, *arguments))
    return result


def on_live_node(node: str, function: Callable[..., T], *arguments: Any) -> T:
    """Where `on_node` would wait for a node to come back, this raises NodeLost."""
    call = submit(node, function, *arguments)
    try:
        while not ray.wait([call], timeout=1)[0]:
            check_live(node)
    except NodeLost:
        ray.cancel(call)
        raise
    result: T = _result(node, call)
    return result


def check_live(node: str) -> None:
    if node not in live_nodes().values():
        raise NodeLost(f"node {node} is lost")


def on_every_node(function: Callable[..., T], *arguments: Any) -> dict[str, T]:
    calls = {node: submit(node, function, *arguments) for node in sorted({*live_nodes().values()})}
    return {node: _result(node, call) for node, call in calls.items()}


@contextlib.contextmanager
def own_errors(where: str) -> Iterator[None]:
    """Raise what a remote function raised, without Ray's traceback in its message."""
    try:
        yield
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, ReplayError):
            raise cause from None
        raise ReplayError(f"{where}: {cause}") from error


def _result(node: str, call: Any) -> Any:
    # With a timeout this returns as soon as the call does, which polling would not.
    wait_until(lambda: ray.wait([call], timeout=1)[0], lambda: f"node {node}")
    with own_errors(f"on node {node}"):
        return ray.get(call)
