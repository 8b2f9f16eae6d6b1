"""Hundreds of episodes that run side by side, with every cell checked."""

import numpy as np
import pytest

from replaysvc.engine.upkeep import compaction, schedule
from replaysvc.engine.upkeep.compaction import Effort
from support.disk import Disk, open_on
from support.effort import thorough

MUTABLE = {"latent": {"dtype": "int64", "mutable": True}}


def cells(episode, row, wide):
    columns = {"episode": episode, "row": row, "obs": np.stack([episode * 0.5, row * 2.0], -1)}
    if wide:
        columns["wide"] = (episode * 1000 + row)[..., None] + np.arange(130)
    return columns


def assert_right(found, wide, mask=...):
    for name, column in cells(found["episode"], found["row"], wide).items():
        assert np.array_equal(found[name][mask], column[mask])
    steps = found["sample/step_id"][mask]
    assert np.array_equal(steps, (found["episode"] << 32 | found["row"])[mask])
    return steps


@pytest.mark.parametrize("seed", range(40 if thorough() else 2))
def test_every_cell_through_growth_erasure_sealing_and_restarts(monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(compaction, "_SMALLEST_ROWS", 500)
    monkeypatch.setattr(compaction, "_DECODED_BYTES", 30_000)
    monkeypatch.setattr(schedule, "_BACKLOG", 10**6)
    envs, wide = int(random.integers(100, 400)), seed % 2
    budget = envs * [16, 40][seed // 2 % 2]
    disk = Disk()
    store, client = open_on(disk)
    data = client.dataset("train", max_steps=budget, fields=MUTABLE)
    writer, latents = data.writer(), {}
    episode, row, started = np.zeros(envs, int), np.zeros(envs, int), 0
    for step in range(150):
        active = random.random(envs) < (0.9 if step % 50 < 40 else 0.02)
        starts = active & ((row == 0) | (random.random(envs) < 0.04))
        episode[starts], row[starts] = started + np.arange(starts.sum()), 0
        started += starts.sum()
        writer.add_batch(cells(episode, row, wide) | {"is_first": starts}, mask=active)
        row += active
        if step < 3 or random.random() < 0.3:
            continue
        writer.flush()
        batch = data.sample(64, 12, mode="pad", context=2, ids=True, seed=step)
        steps = assert_right(batch, wide, batch["sample/mask"])
        expected = [latents.get(step, 0) for step in steps.tolist()]
        assert batch["latent"][batch["sample/mask"]].tolist() == expected
        assert not batch["obs"][~batch["sample/mask"]].any()
        chosen = np.unique(steps[::3])
        data.update(chosen, priority=chosen % 7 + step, fields={"latent": chosen + step})
        data.flush()
        latents.update(zip(chosen.tolist(), (chosen + step).tolist(), strict=True))
        if random.random() < 0.2:
            store.get("train").upkeep.seal(random.choice(list(Effort)))
        if step % 50 == 49:
            held = everything(data, wide)
            assert len(held["row"]) == data.info().rows
            assert held["latent"].tolist() == [latents.get(s, 0) for s in held["sample/step_id"]]
            _, other = open_on(disk.copy().after_power_loss())
            again = everything(other.dataset("train"), wide)
            assert all(np.array_equal(again[name], column) for name, column in held.items())
    assert data.info().total_steps > 1.5 * budget >= 1.5 * data.info().steps
    client.close()


def everything(data, wide):
    names = [*cells(np.zeros(1), np.zeros(1), wide), "latent", "sample/step_id", "sample/priority"]
    episodes = [data.episode(summary.id, fields=names) for summary in data.episodes()]
    found = {name: np.concatenate([episode[name] for episode in episodes]) for name in names}
    assert_right(found, wide)
    return found
