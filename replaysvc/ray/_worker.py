"""A `Host` as the driver sees it."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import ray
from ray.exceptions import RayError

from replaysvc_client import ReplayError

from ._host import Host, Job
from ._nodes import is_ready, lack, own_errors, pinned, wait_until

_ANSWER_SECONDS = 15.0


class Worker:
    """Made before its job is known, since a job may depend on where all the others are."""

    def __init__(
        self, name: str, needs: Mapping[str, float], node: str | None = None, restarts: bool = True
    ) -> None:
        self.name, self._needs, self._node = name, needs, node
        self._restarts = -1 if restarts else 0
        options = {
            "num_cpus": needs["CPU"],
            "num_gpus": needs.get("GPU", 0),
            "resources": pinned(node) if node else {},
            "max_restarts": self._restarts,
            # `run` occupies one thread for good.
            "max_concurrency": 4,
        }
        host = cast(Any, ray.remote(Host)).options(**options).remote(name)
        self._host, self._placed = host, host.__ray_ready__.remote()
        self._run: Any = None

    def wait_for_place(self) -> None:
        what = f"{self.name} on node {self._node}" if self._node else self.name
        wait_until(lambda: is_ready(self._placed), lambda: lack(what, 1, self._needs))

    def start(self, job: Job) -> None:
        self._run = self._host.run.options(max_task_retries=self._restarts).remote(job)

    def has_ended(self) -> bool:
        return is_ready(self._run)

    def status(self) -> int | None:
        """Of a job that has ended; None if its host died. Raises if it could not be kept going."""
        with own_errors(self.name), contextlib.suppress(ray.exceptions.RayActorError):
            status: int | str = ray.get(self._run)
            if isinstance(status, str):
                raise ReplayError(status)
            return status
        return None

    def check(self) -> None:
        """Raise if the job could not be kept going."""
        if self.has_ended():
            self.status()

    def read(self, path: Path, offset: int = 0) -> bytes:
        """From a file on its node. Nothing while the host is away."""
        try:
            content: bytes = ray.get(self._host.read.remote(path, offset), timeout=_ANSWER_SECONDS)
        except RayError:
            return b""
        return content


def stop(workers: Sequence[Worker], seconds: float) -> None:
    """Stop their jobs together, and give their resources back."""
    hosts = [worker._host for worker in workers if worker._run is not None]
    try:
        # A host whose node has gone may never answer, so only those that are there are waited for.
        calls = {host.__ray_ready__.remote(): host.stop.remote(seconds) for host in hosts}
        present, _ = ray.wait(list(calls), num_returns=len(calls) or 1, timeout=_ANSWER_SECONDS)
        if stops := [calls[answer] for answer in present]:
            ray.wait(stops, num_returns=len(stops), timeout=seconds + _ANSWER_SECONDS)
    finally:
        for worker in workers:
            ray.kill(worker._host)
