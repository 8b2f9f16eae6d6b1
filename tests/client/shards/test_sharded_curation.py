import numpy as np
import pytest

import replaysvc
from support.cameras import encode, frames


def test_text_jpeg_and_tags_on_shards(client, parts):
    files = [encode(picture) for picture in frames(3)]
    data = client.dataset("train", fields={"image": {"codec": "jpeg"}}, about={"fps": 3})
    with data.writer(tags=["robot"]) as writer:
        for file in files:
            writer.add_batch({"image": [file] * 6, "env": range(6), "task": list("abcdef")})
        ids = [writer.episode_id(env) for env in range(6)]
        for env in range(6):
            writer.tag([f"env {env}"], env)
    assert [part.info().episodes for part in parts] == [2, 2, 2]
    assert {e.id: e.tags for e in data.episodes()} == {
        id: ["robot", f"env {env}"] for env, id in enumerate(ids)
    }
    for env, id in enumerate(ids):
        data.set_tags(id, {"odd": env % 2})
        assert data.episode(id, fields=["sample/jpeg/image"])["sample/jpeg/image"].tolist() == files
    batch = data.sample(64, 3, tags={"odd": 1})
    assert set(zip(batch["env"].ravel(), batch["task"].ravel(), strict=True)) == {
        (1, "b"),
        (3, "d"),
        (5, "f"),
    }
    assert data.info().about == {"fps": 3}


def test_a_copy_onto_shards_and_back_and_a_sorted_listing(client, tmp_path):
    with replaysvc.open(tmp_path) as local:
        source, sharded = local.dataset("source", max_steps=300), client.dataset("train")
        for number in range(12):
            rewards = np.float32([0] * (1 + number % 4) + [number * 5 % 12])
            source.add_episode({"reward": rewards}, id=str(number), tags={"n": number})
        source.delete_episode("0")
        assert [source.copy_to(sharded), source.copy_to(sharded)] == [11, 0]
        sharded.copy_to(local.dataset("back"))
        for data in (sharded, local.dataset("back")):
            best = [
                (e.score, e.tags["n"]) for e in data.episodes(sort="score", order="desc", limit=3)
            ]
            assert best == [(11, 7), (10, 2), (9, 9)]
            lengths = [episode.rows for episode in data.episodes(sort="length")]
            assert lengths == sorted(lengths)
            info = data.info()
            assert (info.max_steps, info.total_episodes, info.total_steps) == (300, 12, 30)


def test_percentiles_are_exact_even_if_one_shard_has_every_extreme(client, parts):
    data, values = client.dataset("train"), np.arange(3000.0).reshape(3, 1000)
    for number, part in enumerate(parts):
        part.add_episode({"obs": values[number]}, id=str(number), tags={"late": number > 0})
    for filters, held in (({}, values), ({"tags": {"late": True}}, values[1:])):
        found = data.statistics(**filters)["obs"]
        assert [found.q01, found.q99] == pytest.approx(np.quantile(held, [0.01, 0.99]))
