"""Many light actors and a few learners on shards across slow links, while a shard is killed.

    sudo unshare --net python -m benchmarks.soak.shards

Each shard has a network namespace of its own, with a relay that delays every byte. A bridge joins
them to this script, whose own namespace has no route out. It needs Linux, root, `ip`, `unshare` and
`nsenter`, and exits with an error if a row is lost, doubled or wrong.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from replaysvc_client import connect

NETWORK, SHARDS, LEARNERS, ACTORS_EACH = "10.78.0", 4, 4, 50
URLS = [f"http://{NETWORK}.{number + 1}:8000" for number in range(SHARDS)]
EPISODE_ROWS, DELAY = 37, 0.005


def cells(actor: Any, count: Any) -> dict[str, Any]:
    """`count` numbers an actor's rows through all its episodes."""
    actor, count = np.int64(actor), np.int64(count)
    obs = ((actor * 7919 + count * 104729)[..., None] % 1009 + np.arange(8)).astype(np.float32)
    return {"actor": actor, "count": count, "obs": obs}


async def relay() -> None:
    async def carry(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        later = asyncio.get_running_loop().call_later
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 20):
                later(DELAY, lambda data=data: target.is_closing() or target.write(data))
        later(DELAY, target.close)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            back, forth = await asyncio.open_connection("127.0.0.1", 8765)
            await asyncio.gather(carry(reader, forth), carry(back, writer))

    await (await asyncio.start_server(serve, "0.0.0.0", 8000, backlog=1024)).serve_forever()


class Shard(contextlib.ExitStack):
    def __init__(self, folder: Path, number: int) -> None:
        super().__init__()
        self._store = folder / str(number)
        command = ["unshare", "--net", "sh", "-c", 'echo && exec "$@"', "sh", sys.executable]
        holder = subprocess.Popen(
            [*command, "-m", __spec__.name, "--relay"], stdout=subprocess.PIPE
        )
        self.callback(holder.kill)
        holder.stdout.readline()
        self._inside, link = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"], f"to-{number}"
        run(f"ip link add {link} type veth peer name nic netns {holder.pid}")
        run(f"ip link set {link} master bridge0 up")
        for line in (
            f"address add {NETWORK}.{number + 1}/24 dev nic",
            "link set nic up",
            "link set lo up",
        ):
            run(f"{' '.join(self._inside)} ip {line}")
        self.start()
        self.callback(lambda: self.server.kill())

    def start(self) -> None:
        command = [sys.executable, "-m", "replaysvc", "serve", "--store", self._store]
        self.server = psutil.Popen([*self._inside, *command], stderr=subprocess.DEVNULL)


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def act(first: int, rate: float, stop: Any, written: Any) -> None:
    """Each actor has its own client, and knows only one shard's address."""
    logging.getLogger("replaysvc").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        actors = range(first, first + ACTORS_EACH)
        clients = {
            a: stack.enter_context(connect(URLS[a % SHARDS], retry_seconds=300)) for a in actors
        }
        writers = {a: client.dataset("soak").writer(max_delay=1) for a, client in clients.items()}
        started = time.monotonic()
        for count in itertools.takewhile(lambda _: not stop.value, itertools.count()):
            for turn, (actor, writer) in enumerate(writers.items()):
                time.sleep(max(0, started + (count + turn / ACTORS_EACH) / rate - time.monotonic()))
                writer.add(cells(actor, count) | {"is_first": count % EPISODE_ROWS == 0})
                written[actor] = count + 1


def learn(number: int, stop: Any, counts: Any) -> None:
    logging.getLogger("replaysvc").setLevel(logging.ERROR)
    options = {"mode": "chain", "cache_bytes": 2**30 * (number % 2)}
    with (
        connect(URLS[::-1], retry_seconds=300) as client,
        client.dataset("soak").stream(16, 8, **options) as stream,
    ):
        while not stop.value:
            batch = next(stream)
            expected = cells(batch["actor"][:, :1], batch["count"][:, :1] + np.arange(8))
            counts[2 * number] += batch["count"].size
            counts[2 * number + 1] += sum(int((batch[n] != expected[n]).sum()) for n in expected)
            time.sleep(0.1)


def soak(folder: Path, actors: int, rate: float, seconds: float) -> bool:
    run("ip link add bridge0 type bridge")
    run(f"ip address add {NETWORK}.254/24 dev bridge0")
    run("ip link set bridge0 up")
    context = multiprocessing.get_context("spawn")
    stop, written, counts = (
        context.RawValue("b"),
        context.RawArray("q", actors),
        context.RawArray("q", 2 * LEARNERS),
    )
    with contextlib.ExitStack() as stack:
        shards = [stack.enter_context(Shard(folder, number)) for number in range(SHARDS)]
        client = stack.enter_context(connect(URLS, retry_seconds=300))
        budget = int(actors * rate * seconds)
        data = client.dataset("soak", max_steps=budget)
        jobs = [(act, (first, rate, stop, written)) for first in range(0, actors, ACTORS_EACH)]
        jobs += [(learn, (number, stop, counts)) for number in range(LEARNERS)]
        processes = [context.Process(target=job, args=given, daemon=True) for job, given in jobs]
        for process in processes:
            process.start()
        while min(written) < EPISODE_ROWS and all(process.is_alive() for process in processes):
            time.sleep(0.5)
        before = sum(sum(shard.server.cpu_times()[:2]) for shard in shards)
        time.sleep(seconds)
        used = (sum(sum(shard.server.cpu_times()[:2]) for shard in shards) - before) / seconds
        print(f"the shards used {used:.2f} cores")
        shards[0].server.kill()
        shards[0].server.wait()
        time.sleep(5)
        shards[0].start()
        time.sleep(seconds)
        stop.value = 1
        for process in processes:
            process.join(300)
        held = [
            {n: a[b["sample/mask"]] for n, a in b.items() if a.ndim > 1}
            for b in data.one_pass(256, EPISODE_ROWS)
        ]
        rows, info = (
            {n: np.concatenate([part[n] for part in held]) for n in cells(0, 0)},
            data.info(),
        )
    wrong = sum(counts[1::2]) + int(
        (rows["obs"] != cells(rows["actor"], rows["count"])["obs"]).sum()
    )
    # The budget leaves each actor's newest rows, with no gap.
    own = [np.sort(rows["count"][rows["actor"] == actor]) for actor in range(actors)]
    gaps = sum(
        not np.array_equal(c, np.arange(n - len(c), n)) for c, n in zip(own, written, strict=True)
    )
    surplus = info.total_steps + info.total_episodes - sum(written)
    failed = sum(process.exitcode != 0 for process in processes)
    print(f"{sum(written):,} rows written; {info.steps:,} steps held, of a budget of {budget:,}")
    print(f"{sum(counts[::2]):,} sampled rows and {len(rows['obs']):,} held ones checked")
    print(f"wrong {wrong}, gaps {gaps}, rows too many {surplus}, failed processes {failed}")
    return not (wrong or gaps or surplus or failed) and 0.95 * budget < info.steps <= 1.02 * budget


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=200, help="a multiple of 50")
    parser.add_argument("--rate", type=float, default=10, help="each actor's steps a second")
    parser.add_argument("--seconds", type=float, default=20, help="before the kill, and after it")
    parser.add_argument("--relay", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.relay:
        return asyncio.run(relay())
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        sys.exit("run this in a network namespace of its own, with `unshare --net`")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if soak(Path(folder), args.actors, args.rate, args.seconds) else "FAILED")


if __name__ == "__main__":
    main()
