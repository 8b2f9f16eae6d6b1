"""Declarations that leave their dtype or shape to the field's first value."""

import io

import gymnasium
import numpy as np
import pytest

from replaysvc.cli import main
from replaysvc_client import Conflict, SchemaError, connect
from replaysvc_client.gym import record
from support.kinds import ONCE, check_all, episode, row

OPEN = {
    "points": {"shape": [None, 3]},
    "goal": {"per": "episode"},
    "task": {"per": "episode"},
    "order": {"per": "episode"},
    "words": {"dtype": "bfloat16", "shape": [None], "per": "episode"},
    "small": {"dtype": "bfloat16"},
    "large": {"dtype": "bfloat16"},
}
SETTLED = {
    "points": ("float32", (None, 3), "row"),
    "goal": ("uint8", (5, 8), "episode"),
    "task": ("int64", (), "episode"),
    "order": ("object", (), "episode"),
    "small": ("bfloat16", (2,), "row"),
    "large": ("bfloat16", (600,), "row"),
}


def types(data, names):
    fields = data.info().fields
    return {
        n: (fields[n].dtype_name.replace("str", "object"), fields[n].shape, fields[n].per)
        for n in names
    }


def whole(data, number):
    data.add_episode(episode(number) | {"order": [f"go to {number}"] * 5})


def by_row(data, number):
    with data.writer() as writer:
        for at in range(5):
            writer.add({k: v for k, v in row(100 * number + at).items() if not at or k not in ONCE})


def by_batch(data, number):
    with data.writer() as writer:
        for at in range(5):
            writer.add_batch({name: [value] for name, value in row(100 * number + at).items()})


@pytest.mark.parametrize("write", [whole, by_row, by_batch])
def test_the_first_value_settles_the_field(client, write):
    declaring = client.dataset("train", fields=OPEN)
    write(client.dataset("train"), 1)
    assert types(declaring, SETTLED) == SETTLED
    write(declaring, 2)
    whole(client.dataset("train", fields=OPEN), 3)
    check_all(declaring, 15)


def test_a_declaration_waits_through_a_restart_and_beside_running_episodes(store):
    data = store.client.dataset("train")
    data.add_episode({"obs": [0.0, 1.0]}, "old")
    with pytest.raises(Conflict, match="optional=True"):
        store.client.dataset("train", fields={"goal": {"per": "episode"}})
    store.client.dataset("train", fields={"goal": {"per": "episode", "optional": True}})
    data = store.restart().dataset("train")
    with data.writer() as writer:
        writer.add_batch({"obs": [0.0]}, ["early"])
        writer.flush()
        writer.add_batch({"obs": [0.0], "goal": np.arange(9.0)[None]}, ["late"])
        writer.add_batch({"obs": [1.0, 1.0]}, ["early", "late"])
    (batch,) = data.one_pass(3, 2)
    assert batch["sample/set/goal"].tolist() == [[False] * 2, [False] * 2, [True] * 2]
    assert (batch["goal"][2] == np.arange(9)).all() and not batch["goal"][:2].any()


def test_what_is_missing_or_ambiguous_is_refused(client):
    data = client.dataset("train", fields={"goal": {"per": "episode"}})
    with pytest.raises(SchemaError, match="'goal' is declared but missing"):
        data.add_episode({"obs": np.arange(4.0)})
    with pytest.raises(SchemaError, match="declare its shape"):
        data.add_episode({"obs": np.arange(4.0), "goal": np.ones((4, 2))})
    with pytest.raises(SchemaError, match="needs a dict with dtype"):
        client.dataset("train", fields={"latent": {"mutable": True}})
    client.dataset("train").add_episode({"obs": np.arange(4.0), "goal": [1.0, 2, 3, 4]}, "a")
    assert types(data, ["goal"]) == {"goal": ("float32", (4,), "episode")}
    assert data.episode("a")["goal"].tolist() == [1, 2, 3, 4]


def test_tools_that_declare_fields_keep_what_was_declared(tmp_path):
    half, wanted = {"obs": {"dtype": "bfloat16"}}, {"obs": ("bfloat16", (4,), "row")}
    with connect(tmp_path / "store") as client:
        recorded = client.dataset("recorded", fields=half)
        with record(gymnasium.make("CartPole-v1"), recorded) as env:
            env.reset(seed=0)
            env.step(0)
        source = client.dataset("source")
        source.add_episode({"obs": np.ones((3, 4), np.float32), "action": np.ones(3)})
        source.copy_to(copy := client.dataset("copy", fields=half))
        client.dataset("source", fields={"z": {"dtype": "bfloat16", "optional": True}})
        source.derive("z", lambda rows: rows["obs"], progress=False)
        assert types(recorded, half) == types(copy, half) == wanted
        assert types(source, "z")["z"] == wanted["obs"]
        client.dataset("imported", fields=half)
    place = ["--store", str(tmp_path / "store"), "--dataset"]
    assert main(["export", str(tmp_path / "out"), *place, "source"]) == 0
    assert main(["import", str(tmp_path / "out"), *place, "imported"]) == 0
    with connect(tmp_path / "store") as client:
        assert types(client.dataset("imported"), half) == wanted


def test_an_episode_over_plain_http_settles_it(server):
    with connect(server.url) as client:
        data = client.dataset("train", fields={"goal": {"per": "episode"}})
        np.savez(body := io.BytesIO(), obs=np.arange(3.0), goal=np.ones((2, 2), np.int8))
        reply = server.request("POST", "/v1/datasets/train/episodes/a/rows", body.getvalue())
        assert reply.status == 200, reply.body
        assert types(data, ["goal"]) == {"goal": ("int8", (2, 2), "episode")}
