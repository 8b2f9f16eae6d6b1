"""The soak's client processes.

Every stored value is a function of (episode, row), so any cell can be checked by itself.
"""

import collections
import itertools
import logging
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np

import replaysvc
from replaysvc_client import Client, Dataset, connect

WRITERS, ENVS, BUDGET = 16, 32, 20_000
PATTERN = (np.arange(32 * 32 * 3).reshape(32, 32, 3) // 5).astype(np.uint8)
# A note is its version, and then numbers that depend on that and on its row.
NOTE = {"dtype": "int64", "shape": [8], "mutable": True}
# A writer's progress: the episode and row count last acknowledged, and its lifetime totals.
EPISODE, ROWS, ALL_ROWS, ALL_EPISODES = range(4)
# A reader's counts: rows checked, wrong rows, and its updates, snapshots or openings.
CHECKED, WRONG, CHANGES = range(3)


def cells(episode: Any, row: Any) -> dict[str, Any]:
    episode, row = np.int64(episode), np.int64(row)
    mixed = episode * 7919 + row * 104729
    return {
        "episode": episode,
        "row": row,
        "obs": (mixed[..., None] % 1009 + np.arange(8)).astype(np.float32),
        "image": (mixed % 251).astype(np.uint8)[..., None, None, None] + PATTERN,
        # So that a summary's score tells which episode it is.
        "reward": np.where(row == 0, episode, 0).astype(np.float64),
    }


def wrong_rows(arrays: dict[str, Any], episode: Any, row: Any) -> int:
    wrong = np.zeros(row.shape, bool)
    for name, expected in cells(episode, row).items():
        wrong |= (arrays[name] != expected).reshape(*row.shape, -1).any(-1)
    return int(wrong.sum())


def notes(episode: Any, row: Any, version: Any) -> Any:
    """Zeros for version 0, as a value that was never set reads."""
    mixed = (episode * 7919 + row * 104729)[..., None] * np.arange(8)
    return np.where(version[..., None] > 0, version[..., None] + mixed, 0)


def wrong_notes(arrays: dict[str, Any], version: Any) -> int:
    wrong = (arrays["note"] != notes(arrays["episode"], arrays["row"], version)).any(-1)
    return int((wrong | (arrays["sample/set/note"] != (version > 0))).sum())


def check_batch(batch: dict[str, Any], version: Any, counts: Any) -> None:
    episode, row, first = batch["episode"], batch["row"], batch["is_first"]
    follows = (episode[:, 1:] == episode[:, :-1]) & (row[:, 1:] == row[:, :-1] + 1)
    counts[CHECKED] += row.size
    counts[WRONG] += wrong_rows(batch, episode, row) + wrong_notes(batch, version)
    counts[WRONG] += int((first[:, 1:] == follows).sum() + (~first[:, 0]).sum())


def open_client(address_file: Path) -> Client:
    logging.getLogger("replaysvc").setLevel(logging.ERROR)
    return connect(address_file=address_file, retry_seconds=120)


def write(number: int, address_file: Path, progress: Any, stop: Any) -> None:
    chance, written, episodes = random.Random(number), 0, 0
    with open_client(address_file).dataset("soak").writer() as writer:
        while not stop.is_set():
            episode, episodes = episodes * WRITERS + number, episodes + 1
            # Writer 0 never ends its episode, so trimming goes on beside whole erasure.
            for row in range(chance.randint(1, 300) if number else sys.maxsize):
                writer.add(cells(episode, row))
                written += 1
                if chance.random() < 0.03 or stop.is_set():
                    writer.flush()
                    progress[:] = [episode, row + 1, written, episodes]
                    if stop.wait(0.1):
                        break
            writer.end_episode()
    progress[ALL_ROWS], progress[ALL_EPISODES] = written, episodes


def write_batches(number: int, address_file: Path, progress: Any, stop: Any) -> None:
    """As `write`, for environments that step side by side. The first one's rows are audited."""
    chance, written = np.random.default_rng(number), 0
    episode, row, episodes = np.arange(ENVS) * WRITERS + number, np.zeros(ENVS, int), ENVS
    with open_client(address_file).dataset("soak").writer() as writer:
        while not stop.is_set():
            for _ in range(chance.integers(1, 5)):
                starts = (row > 0) & (chance.random(ENVS) < 0.1) | (row == 30)
                episode[starts] = (episodes + np.arange(starts.sum())) * WRITERS + number
                row[starts], episodes = 0, episodes + int(starts.sum())
                writer.add_batch(cells(episode, row) | {"is_first": starts})
                row, written = row + 1, written + ENVS
            writer.flush()
            progress[:] = [int(episode[0]), int(row[0]), written, episodes]
            stop.wait(0.1)


def read_beside(address_file: Path, counts: Any, stop: Any) -> None:
    """Opens the store read-only beside its server, and reads on while files are replaced."""
    logging.getLogger("replaysvc").setLevel(logging.ERROR)
    while not stop.is_set():
        with replaysvc.open(address_file.with_name("store"), read_only=True) as client:
            data = client.dataset("soak")
            for _ in range(10):
                batch = data.sample(16, 32)
                check_batch(batch, batch["note"][..., 0], counts)
                stop.wait(0.5)
            counts[WRONG] += len(data.info().damage)
        counts[CHANGES] += 1


def learn(address_file: Path, counts: Any, stop: Any) -> None:
    select = {"uniform": 0.5, "recent": 0.25, "priority": 0.25}
    with open_client(address_file).dataset("soak").stream(16, 32, select=select) as stream:
        while not stop.wait(0.02):
            batch = next(stream)
            check_batch(batch, batch["note"][..., 0], counts)


def write_back(address_file: Path, counts: Any, stop: Any) -> None:
    """Only this learner updates, and it flushes each time, so it knows what every note must be."""
    data = open_client(address_file).dataset("soak")
    versions: collections.OrderedDict[int, int] = collections.OrderedDict()
    for version in itertools.count(1):
        if stop.wait(0.04):
            return
        batch = data.sample(16, 32, ids=True)
        steps = batch["sample/step_id"]
        flat = steps.ravel().tolist()
        check_batch(batch, np.reshape([versions.get(s, 0) for s in flat], steps.shape), counts)
        values = notes(batch["episode"], batch["row"], np.full(steps.shape, version))
        data.update(steps, priority=version, fields={"note": values})
        data.flush()
        counts[CHANGES] += 1
        versions.update(dict.fromkeys(flat, version))
        # A row is erased long before so many others have been seen for the first time.
        while len(versions) > 4 * BUDGET:
            versions.popitem(last=False)


def keep_snapshots(address_file: Path, counts: Any, stop: Any) -> None:
    """A snapshot must read the same later, and so must a fork of it that outlives it."""
    client = open_client(address_file)
    data = client.dataset("soak")
    while not stop.is_set():
        name = str(counts[CHANGES])
        snapshot = data.snapshot(name)
        first = _contents(snapshot, counts)
        stop.wait(2)
        fork = snapshot.fork("fork")
        counts[WRONG] += len(first ^ _contents(snapshot, counts))
        data.delete_snapshot(name)
        counts[WRONG] += len(first ^ _contents(fork, counts))
        client.delete_dataset("fork")
        counts[CHANGES] += 1


def _contents(data: Dataset, counts: Any) -> set[tuple[int, int]]:
    """Each row's step id and the version of its note."""
    found: set[tuple[int, int]] = set()
    for batch in data.one_pass(32, 64, ids=True):
        mask = batch["sample/mask"]
        rows = {name: array[mask] for name, array in batch.items() if array.ndim > 1}
        version = rows["note"][:, 0]
        counts[CHECKED] += len(version)
        counts[WRONG] += wrong_rows(rows, rows["episode"], rows["row"]) + wrong_notes(rows, version)
        found.update(zip(rows["sample/step_id"].tolist(), version.tolist(), strict=True))
    counts[WRONG] += abs(len(found) - data.info().rows)
    return found
