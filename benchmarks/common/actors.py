"""Actors that write at a steady pace, in processes of their own."""

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.common.episodes import Episode, single_rows
from replaysvc_client import connect

# Steps are added in bunches. Waking for each one would take most of a core from the server, to no
# purpose: it gets the same requests either way.
_TICK_SECONDS = 0.05


def _act(
    url: str, dataset: str, episodes: list[Episode], rate: float, running: Any, stop: Any
) -> None:
    rows = itertools.cycle(single_rows(episodes))
    with connect(url) as client, client.dataset(dataset).writer() as writer:
        while not stop.value:
            if not running.value:
                time.sleep(0.1)
                continue
            due = time.perf_counter()
            while running.value:
                time.sleep(_TICK_SECONDS)
                while due < time.perf_counter():
                    writer.add(next(rows))
                    due += 1 / rate


class Actors(contextlib.ExitStack):
    def __init__(
        self, url: str, dataset: str, episodes: list[Episode], count: int, rate: float
    ) -> None:
        """`rate` is the steps a second of all of them together."""
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self._running, stop = context.RawValue("b"), context.RawValue("b")
        for number in range(count):
            own = episodes[number % len(episodes) :][:4]
            arguments = (url, dataset, own, rate / count, self._running, stop)
            process = context.Process(target=_act, args=arguments, daemon=True)
            process.start()
            self.callback(process.join, 60)
        self.callback(setattr, stop, "value", 1)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self._running.value = 1
        try:
            time.sleep(0.3)
            yield
        finally:
            self._running.value = 0
