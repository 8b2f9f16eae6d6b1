"""Runs the application under uvicorn, and stops it promptly."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import ssl
import sys
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from replaysvc.api.access import Access
from replaysvc.api.app import create_app
from replaysvc.api.flow import KEEP_ALIVE_SECONDS
from replaysvc.api.heap import trim_heap
from replaysvc.api.peers import Peers
from replaysvc.api.workers import ThreadPools
from replaysvc.engine.service import Service
from replaysvc.engine.store import OpenStore
from replaysvc_core.errors import InvalidInput, ReplayError
from replaysvc_core.system import limit_unsent

# How long a busy thread keeps the interpreter from the others. A request waits for it a dozen
# times.
_SWITCH_SECONDS = 0.001
_DRAIN_SECONDS = 1
# More than the requests of hundreds of writers hold, which every collection would walk in vain.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
# Every two seconds, if the server has used this much processor time, freed memory is given back.
_TRIM_TICKS = 20
_BUSY_SECONDS = 0.02


class _Server(uvicorn.Server):
    """uvicorn's server, which says when it is ready and ends waiting requests when told to stop."""

    def __init__(
        self, config: uvicorn.Config, workers: ThreadPools, ready: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._workers = workers
        self._ready = ready
        self._trimmed_at = 0.0
        self.signalled_at: float | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def on_tick(self, counter: int) -> bool:
        workers = self._workers
        workers.flow.tick(self.server_state.connections)
        if workers.parts and counter % 100 == 0:
            asyncio.get_running_loop().run_in_executor(None, workers.parts.expire)
        if counter % _TRIM_TICKS == 0 and time.process_time() - self._trimmed_at > _BUSY_SECONDS:
            self._trimmed_at = time.process_time()
            asyncio.get_running_loop().run_in_executor(None, trim_heap)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.signalled_at = self.signalled_at or time.monotonic()
        self._workers.stop()
        self.should_exit = True


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise ReplayError(f"cannot listen on {host} port {port}: {error}") from None
    # Accepted sockets inherit this. Without it, a reply's last bytes can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    limit_unsent(listener, 1 << 19)
    return listener


def _allow_connections() -> None:
    """The usual soft limit of 1,024 descriptors would let a few idle peers shut out the rest."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def serve(
    store: OpenStore,
    listener: socket.socket,
    access: Access,
    tls: tuple[str, str | None] | None,
    ready: Callable[[], None],
) -> float:
    """Serve until SIGINT or SIGTERM, and return the monotonic time at which that came.

    `tls` is a certificate file and its key file.
    """
    _allow_connections()
    sys.setswitchinterval(_SWITCH_SECONDS)
    workers = ThreadPools(Service(store, Peers(store, access.token).whole))
    certificate, key = tls or (None, None)
    config = uvicorn.Config(
        create_app(workers, access),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise InvalidInput(
            f"cannot load the TLS certificate {certificate} or its key: {error}"
        ) from None
    server = _Server(config, workers, ready)
    uvicorn_log = logging.getLogger("uvicorn.error")
    uvicorn_log.setLevel(logging.WARNING)
    # Cutting off a stalled client at shutdown is intended, and needs no traceback.
    uvicorn_log.addFilter(lambda record: not (server.should_exit and record.exc_info))
    # uvicorn puts these back when it is done, so a second signal cannot interrupt the sealing.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    # What has been loaded so far lives for ever, so collections need not look at it again.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    server.run([listener])
    return server.signalled_at or time.monotonic()
