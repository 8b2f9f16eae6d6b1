"""This process's connection to Ray, and the private Ray that it starts if there is no other."""

import contextlib
import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants

from replaysvc_client import InvalidInput, Unreachable

_LOOPBACK = "127.0.0.1"
# Nothing of ours passes through it on one node, and what does not fit spills to disk.
_OBJECT_STORE_BYTES = 256 * 2**20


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
    own = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    if not os.environ.keys() & {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        # Otherwise any user of this machine could run code in it, and so learn the shards' token.
        own |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    stack.enter_context(_variables(own))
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
