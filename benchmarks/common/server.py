"""A server process on loopback, and what it uses."""

import contextlib
import http.client
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

# Starting a server needs none of the `bench` extra, so this is imported where it is used.
if TYPE_CHECKING:
    import psutil


def _process(pid: int) -> "psutil.Process":
    import psutil

    return psutil.Process(pid)


def peak_memory(pid: int) -> int:
    """Where the system does not keep the peak, the present size."""
    with contextlib.suppress(FileNotFoundError):
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    return _process(pid).memory_info().rss


def own_memory(process: "psutil.Process") -> int:
    """Without the pages of mapped files, which belong to the page cache."""
    info = process.memory_info()
    return info.rss - getattr(info, "shared", 0)


class Server:
    def __init__(self, directory: Path, source: Path | None = None, *flags: str) -> None:
        """`source` is a checkout to run in place of the installed package."""
        self._source, self._flags = source, flags
        directory.mkdir(parents=True, exist_ok=True)
        self.store = directory / "store"
        self.address_file = directory / "address"
        self.log = directory / "log"

    def launch(self, port: str = "0") -> None:
        self.address_file.unlink(missing_ok=True)
        command = [sys.executable, "-m", "replaysvc", "serve", "--store", str(self.store)]
        command += ["--port", port, "--address-file", str(self.address_file), *self._flags]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("REPLAYSVC_")}
        if self._source:
            environment["PYTHONPATH"] = os.pathsep.join(
                map(str, (self._source, self._source / "clients"))
            )
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stderr=log, env=environment, cwd=self._source)

    def start(self, keep_port: bool = False) -> float:
        """Returns the seconds until it was ready."""
        started = time.perf_counter()
        self.launch(self.url.rpartition(":")[2] if keep_port else "0")
        while not self.address_file.exists():
            if self.process.poll() is not None or time.perf_counter() - started > 120:
                raise RuntimeError(f"the server did not start:\n{self.log.read_text()}")
            time.sleep(0.005)
        self.url = self.address_file.read_text().strip()
        return time.perf_counter() - started

    def stop(self, how: signal.Signals = signal.SIGTERM) -> float:
        """Returns the seconds until it was gone."""
        started = time.perf_counter()
        self.process.send_signal(how)
        self.process.wait(60)
        return time.perf_counter() - started

    def cpu_seconds(self) -> float:
        return sum(_process(self.process.pid).cpu_times()[:2])

    def memory(self) -> int:
        return own_memory(_process(self.process.pid))

    def peak_memory(self) -> int:
        return peak_memory(self.process.pid)

    def get(self, path: str) -> str:
        address = self.url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address)) as link:
            link.request("GET", path)
            reply = link.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{path} was answered with {reply.status}: {reply.read()!r}")
            return reply.read().decode()

    def disk(self) -> tuple[int, int]:
        """Bytes allocated to the store, and its number of files and directories."""
        # By inode, since snapshots and forks share their files.
        sizes = {}
        for folder, folders, files in os.walk(self.store):
            for name in (*folders, *files):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(os.path.join(folder, name))
                    sizes[status.st_ino] = status.st_blocks * 512
        return sum(sizes.values()), len(sizes)

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
