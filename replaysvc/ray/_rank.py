"""Runs a learner whose peers are on other nodes: `python -m` this, their addresses, its command.

A node that loses its power or its network closes no connection. A rank that is waiting for it then
stays inside gloo, where no signal handler runs, so it could neither stop nor save a checkpoint.
Cutting the connections makes that wait raise.
"""

import contextlib
import os
import runpy
import signal
import socket
import stat
import sys
import threading
import time
from collections.abc import Collection

# For a rank whose peers are alive to finish its update and stop by itself.
_GRACE_SECONDS = 10.0


def cut_after_sigterm(peers: Collection[str], seconds: float) -> None:
    """Cut the connections to these addresses if the process outlives a SIGTERM by so long."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    # Python writes each signal's number there at once, whatever the main thread is doing.
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)

    def watch() -> None:
        while signal.SIGTERM not in os.read(reading, 64):
            pass
        time.sleep(seconds)
        _cut(peers)

    threading.Thread(target=watch, name="replaysvc-cutter", daemon=True).start()


def _cut(peers: Collection[str]) -> None:
    """Connections to shards on those nodes go too, and their requests are repeated."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.socket(fileno=os.dup(descriptor)) as connection:
                is_ip = connection.family in (socket.AF_INET, socket.AF_INET6)
                if is_ip and connection.getpeername()[0].removeprefix("::ffff:") in peers:
                    connection.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    cut_after_sigterm(sys.argv[1].split(","), _GRACE_SECONDS)
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
