"""Kills a busy server again and again, and checks every row that it acknowledged or served.

The clients reach it through a proxy that delays, repeats, reorders and cuts.

python -m benchmarks.soak [--kills 100] [--calm 120] [--from-release COMMIT]
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.common.server import Server, own_memory
from benchmarks.soak import old_store
from benchmarks.soak.roles import (
    ALL_EPISODES,
    ALL_ROWS,
    BUDGET,
    CHANGES,
    CHECKED,
    NOTE,
    ROWS,
    WRITERS,
    WRONG,
    keep_snapshots,
    learn,
    read_beside,
    write,
    write_back,
    write_batches,
    wrong_rows,
)
from replaysvc_client import Dataset, NotFound, connect
from support.proxy import Chaos, Proxy

# A measure counts as flat if its last third is at most this many times an earlier third.
FLAT = 1.15
FAULTY_SHARE = 0.1
AUDITED = ["episode", "row", "obs", "image", "reward", "note", "sample/priority"]


def audit(data: Dataset, acknowledged: list[list[int]], tally: dict[str, int]) -> None:
    """Each writer's last acknowledged rows are among the newest, so they must all be there."""
    summaries = defaultdict(list)
    for summary in data.episodes():
        summaries[int(summary.score)].append(summary)
    tally["doubled"] += sum(s.rows for twins in summaries.values() for s in twins[1:])
    for episode, rows, _, _ in (entry for entry in acknowledged if entry[ROWS]):
        if episode not in summaries:
            tally["lost"] += rows
            continue
        summary = summaries[episode][0]
        tally["lost"] += max(0, rows - summary.first_row - summary.rows)
        try:
            arrays = data.episode(summary.id, fields=AUDITED)
        except NotFound:
            tally["lost"] += rows
            continue
        numbers = arrays["row"][0] + np.arange(len(arrays["row"]))
        tally["wrong"] += wrong_rows(arrays, np.full(numbers.shape, episode), numbers)
        # A note and its priority came in one update, so neither may be there without the other.
        version = arrays["note"][:, 0]
        tally["wrong"] += int(((version > 0) & (arrays["sample/priority"] != version)).sum())
        tally["audited"] += len(numbers)


def measure(server: Server, clients: list[Any]) -> dict[str, float]:
    processes = [psutil.Process(client.pid) for client in clients]
    return {
        "server memory, MB": server.memory() / 1e6,
        "server descriptors": psutil.Process(server.process.pid).num_fds(),
        "clients' memory, MB": sum(map(own_memory, processes)) / 1e6,
        "clients' descriptors": sum(process.num_fds() for process in processes),
        "disk, MB": server.disk()[0] / 1e6,
    }


def report_trend(title: str, samples: list[dict[str, float]]) -> bool:
    print(f"{title} (medians of the first, middle and last third):")
    flat, third = True, len(samples) // 3
    for name in samples[0] if third else ():
        parts = (samples[:third], samples[third:-third], samples[-third:])
        first, middle, last = (statistics.median(s[name] for s in part) for part in parts)
        flat &= last <= FLAT * max(first, middle)
        print(f"  {name:22} {first:8.1f} {middle:8.1f} {last:8.1f}")
    return flat


def soak(server: Server, proxy: Proxy, kills: int, calm: int) -> bool:
    context, chance = multiprocessing.get_context("spawn"), random.Random(0)
    stop, address = context.Event(), server.address_file.with_name("proxy")
    address.write_text(proxy.url)
    proxy.rule = chaos = Chaos(proxy, seed=0, share=FAULTY_SHARE)
    progress = [context.Array("q", 4) for _ in range(WRITERS)]
    readers = {
        job: context.Array("q", 3) for job in (learn, write_back, keep_snapshots, read_beside)
    }
    writers = [write] * (WRITERS - 2) + [write_batches] * 2
    jobs = [(job, (n, address, progress[n], stop)) for n, job in enumerate(writers)]
    jobs += [(job, (address, counts, stop)) for job, counts in readers.items()]
    clients = [context.Process(target=job, args=arguments, daemon=True) for job, arguments in jobs]
    data = connect(address_file=server.address_file).dataset(
        "soak", max_steps=BUDGET, fields={"note": NOTE}
    )
    for client in clients[:WRITERS]:
        client.start()
    data.sample(1, 1, min_steps=BUDGET // 2, timeout=120)
    for client in clients[WRITERS:]:
        client.start()
    tally: dict[str, int] = defaultdict(int)
    stormy, quiet = [], []
    for kill in range(kills):
        time.sleep(chance.uniform(0, 1.5))
        stormy.append(measure(server, clients))
        server.stop(signal.SIGKILL)
        acknowledged = [entry[:] for entry in progress]
        if chance.random() < 0.2:
            # And once more while it starts or recovers.
            server.launch()
            time.sleep(chance.uniform(0.3, 1.0))
            server.stop(signal.SIGKILL)
            tally["extra kills"] += 1
        server.start()
        audit(data, acknowledged, tally)
        print(f"kill {kill + 1} of {kills}", end="\r", file=sys.stderr)
    for _ in range(calm):
        time.sleep(1)
        quiet.append(measure(server, clients))
    stop.set()
    for client in clients:
        client.join(120)
    chaos.deliver()
    info = data.info()
    written = sum(entry[ALL_ROWS] for entry in progress)
    # Erased rows can no longer be read, but the lifetime totals count each one.
    surplus = info.total_steps + info.total_episodes - written
    tally["lost" if surplus < 0 else "doubled"] += abs(surplus)
    tally["wrong"] += sum(counts[WRONG] for counts in readers.values())
    failed = sum(client.exitcode != 0 for client in clients)
    failed += info.total_episodes != sum(entry[ALL_EPISODES] for entry in progress)
    failed += len(info.damage) + server.log.read_text().count("Traceback")
    print(f"{kills} kills under load and {tally['extra kills']} more during start-up")
    print(f"{chaos.faults:,} requests delayed, repeated, held back or cut")
    print(f"{written:,} rows written in {info.total_episodes:,} episodes; budget {BUDGET:,}")
    updates, snapshots = (readers[job][CHANGES] for job in (write_back, keep_snapshots))
    print(f"{updates:,} updates of priorities and values, and {snapshots:,} snapshots and forks")
    print(f"{readers[read_beside][CHANGES]:,} read-only openings beside the server")
    checked = sum(counts[CHECKED] for counts in readers.values())
    print(f"{checked:,} sampled rows and {tally['audited']:,} audited ones checked")
    print(
        "lost {lost}, doubled {doubled}, wrong {wrong},".format_map(tally), failed, "other faults"
    )
    flat = report_trend("During the kills", stormy) & report_trend(f"Then {calm} s without", quiet)
    return flat and not (tally["lost"] or tally["doubled"] or tally["wrong"] or failed)


def migrate(directory: Path, commit: str) -> bool:
    """Have an earlier release fill a store, and kill this one until it has rewritten it."""
    source, server, chance = directory / "release", Server(directory), random.Random(0)
    source.mkdir()
    tar = subprocess.run(["git", "archive", commit], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", source], input=tar, check=True)

    with Server(directory, source) as old:
        # The old server takes only its own release's client.
        paths = os.pathsep.join(map(str, (source, source / "clients")))
        command = [sys.executable, "-P", old_store.__file__, old.url, str(BUDGET)]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": paths})
        old.stop(signal.SIGKILL)

    def compressed() -> int:
        folder = server.store / "datasets" / "old"
        names = [name for name, _ in json.loads((folder / "manifest.json").read_text())["segments"]]
        groups = [json.loads((folder / "segments" / n / "zarr.json").read_text()) for n in names]
        return sum("raw" not in group["attributes"]["fields"]["obs"] for group in groups)

    before, kills = compressed(), 0
    # The last 96 MiB of small fields may stay compressed.
    while compressed() > before // 4 and kills < 100:
        server.start()
        time.sleep(chance.uniform(0.5, 1.6))
        server.stop(signal.SIGKILL)
        kills += 1
    with server, connect(server.url) as client:
        data = client.dataset("old")
        wrong = len(data.info().damage) + sum(
            not np.array_equal(data.episode(str(number))["obs"], old_store.episode(number)["obs"])
            for number in range(old_store.EPISODES)
        )
        client.delete_dataset("old")
    print(f"{kills} kills while {before} segments of {commit} migrated: {wrong} episodes differ")
    return not wrong and 0 < kills < 100


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--calm", type=int, default=120, help="seconds without kills, at the end")
    parser.add_argument(
        "--from-release", metavar="COMMIT", help="first migrate a store of that one"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        passed = not args.from_release or migrate(Path(directory), args.from_release)
        with Server(Path(directory)) as server, Proxy(server.address_file) as proxy:
            passed &= soak(server, proxy, args.kills, args.calm)
    print("passed" if passed else "FAILED")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
