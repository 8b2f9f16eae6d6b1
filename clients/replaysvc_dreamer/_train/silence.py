"""Frees a rank that waits for a peer which has gone silent.

A node that loses its power or its network closes no connection, and nor does a frozen process. A
rank that waits for it stays inside gloo, where no signal handler runs, so it could neither stop nor
save a checkpoint. Cutting the connections makes that wait raise.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import stat
import threading
from collections.abc import Iterator
from typing import Any

log = logging.getLogger("replaysvc")
SILENCE_SECONDS = 60.0
_BEATS = 20
# Added to the count of a rank that has finished.
_NEVER = -(2**40)


def open_sockets() -> set[tuple[int, int]]:
    """Each one's descriptor and inode."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((about := os.fstat(descriptor)).st_mode):
                found.add((descriptor, about.st_ino))
    return found


@contextlib.contextmanager
def cutting_silence(
    store: Any, rank: int, size: int, sockets: set[tuple[int, int]]
) -> Iterator[None]:
    """Ranks count up in their store. Once a peer's count stands still, these sockets are cut."""
    ended, pause = threading.Event(), SILENCE_SECONDS / _BEATS
    peer, counts, silent = (rank + 1) % size, [-1], [0]

    def beat() -> None:
        # The store itself may be on the silent node, and then this blocks or fails.
        with contextlib.suppress(RuntimeError):
            while not ended.wait(pause):
                store.add(f"beats/{rank}", 1)
                if (count := store.add(f"beats/{peer}", 0)) != counts[0]:
                    counts[0], silent[0] = count, 0 if count >= 0 else _NEVER
            store.add(f"beats/{rank}", _NEVER)

    def watch() -> None:
        # By pauses and not by the clock, since this process may have been stopped with the others.
        while not ended.wait(pause):
            silent[0] += 1
            if silent[0] > _BEATS:
                log.error("rank %d has been silent for %g s", peer, SILENCE_SECONDS)
                return _cut(sockets)

    threads = [
        threading.Thread(target=run, name="replaysvc-ranks", daemon=True) for run in (beat, watch)
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        threads[0].join(pause)


def _cut(sockets: set[tuple[int, int]]) -> None:
    for descriptor, _ in sockets & open_sockets():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.getpeername()
            connection.shutdown(socket.SHUT_RDWR)
