"""Work and memory that must not grow with running episodes, updates or filters.

Work is counted in lines of Python run and in bytes written, which no noisy machine changes.
"""

import contextlib
import sys
import time
import tracemalloc

import gymnasium
import numpy as np
import pytest

import replaysvc
from replaysvc.engine.call import Call
from replaysvc.engine.service import Service
from replaysvc.engine.upkeep import compaction
from replaysvc_client._write.episodes import OpenEpisodes
from replaysvc_client._write.pending import Pending
from replaysvc_client._write.sender import random_id
from replaysvc_client.gym import record
from replaysvc_core.identity import DatasetRef
from replaysvc_core.options import sample_options
from replaysvc_core.requests import Append, DrawBatches
from replaysvc_core.sampling.pool import Pool
from replaysvc_core.schema import Table
from replaysvc_core.upload import compressed
from support.disk import ROOT, Disk, open_on


@contextlib.contextmanager
def counting_lines():
    lines, before = [0], sys.gettrace()

    def trace(message, event, argument):
        lines[0] += 1
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


def lines_for(envs):
    store, client = open_on(Disk())
    data, episodes = client.dataset("train", max_steps=6 * envs), OpenEpisodes(random_id)
    service, table = Service(store), Table(envs, {"reward": np.ones(envs, np.float32)})

    def step():
        upload, note_stored = episodes.upload(Pending.of(table, np.arange(envs)))
        service.serve(Call(DatasetRef("train")), Append(compressed(upload)))
        note_stored()

    for _ in range(8):
        step()
    data.sample(4, 4, split="train")
    reader, counts = store.get("train").reader, {}
    request = DrawBatches(sample_options(batch_size=4, length=4, seed=0, split="train"))
    for name, work in {
        "append": step,
        "sample": lambda: reader.batches(request, lambda _: None),
        "checkpoint": store.get("train").upkeep.seal,
    }.items():
        with counting_lines() as lines:
            work()
        counts[name] = lines[0]
    return counts


def test_python_does_no_work_for_an_episode_that_goes_on(monkeypatch):
    monkeypatch.setattr(compaction, "_SMALLEST_ROWS", 10**6)
    few, many = lines_for(16), lines_for(2048)
    assert {name: many[name] < few[name] + 1000 for name in few} == dict.fromkeys(few, True)


def test_nor_does_the_vector_recorder(tmp_path):
    counts = []
    with replaysvc.open(tmp_path) as client:
        for envs in (4, 2048):
            env = record(
                gymnasium.make_vec("CartPole-v1", envs, "vector_entry_point"),
                client.dataset("train"),
            )
            env.reset(seed=0)
            for step in range(3):
                with counting_lines() as lines:
                    env.step(np.full(envs, step % 2))
            counts.append(lines[0])
            env.close()
    assert counts[1] < counts[0] + 500


def test_a_checkpoint_writes_only_the_priorities_that_have_changed():
    disk, random = Disk(), np.random.default_rng(0)
    store, client = open_on(disk)
    data, expected = client.dataset("train"), np.full(200_000, 2, np.float32)
    data.add_episode({"reward": np.zeros(len(expected))}, id="0")
    data.update(np.arange(len(expected)), priority=2)
    written, folder = {}, ROOT / "datasets" / "train"
    for turn in range(40):
        data.flush()
        store.get("train").upkeep.seal()
        names = [name for name in disk.names(folder) if name.startswith("marks-")]
        written |= {name: disk.size(folder / name) for name in names}
        assert len(names) < 8
        expected[steps := random.integers(len(expected), size=5)] = turn
        data.update(steps, priority=turn)
    data.flush()
    assert sum(written.values()) < 1.5 * expected.nbytes
    again = open_on(disk.after_power_loss())[1].dataset("train")
    assert np.array_equal(
        again.episode("0", fields=["sample/priority"])["sample/priority"], expected
    )


def test_a_hundred_filters_are_each_built_once(tmp_path, monkeypatch):
    built, build = [], Pool.__init__
    monkeypatch.setattr(Pool, "__init__", lambda *given: built.append(1) or build(*given))
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train")
        data.add_episode({"reward": np.full(5, 100.0)})
        for score in [*range(100)] * 2:
            data.sample(1, 2, min_score=score)
    assert len(built) == 100


@pytest.mark.parametrize("compressible", [False, True])
def test_sealed_small_fields_take_no_memory(tmp_path, monkeypatch, compressible):
    monkeypatch.setattr(compaction, "_DECODED_BYTES", 1 << 20)
    obs = np.random.default_rng(0).random((20_000, 100), np.float32) * (not compressible)
    with replaysvc.open(tmp_path) as client:
        for _ in range(5):
            client.dataset("train").add_episode({"obs": obs, "row": np.arange(len(obs))})
    tracemalloc.start()
    try:
        with replaysvc.open(tmp_path) as client:
            for _ in range(20):
                batch = client.dataset("train").sample(64, 16)
                assert np.array_equal(batch["obs"], obs[batch["row"]])
            assert tracemalloc.get_traced_memory()[1] < obs.nbytes / 2
    finally:
        tracemalloc.stop()


def test_the_disk_stays_within_a_byte_budget_under_one_fast_episode():
    disk, budget, most = Disk(), 50 << 20, [0]
    store, client = open_on(disk)
    data = client.dataset("train", max_steps=0, max_bytes=budget)
    noise = np.random.default_rng(0).integers(0, 256, (1000, 12_000), np.uint8)
    with data.writer() as writer:
        for step in range(2 * budget // 12_000):
            writer.add({"image": noise[step % 1000]})
            if step % 50 == 0:
                writer.flush()
                # As late as a writer can leave it.
                if store.get("train").schedule.is_behind():
                    disk.fault = lambda _, call: (
                        most.append(disk.used()) if call == "rename" else None
                    )
                    store.get("train").upkeep.maintain(time.monotonic())
    assert budget < max(most) < 1.35 * budget
