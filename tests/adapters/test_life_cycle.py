"""New runs, names, saving, loading and resetting, which are the same for all six adapters.

Each adapter is given episodes whose observations are all one number, and asked for what it holds.
"""

import copy
import pickle
import socket
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from replaysvc_client import Conflict, NotFound, dreamerv3, r2dreamer, sb3, tdmpc2, torchrl
from replaysvc_client._adapters import Connection

pytestmark = pytest.mark.filterwarnings("ignore")
SPACE, ROWS, DRAWS = spaces.Box(-64, 64, (1,)), 4, 400
SIZES = {"batch_size": DRAWS, "batch_length": 1, "horizon": 1, "device": "cpu"}


def rows(number):
    return [
        {"obs": np.float32([number]), "action": np.float32([0]), "reward": np.float32(0)}
        | {"is_first": row == 0, "is_last": row == ROWS - 1, "is_terminal": False}
        for row in range(ROWS)
    ]


def transitions(before, after, done):
    obs, after, done = (torch.as_tensor(column).reshape(-1, 1) for column in (before, after, done))
    arrived = {
        "obs": after,
        "reward": after,
        "done": done,
        "terminated": done,
        "truncated": done & False,
    }
    return TensorDict({"obs": obs, "action": -obs, "next": arrived}, len(obs))


class Sb3:
    def make(self, config, **run):
        return sb3.ReplayBuffer(100, SPACE, SPACE, "cpu", **run)

    def add(self, buffer, number):
        for row in rows(number)[1:]:
            buffer.add(row["obs"], row["obs"], row["action"], [0], [row["is_last"]], [{}])

    def draw(self, buffer):
        return buffer.sample(DRAWS).observations


class TorchRl:
    def make(self, config, **run):
        return torchrl.ReplayBuffer(batch_size=DRAWS, **run)

    def add(self, buffer, number):
        buffer.extend(transitions(*[[float(number)] * 3] * 2, [False, False, True]))

    def draw(self, buffer):
        return buffer.sample()["obs"]


class Tdmpc2:
    def make(self, config, **run):
        return tdmpc2.Buffer(config, device="cpu", **run)

    def add(self, buffer, number):
        obs = torch.full((ROWS, 1), float(number))
        buffer.add(TensorDict({"obs": obs, "action": obs, "reward": obs[:, 0]}, ROWS))

    def draw(self, buffer):
        return buffer.sample()[0]


class R2dreamer:
    def make(self, config, **run):
        return r2dreamer.Buffer(config, **run)

    def add(self, buffer, number):
        for row in rows(number):
            row |= {"stoch": row["obs"], "deter": row["obs"]}
            buffer.add_transition(TensorDict({k: np.array([v]) for k, v in row.items()}, 1))

    def draw(self, buffer):
        buffer._connection.flush()
        return buffer.sample()[0]["obs"]


class DreamerV3:
    def make(self, config, **run):
        return dreamerv3.Replay(2, **run)

    def add(self, buffer, number):
        for row in rows(number):
            buffer.add(row)

    def draw(self, buffer):
        buffer._connection.flush()
        return [buffer.sample(DRAWS, "report")["obs"]]


class DreamerV3Torch:
    """Its `name` is only how a dataset's name starts, so no two runs can share one."""

    def __init__(self, project, folder):
        self._project, self._folders = project, (folder / str(n) for n in range(99))

    def make(self, config, **run):
        # Earlier runs go on, as they would in other processes.
        self._project._hooks = None
        started = self._project.start(next(self._folders), **run)
        self._project.replay.parts = self._project.tools, started
        return self._project.replay

    def add(self, buffer, number):
        tools, run = buffer.parts
        for row in rows(number):
            tools.add_to_cache(run.train_eps, str(number), row)
        tools.save_episodes(run.traindir, {str(number): run.train_eps[str(number)]})

    def draw(self, buffer):
        tools, run = buffer.parts
        return next(tools.from_generator(tools.sample_episodes(run.train_eps, 2), DRAWS))["obs"]


SHARING_NAMES = [Sb3, TorchRl, Tdmpc2, R2dreamer, DreamerV3]


@pytest.fixture
def trainer(request, server, project, tmp_path):
    kind, made = request.param, []
    driver = kind(project, tmp_path) if kind is DreamerV3Torch else kind()
    config = SimpleNamespace(
        seed=3, logdir="/runs/3", max_size=99, buffer_size=99, steps=99, **SIZES
    )
    yield SimpleNamespace(
        make=lambda **run: made.append(driver.make(config, store=server.url, **run)) or made[-1],
        add=lambda buffer, *numbers: [driver.add(buffer, number) for number in numbers],
        held=lambda buffer: set(np.unique(driver.draw(buffer)).tolist()),
    )
    for buffer in made:
        buffer.close()


def stored(data):
    return {data.episode(episode.id)["obs"].flat[0] for episode in data.episodes()}


@pytest.mark.parametrize("trainer", [*SHARING_NAMES, DreamerV3Torch], indirect=True)
def test_a_run_is_named_saved_loaded_and_reset(trainer, client, server, caplog):
    run = trainer.make(keep_checkpoints=2)
    trainer.add(run, 1)
    about, name = client.dataset(run.name).info().about, run.name
    assert (about["seed"], about["logdir"], about["host"]) == (3, "/runs/3", socket.gethostname())
    assert sum(name in line and server.url in line for line in caplog.messages) == 1
    states = []
    for number in (2, 3, 4):
        states.append(run.state_dict())
        trainer.add(run, number)
    assert len(client.dataset(name).snapshots()) == 2

    early, late = trainer.make(), trainer.make()
    with pytest.raises(NotFound, match="keep_checkpoints"):
        early.load_state_dict(states[0])
    early.load_state_dict(states[1])
    late.load_state_dict(states[2])
    trainer.add(early, 5)
    assert [trainer.held(each) for each in (early, late, run)] == [
        {1, 2, 5},
        {1, 2, 3},
        {1, 2, 3, 4},
    ]

    run.load_state_dict(states[1])
    assert trainer.held(run) == stored(client.dataset(run.name)) == {1, 2}
    versions = [name, *(f"{name}@{each.name}" for each in client.dataset(name).snapshots())]
    assert {1, 2, 3, 4} in [stored(client.dataset(each)) for each in versions]
    run.reset()
    trainer.add(run, 6)
    assert trainer.held(run) == {6}
    run.load_state_dict(states[2])
    assert trainer.held(run) == {1, 2, 3}


@pytest.mark.parametrize("trainer", SHARING_NAMES, indirect=True)
def test_a_name_that_has_rows_is_added_to_only_when_resumed(trainer, client):
    first = trainer.make(name="run")
    trainer.add(first, 1)
    state = first.state_dict()
    second = trainer.make(name="run")
    with pytest.raises(Conflict, match="resume=True"):
        trainer.add(second, 2)
    assert trainer.held(second) == {1}
    resumed = trainer.make(name="run", resume=True)
    trainer.add(resumed, 3)
    assert trainer.held(resumed) == {1, 3}
    resumed.load_state_dict(state)
    trainer.add(first, 4)
    first.close()
    assert (resumed.name, stored(client.dataset("run"))) == ("run", {1, 4})


def test_of_two_runs_that_take_one_name_at_once_only_one_goes_on(server):
    one, other = (Connection("test", 9, store=server.url, name="run") for _ in range(2))
    for writer in (one.writer(), other.writer()):
        writer.add({"obs": 1})
    with pytest.raises(Conflict, match="just been taken"):
        one.wrote(1)
    other.wrote(1)
    for connection in (one, other):
        connection.close()


class Sb3Pair:
    def __init__(self, url):
        self.buffers = [
            kind(24, SPACE, SPACE, "cpu", 2, **options)
            for kind, options in ((sb3.ReplayBuffer, {"store": url}), (buffers.ReplayBuffer, {}))
        ]

    def add(self, buffer, obs, after, done):
        for step in zip(obs[..., None], after[..., None], obs / 4096, after, done, strict=True):
            buffer.add(*step, [{}, {}])

    def save(self, buffer):
        return pickle.dumps(buffer)

    def load(self, buffer, saved):
        getattr(buffer, "close", list)()
        return pickle.loads(saved)

    def reset(self, buffer):
        buffer.reset()

    def held(self, buffer):
        if not buffer.size():
            return 0
        cells = torch.cat(buffer.sample(1000)[:5], 1)
        return buffer.size(), buffer.pos, buffer.full, cells.unique(dim=0).tolist()


class TorchRlPair:
    def __init__(self, url):
        stock = TensorDictReplayBuffer(storage=LazyTensorStorage(24))
        self.buffers = [torchrl.ReplayBuffer(url, max_size=24), stock]

    def add(self, buffer, obs, after, done):
        buffer.extend(transitions(obs[:, 0], after[:, 0], done[:, 0]))

    def save(self, buffer):
        return copy.deepcopy(buffer.state_dict())

    def load(self, buffer, saved):
        buffer.load_state_dict(copy.deepcopy(saved))
        return buffer

    def reset(self, buffer):
        buffer.empty()

    def held(self, buffer):
        if not len(buffer):
            return 0
        values = buffer[:].exclude("index").flatten_keys()
        return sorted(torch.cat([values[key] for key in sorted(values.keys())], 1).tolist())


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 12))]
)
@pytest.mark.parametrize("kind", [Sb3Pair, TorchRlPair])
def test_any_adds_saves_loads_and_resets_leave_what_the_stock_buffer_holds(server, kind, seed):
    random, pair, saves, tick = np.random.default_rng(seed), kind(server.url), [], 0
    np.random.seed(seed)
    moves = random.choice(["add", "save", "load", "reset"], 30, p=[0.5, 0.2, 0.2, 0.1])
    for move in ["add", "save", *moves]:
        if move == "add":
            count = random.integers(1, 9)
            obs = (tick + np.arange(count)[:, None] + [0, 1000]).astype(np.float32)
            done, tick = random.random(obs.shape) < 0.2, tick + count + random.integers(2)
            for buffer in pair.buffers:
                pair.add(buffer, obs, obs + 1, done)
        elif move == "save":
            saves.append([pair.save(buffer) for buffer in pair.buffers])
        elif move == "load":
            pair.buffers = list(map(pair.load, pair.buffers, saves[random.integers(len(saves))]))
        else:
            for buffer in pair.buffers:
                pair.reset(buffer)
        ours, theirs = map(pair.held, pair.buffers)
        assert ours == theirs, move
    pair.buffers[0].close()
