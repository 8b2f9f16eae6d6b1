"""What shards cost a learner, and what each kind of work costs a shard."""

import contextlib
import math
import time
from collections.abc import Iterator

from benchmarks.common.bench import SETTLE_SECONDS, Bench, fill, serving, warmed
from benchmarks.common.episodes import Episode
from benchmarks.common.report import OURS
from benchmarks.common.server import Server
from benchmarks.common.timing import BATCH, LENGTH, drawing, in_turns
from replaysvc_client import Client, connect

SHARDS = 4
_LEARNERS, _BATCHES_A_SECOND = 4, 10


@contextlib.contextmanager
def sharded(*flags: str) -> Iterator[tuple[list[Server], Client]]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving(None, *flags))[0] for _ in range(SHARDS)]
        yield servers, stack.enter_context(connect([server.url for server in servers]))


def shards(bench: Bench, name: str, episodes: list[Episode]) -> None:
    bench.report.section(f"{SHARDS} shards against one server: {name}")
    with serving(0) as (_, one), sharded() as (_, client):
        # So much credit that the limiter is paid, and holds nothing back.
        many = client.dataset(one.name, limiter={"ratio": 1e6, "tolerance": 10**8})
        for data in (one, many):
            fill(data, episodes, bench.rows)
        time.sleep(SETTLE_SECONDS)
        streams = {
            "one": one.stream(BATCH, LENGTH),
            OURS: many.stream(BATCH, LENGTH, limited=False),
            f"{OURS}, limited": many.stream(BATCH, LENGTH),
        }
        contenders = {
            label: drawing(warmed(s, bench.rows).__next__) for label, s in streams.items()
        }
        in_turns(contenders, 1, bench.seconds)
        rates = in_turns(contenders, bench.rounds, bench.seconds)
        bench.report.rates(rates, "batches/s", ("one", OURS))


def costs(bench: Bench, name: str, episodes: list[Episode]) -> None:
    """Learners as on a large cluster: slow, on other machines, and with nothing cached."""
    bench.report.section(f"The processor time of {SHARDS} shards together, for one learner: {name}")
    with sharded("--no-direct-reads") as (servers, client):
        fill(data := client.dataset("bench"), episodes, bench.rows)
        time.sleep(SETTLE_SECONDS)

        def share(size: int) -> float:
            streams = [
                data.stream(size, LENGTH, cache_bytes=0) for _ in range(_LEARNERS * bool(size))
            ]
            for seconds in (3, 6 * bench.seconds):
                before, started = sum(s.cpu_seconds() for s in servers), time.perf_counter()
                for turn in range(math.ceil(seconds * _BATCHES_A_SECOND)):
                    time.sleep(max(0, started + turn / _BATCHES_A_SECOND - time.perf_counter()))
                    for stream in streams:
                        next(stream)
            for stream in streams:
                stream.close()
            return (sum(s.cpu_seconds() for s in servers) - before) / (
                time.perf_counter() - started
            )

        idle = share(0)
        for size in (BATCH, 4 * BATCH):
            each = 100 * (share(size) - idle) / _LEARNERS
            bench.report.figure(
                f"{_BATCHES_A_SECOND} batches of {size} a second", each, "% of a core"
            )
