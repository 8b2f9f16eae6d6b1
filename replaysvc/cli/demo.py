"""Run a server, two actors and a learner together, for about a minute."""

import argparse
import dataclasses
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from replaysvc_client import ReplayError, connect
from replaysvc_dreamer.arguments import at_least, require_train_extra
from replaysvc_dreamer.config import PRESETS
from replaysvc_dreamer.interruption import Interruption

_TASK = "gym:CartPole-v1"
_DATASET = "train"
_ACTORS = 2
# Unpaced, CartPole actors would take the learner's cores.
_STEPS_PER_SECOND = 200
_START_SECONDS = 60.0
_STOP_SECONDS = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=at_least(0.1), default=50.0, help="how long to train (default: 50)")
    add("--logdir", type=Path, help="keep the metrics and weights here (default: keep nothing)")


def run(args: argparse.Namespace) -> int:
    require_train_extra("torch", "gymnasium", "PIL")
    with Interruption() as interruption, ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="replaysvc-demo-")))
        processes = _Processes(folder)
        cleanup.callback(processes.stop)

        address_file = folder / "address"
        serve = ["serve", "--store", folder / "store", "--port", 0, "--address-file", address_file]
        pid = processes.start("server", "replaysvc", *serve)
        with interruption.allowed():
            url = _wait_for_address(address_file, processes)
        print(f"Server (pid {pid}) is listening at {url}", flush=True)
        for number in range(1, _ACTORS + 1):
            options = ["--store", url, "--dataset", _DATASET, "--task", _TASK]
            pacing = ["--rate", _STEPS_PER_SECOND, "--seed", number]
            pid = processes.start(f"actor {number}", "replaysvc_dreamer.actor", *options, *pacing)
            print(f"Actor {number} (pid {pid}) posts {_TASK} under a random policy", flush=True)

        # Otherwise torch leaves an empty cache folder among the temporary files.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "torch"))
        import torch

        from replaysvc_dreamer.training import train

        # A model this small gains nothing from more threads, and the other processes need cores.
        torch.set_num_threads(1)
        config = dataclasses.replace(
            PRESETS["tiny"], steps=0, seconds=args.seconds, min_steps=200, log_every=100
        )
        client = cleanup.enter_context(connect(url, token=processes.token, retry_seconds=5))
        data, logdir = client.dataset(_DATASET), args.logdir or folder / "logs"

        def watchdog() -> None:
            interruption.check()
            processes.check()

        with interruption.allowed():
            first, last = train(data, config, torch.device("cpu"), logdir, watchdog=watchdog)
    print(
        f"Done. The loss went from {first['loss']:.2f} to {last['loss']:.2f} in "
        f"{last['step']:,} updates, while the actors posted {last['dataset_episodes']:,} episodes."
    )
    return 0


class _Processes:
    """The demo's child processes, whose output goes to files in `folder`."""

    def __init__(self, folder: Path) -> None:
        # Other users of this machine can reach the loopback port too.
        self.token = secrets.token_hex(16)
        self._folder = folder
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, module: str, *arguments: object) -> int:
        """Run `python -m module`, and return its pid."""
        # The child inherits the blocked SIGINT, so Ctrl-C reaches only this process, which stops
        # the others in order. They stay in the process group: killing that leaves no orphan.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with self._log(name).open("wb") as log:
                self._running[name] = subprocess.Popen(
                    [sys.executable, "-m", module, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**os.environ, "REPLAYSVC_TOKEN": self.token},
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._running[name].pid

    def check(self) -> None:
        """Raise, with its last line of output, if a process has ended."""
        for name, process in self._running.items():
            if (status := process.poll()) is not None:
                lines = self._log(name).read_text(errors="replace").strip().splitlines()
                said = f"; its last output was: {lines[-1]}" if lines else ""
                raise ReplayError(f"{name} ended early with status {status}{said}")

    def stop(self) -> None:
        """Newest first, so that the actors can flush while the server still listens."""
        for process in reversed(self._running.values()):
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"


def _wait_for_address(address_file: Path, processes: _Processes) -> str:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        processes.check()
        if address_file.exists() and (url := address_file.read_text().strip()):
            return url
        time.sleep(0.05)
    raise ReplayError(f"the server was not ready after {_START_SECONDS:.0f} s")
