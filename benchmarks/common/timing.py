"""Rates measured in turns, so that a noisy machine treats every system alike."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping

BATCH, LENGTH = 16, 64
# More than any system here holds ready, so that a turn does not start on saved-up batches.
_DRAIN = 48

# Runs for about this many seconds, and returns a rate.
Contender = Callable[[float], float]


def batches_per_second(draw: Callable[[], object], seconds: float, drain: int = _DRAIN) -> float:
    for _ in range(drain):
        draw()
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        draw()
        count += 1
    return count / elapsed


def epochs(loader: Iterable[object]) -> Iterator[object]:
    while True:
        yield from loader


def drawing(draw: Callable[[], object]) -> Contender:
    return lambda seconds: batches_per_second(draw, seconds)


def in_turns(
    contenders: Mapping[str, Contender], rounds: int, seconds: float
) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            rates[name].append(contender(seconds))
            # Lets its prefetching come to rest.
            time.sleep(0.15)
    return rates


def fastest(contenders: Mapping[str, Contender]) -> str:
    return max(contenders, key=lambda name: contenders[name](0.6))
