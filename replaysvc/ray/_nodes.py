"""Asking Ray for nodes, and running functions on them.

A node goes by its IP address: that outlasts a restart of Ray there, as its disk does.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util import placement_group, placement_group_table, remove_placement_group

from replaysvc_client import ReplayError

T = TypeVar("T")
POLL_SECONDS = 0.1
_REMINDER_SECONDS = 20.0


def live_nodes() -> dict[str, str]:
    """Addresses by Ray's node id."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["NodeManagerAddress"] for node in nodes if node["Alive"]}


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
        return [addresses[chosen[number]] for number in range(count)]
    finally:
        remove_placement_group(group)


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
