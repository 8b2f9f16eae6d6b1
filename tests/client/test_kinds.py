"""Fields of an episode, rows of any length and bfloat16, on each way in and out."""

import io
import itertools

import gymnasium
import numpy as np
import pytest
import torch
import zarr
from gymnasium import spaces

import replaysvc
from replaysvc.cli import main
from replaysvc_client import Conflict, InvalidInput, Mixture, SchemaError, TooLarge, connect
from replaysvc_client.gym import record
from replaysvc_client.torch import BatchStream, TransitionStream, Windows
from replaysvc_client.transitions import stream_transitions
from support.cells import assert_same
from support.kinds import FIELDS, ONCE, check, check_all, episode, rounded, row
from support.pages import code_blocks
from support.server import Server

pytestmark = pytest.mark.laws


@pytest.fixture
def data(client):
    return client.dataset("train", fields=FIELDS)


def test_each_way_in_gives_the_same_rows(client, data):
    data.add_episode(episode(0), "whole")
    data.add_episode(episode(1, 8), aligned="action")
    with data.writer() as writer:
        for n in (*range(200, 206), *range(300, 303)):
            writer.add(
                {k: v for k, v in row(n).items() if k not in ONCE or n % 100 in (0, 4)}
                | {"is_first": n % 100 == 0}
            )
            writer.flush()
        for at in range(4):
            rows = [row(first + at) for first in (400, 500, 600)]
            writer.add_batch(
                {k: [r[k] for r in rows] for k in rows[0] if not at or k not in ONCE}, "abc"
            )
        for at in range(3):
            before, after = (
                {k: [row(e + n)[k] for e in (700, 800)] for k in FIELDS} for n in (at, at + 1)
            )
            writer.add_transitions(
                before, [1, 1], [1.0, 1.0], after, [False] * 2, [False] * 2, envs="de"
            )
    assert data.info().episodes == 9
    check_all(data, 42)
    kept = data.snapshot("sealed")
    data.copy_to(copy := client.dataset("copy"))
    assert data.copy_to(copy) == 0
    for each in (data, kept, copy):
        check_all(each, 42)
        check(each.sample(8, 6))
    whole = data.episode("whole")
    assert (whole["goal"].shape, whole["task"].shape, whole["order"]) == ((5, 8), (), "go to 0")
    assert (whole["points"].shape, whole["sample/size/points"].tolist()) == (
        (5, 4, 3),
        [0, 1, 2, 3, 4],
    )
    data.add_episode(whole, "whole")
    data.add_episode(whole, "again")
    check_all(data, 47)


def test_streams_pad_each_batch_by_itself(client, data):
    for number in range(4):
        data.add_episode(episode(number, 9))
    with data.stream(2, 2, seed=0) as stream:
        for _ in range(30):
            check(batch := next(stream))
            assert batch["points"].shape[2] == batch["sample/size/points"].max()
    batch = data.sample(3, 4, pad_to={"points": 10}, offsets={"goal": [0], "points": [1, 3]})
    assert (batch["goal"].shape, batch["points"].shape) == ((3, 1, 5, 8), (3, 2, 10, 3))
    assert (batch["sample/size/points"] == batch["n"][:, [1, 3]] % 7).all()
    with pytest.raises(SchemaError, match="has a row of 6, and pad_to is 5"):
        data.sample(50, 4, pad_to={"points": 5})
    with pytest.raises(InvalidInput, match="pad_to names 'goal'"):
        data.sample(1, 1, pad_to={"goal": 5})
    other = client.dataset("other", fields=FIELDS | {"goal": {"dtype": "uint8", "shape": [5, 8]}})
    other.add_episode(episode(5) | {"goal": [row(500)["goal"]] * 5})
    check(Mixture({data: 1, other: 1}).sample(6, 3))
    with stream_transitions(data, 20, obs=["n", "points"], fields=["words"]) as stream:
        batch = next(stream)
    assert (batch["sample/size/next_obs/points"] == (batch["obs"]["n"] + 1) % 7).all()
    assert (batch["next_obs"]["points"].any(-1).sum(1) == batch["next_obs"]["n"] % 7).all()
    assert (batch["sample/size/words"] == batch["obs"]["n"] // 100).all()


def test_torch_classes_give_bfloat16(client, data):
    data.add_episode(episode(1) | {"small": torch.tensor(np.array(episode(1)["small"])).bfloat16()})
    with (
        BatchStream(data, 2, 3) as stream,
        TransitionStream(data, 2, obs="large", fields=["small"]) as steps,
    ):
        for batch in next(iter(stream)), Windows(data, 2)[0]:
            assert {n for n, v in batch.items() if getattr(v, "dtype", 0) is torch.bfloat16} == {
                "small",
                "large",
                "words",
            }
        assert torch.equal(batch["large"][0], torch.tensor(row(100)["large"]).bfloat16())
        assert {n for n, v in next(iter(steps)).items() if v.dtype is torch.bfloat16} == {
            "obs",
            "next_obs",
            "small",
        }
    client.dataset(
        "train", fields={"late": {"dtype": torch.bfloat16, "shape": [3], "mutable": True}}
    )
    values = np.float32([[np.nan, -np.inf, 1 + 2**-8], [1 + 3 * 2**-8, 1e-40, -0.3]])
    data.update(data.episodes()[0].step_id + np.arange(2), fields={"late": values})
    data.flush()
    np.testing.assert_array_equal(data.episode(data.episodes()[0])["late"][:2], rounded(values))
    assert (
        data.statistics()["small"].max.tolist()
        == rounded(np.array(episode(1)["small"])).max(0).tolist()
    )
    assert (
        data.statistics(lifetime=True)["small"].max.tolist()
        == data.statistics()["small"].max.tolist()
    )


def test_an_episodes_value_outlasts_its_first_rows(client):
    data = client.dataset("train", fields=FIELDS, max_steps=6, erase="rows")
    with data.writer() as writer:
        for n in range(300, 330):
            writer.add({k: v for k, v in row(n).items() if k not in ONCE or n == 300})
            writer.flush()
    assert data.episodes()[0].first_row > 0
    check_all(data.snapshot("sealed"), data.info().rows)


@pytest.mark.one_store
def test_wrong_values_are_refused_and_cost_no_right_one(client, data):
    with data.writer() as writer:
        with pytest.raises(SchemaError, match="'goal' is missing from an episode's first row"):
            writer.add({k: v for k, v in row(100).items() if k != "goal"})
        writer.add(row(100))
        for wrong, words in (
            ({"goal": row(200)["goal"]}, "cannot differ"),
            ({"order": "stop"}, "cannot differ"),
            ({"points": np.ones((2, 4))}, r"expected float32 \[None, 3\]"),
            ({"points": 1.0}, r"\[None, 3\]"),
            ({"small": [3.4e38, 0]}, "bfloat16, which cannot hold"),
            ({"small": [257, 0]}, "bfloat16, which cannot hold"),
        ):
            with pytest.raises(SchemaError, match=words):
                writer.add(row(101) | wrong)
        writer.add(row(101))
    data.add_episode(episode(2), "two")
    with pytest.raises(Conflict, match="'goal'"):
        data.add_episode(episode(2) | {"goal": row(0)["goal"]}, "two")
    with pytest.raises(SchemaError, match="cannot differ"):
        data.add_episode(episode(3) | {"task": [3, 3, 3, 4, 3]})
    check_all(data, 7)
    with pytest.raises(SchemaError, match=r"declare it with a shape such as \[None, 3\]"):
        client.dataset("bare").add_episode({"points": episode(0)["points"]})
    for name, spec in (
        ("a", {"dtype": "float32", "shape": [3, None]}),
        ("a", {"dtype": "float32", "shape": [None], "mutable": True}),
        ("a", {"dtype": "str", "shape": [None]}),
        ("a", {"codec": "jpeg", "per": "episode"}),
        ("a", {"dtype": "float32", "per": "step"}),
        ("action", {"dtype": "float32", "per": "episode"}),
        ("reward", {"dtype": "bfloat16"}),
    ):
        with pytest.raises(SchemaError):
            client.dataset("bare", fields={name: spec})


@pytest.mark.one_store
def test_over_http_and_past_the_limit_of_a_read(tmp_path):
    with Server(tmp_path, "--max-batch-bytes", "200000") as server, connect(server.url) as client:
        url = "/v1/datasets/train"
        declared = server.request("PUT", url, {"fields": FIELDS}).json()["fields"]
        assert (declared["words"]["dtype"], declared["words"]["shape"]) == ("bfloat16", [None])
        for n in range(100, 109):
            given = {
                k: np.asarray(v).tolist() for k, v in row(n).items() if k not in ONCE or n == 100
            }
            assert server.request("POST", f"{url}/episodes/a/rows", {"rows": [given]}).status == 200
        changed = server.request("POST", f"{url}/episodes/a/rows", {"rows": [given | {"task": 7}]})
        assert "cannot differ" in changed.message
        file = server.request("GET", f"{url}/episodes/a/rows?format=npz").body
        assert np.load(io.BytesIO(file))["goal"].shape == (5, 8)
        assert server.request("POST", f"{url}/episodes/b/rows", file).status == 200
        check_all(client.dataset("train"), 18)
        batch = server.request("POST", f"{url}/sample?format=json", {"batch_size": 1, "length": 2})
        check({name: np.array(values) for name, values in batch.json().items()})

        long = client.dataset("long", fields={name: FIELDS[name] for name in ("points", "goal")})
        clouds = [np.full((count, 3), count, np.float32) for count in range(0, 3000, 100)]
        long.add_episode({"points": clouds, "goal": row(0)["goal"]}, "a")
        back = long.episode("a")
        assert (back["points"].shape, back["goal"].shape) == ((30, 2900, 3), (5, 8))
        assert (back["points"].sum((1, 2)) == [cloud.sum() for cloud in clouds]).all()
        with pytest.raises(TooLarge):
            long.sample(4, 30)


def test_what_is_on_disk(store):
    data, chance = store.client.dataset("train", fields=FIELDS), np.random.default_rng(0)
    data.add_episode(episode(3, 9))
    goals = store.client.dataset(
        "goals", fields={"goal": {"dtype": "uint8", "shape": [64, 64, 3], "per": "episode"}}
    )
    with goals.writer() as writer:
        for n in range(300):
            writer.add({"n": n} | ({} if n else {"goal": chance.integers(256, size=(64, 64, 3))}))
            if n % 30 == 0:
                writer.flush()
    client = store.restart()
    assert client.dataset("goals").info().stored_bytes < 2 * 64 * 64 * 3
    check_all(client.dataset("train"), 9)
    recipe = {}
    exec(code_blocks("docs/reference/format.md", "python")[0], recipe)
    (found,) = recipe["read_dataset"](store.directory / "datasets" / "train").values()
    for at, (name, spec) in itertools.product(range(9), FIELDS.items()):
        wanted = row(300 + at)[name]
        np.testing.assert_array_equal(
            found[name][at], rounded(wanted) if spec["dtype"] == "bfloat16" else wanted
        )
    (path,) = store.directory.glob("datasets/train/segments/*")
    assert {zarr.open_array(path / "data" / n).dtype.name for n in ("small", "large")} == {"uint16"}


@pytest.mark.parametrize("kind", ["npz", "zarr", "minari", "lerobot"])
def test_an_export_comes_back_as_it_was(tmp_path, kind):
    with replaysvc.open(tmp_path / "store") as client:
        data = client.dataset("train", fields=FIELDS)
        for number in range(3):
            data.add_episode(episode(number, 4 + number), f"e{number}")
        data.view(episodes=["e1"]).derive("twice", lambda rows: 2 * rows["n"], ["n"])
    for command, name in ("export", "train"), ("import", "back"):
        options = ["--format", kind, *["--fps", "10"] * (kind == "lerobot")] * (command == "export")
        assert (
            main(
                [
                    command,
                    f"{tmp_path}/out",
                    "--store",
                    f"{tmp_path}/store",
                    "--dataset",
                    name,
                    *options,
                ]
            )
            == 0
        )
    with replaysvc.open(tmp_path / "store") as client:
        data, back = client.dataset("train"), client.dataset("back")
        assert back.info().fields == data.info().fields
        check_all(back, 15)
        for summary in data.episodes():
            assert_same(back.episode(summary), data.episode(summary))


class Crowd(gymnasium.Env):
    """Its observations are drawn from its space, and kept."""

    action_space = spaces.Discrete(2)

    def __init__(self, stack):
        people = spaces.Dict(at=spaces.Box(-1, 1, (2,)), kind=spaces.Discrete(3, start=1))
        self.observation_space = spaces.Dict(people=spaces.Sequence(people, stack=stack, seed=0))
        self.stack, self.played = stack, []

    def observe(self):
        seen = self.observation_space.sample(
            {"people": (int(self.np_random.integers(self.stack, 4)), None)}
        )
        people = seen["people"]
        self.played[-1].append([*people["kind"]] if self.stack else [p["kind"] for p in people])
        return seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.played.append([])
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 1.0, len(self.played[-1]) == 4, False, {}


@pytest.mark.one_store
@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_record_takes_sequences(store, stack, mode):
    data, crowds = store.client.dataset("train"), [Crowd(stack) for _ in range(2 if mode else 1)]
    makers = [lambda crowd=crowd: crowd for crowd in crowds]
    env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode) if mode else crowds[0]
    env = record(env, data)
    env.reset(seed=0)
    for _ in range(7 if mode else 3):
        env.step(env.action_space.sample())
    env.close()
    stored = []
    for summary in data.episodes():
        rows = data.episode(summary)
        assert rows["people/at"].shape[2:] == (2,)
        sizes = rows["sample/size/people/kind"]
        stored.append(
            [[*(kinds[:size] + 1)] for kinds, size in zip(rows["people/kind"], sizes, strict=True)]
        )
    assert sorted(stored) == sorted(rows for crowd in crowds for rows in crowd.played if rows[1:])
