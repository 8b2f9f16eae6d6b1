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
    url: str,
    dataset: str,
    episodes: list[Episode],
    rate: float,
    count: int,
    running: Any,
    stop: Any,
) -> None:
    """`count` actors, each with a client and a connection of its own."""
    listed = single_rows(episodes)
    with contextlib.ExitStack() as stack:
        actors = []
        for number in range(count):
            writer = stack.enter_context(
                stack.enter_context(connect(url)).dataset(dataset).writer()
            )
            rows = itertools.islice(itertools.cycle(listed), 37 * number, None)
            actors.append((writer, rows))
        while not stop.value:
            if not running.value:
                time.sleep(0.1)
                continue
            due = [time.perf_counter()] * count
            while running.value:
                for number, (writer, rows) in enumerate(actors):
                    time.sleep(_TICK_SECONDS / count)
                    while due[number] < time.perf_counter():
                        writer.add(next(rows))
                        due[number] += 1 / rate


class Actors(contextlib.ExitStack):
    def __init__(
        self,
        url: str,
        dataset: str,
        episodes: list[Episode],
        count: int,
        rate: float,
        each: int = 1,
    ) -> None:
        """`rate` is the steps a second of all of them together. A process has `each` of them."""
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self._running, stop = context.RawValue("b"), context.RawValue("b")
        for number in range(count // each):
            own = episodes[number % len(episodes) :][:4]
            arguments = (url, dataset, own, rate / count, each, self._running, stop)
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
