"""`replaysvc train`, in this process."""

import io
import json
import sys
from contextlib import closing

import numpy as np
import PIL.Image
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import replaysvc
from replaysvc.cli import main
from replaysvc_client import connect
from replaysvc_dreamer._config.schema import EnvConfig
from replaysvc_dreamer._envs.environment import Environment
from replaysvc_dreamer._report.logdir import Logdir
from support.server import Server

BRIEF = ["--device=cpu", "--batch-size=4", "--length=8", "--set=behavior.horizon=3"]
FROZEN = ["--role=learner", "--set=replay.prefill=1", "--set=replay.ratio=0"]


@pytest.fixture
def train(tmp_path):
    def train(log, *options, store="store"):
        return main(
            ["train", f"--store={tmp_path / store}", f"--logdir={log.path}", *BRIEF, *options]
        )

    return train


@pytest.fixture
def fill(tmp_path):
    def fill(episode):
        with replaysvc.open(tmp_path / "store") as client:
            client.dataset("train").add_episode(episode)

    return fill


def test_without_a_task_a_world_model_learns(train, fill, moving_bar, logs, capsys):
    fill(moving_bar)
    log = logs()
    assert train(log, "--updates=50", "--log-every=20", "--set=world_optimizer.rate=5e-3") == 0

    first, *_, last = metrics = log.metrics()
    assert {1, 20, 40, 50} <= {line["update"] for line in metrics}
    assert last["dataset/steps"] == 15 and "loss/actor" not in last
    for term in ("image", "position", "reward"):
        assert last[f"loss/{term}"] < first[f"loss/{term}"] / 2
    assert f"loss {last['loss']:.2f}" in capsys.readouterr().out
    assert yaml.safe_load((log.path / "config.yaml").read_text())["length"] == 8
    assert set(json.loads((log.path / "run.json").read_text())["git"]) == {
        "replaysvc",
        "working_directory",
    }
    with PIL.Image.open(log.path / "reconstruction.png") as picture:
        real, decoded = np.split(np.asarray(picture)[-256:], 2)
    assert np.unique(real.reshape(-1, 3), axis=0).tolist() == [[0, 0, 200], [255, 0, 0]]
    assert 0 < np.abs(decoded - real.astype(float)).mean() < 40


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_resumed_run_ends_as_an_unbroken_one(train, fill, moving_bar, logs, precision):
    fill({name: values for name, values in moving_bar.items() if name != "image"})
    options = [*FROZEN, f"--precision={precision}", "--set=accumulate=2", "--log-every=1"]
    options += ["--set=replay.pretrain=4", "--set=world_optimizer.warmup_updates=20"]
    whole, broken = logs("whole"), logs("broken")
    assert train(whole, *options, "--updates=12") == 0
    assert train(broken, *options, "--updates=9") == 0
    assert broken.state() != whole.state()
    with (broken.path / "metrics.jsonl").open("a") as file:
        file.write('{"update": 10, "loss": 0.0}\n{"upd')  # as a kill after the checkpoint leaves it

    assert train(broken, "--role=learner", "--updates=12") == 0
    assert broken.state() == whole.state()
    assert [line["loss"] for line in broken.metrics()] == [line["loss"] for line in whole.metrics()]


def test_a_deterministic_agent_repeats_itself_and_logs_everything(train, logs, echo, tmp_path):
    config = tmp_path / "echo.yaml"
    config.write_text(
        f"task: {echo}\ndeterministic: true\nupdates: 12\nenvs: 2\npublish_every: 3\nlog_every: 6\n"
        "env: {image_size: 16}\nreplay: {prefill: 20, pretrain: 2, ratio: 8}\n"
        "evaluation: {episodes: 2, every: 6}\n"
    )
    runs = {"a": [], "b": [], "c": ["--seed=1", "--set=evaluation.render=true"]}
    for name, options in runs.items():
        assert train(logs(name), f"--config={config}", *options, store=f"store-{name}") == 0
    assert logs("a").state() == logs("b").state() != logs("c").state()

    with replaysvc.open(tmp_path / "store-a") as client:
        assert client.dataset("train").info().total_steps == 20 + 10 * 32 // 8
        episodes = list(client.dataset("train-eval").episodes())
    assert [episode.tags["update"] for episode in episodes] == [0, 0, 6, 6, 12, 12]
    last = logs("a").metrics("eval/return")[-1]
    assert last["eval/return"] == np.mean([episode.score for episode in episodes[-2:]])
    assert (last["update"], last["eval/length"]) == (12, 5)
    assert logs("a").metrics()[-1]["train/log_steps"] == 5

    for name, side in (("a", 16), ("c", 128)):
        board = EventAccumulator(str(logs(name).path)).Reload()
        wanted = {"loss/actor", "grad_norm/critic", "train/return", "train/length", "eval/return"}
        wanted |= {"dataset/steps", "speed/updates_per_second", "speed/data_wait_share"}
        assert wanted <= set(board.Tags()["scalars"])
        for tag, size in (("evaluation", (side, side)), ("prediction", (6 * 16, 3 * 16))):
            gif = board.Images(f"video/{tag}")[-1].encoded_image_string
            with PIL.Image.open(io.BytesIO(gif)) as video:
                assert video.size == size and video.n_frames > 1
    with PIL.Image.open(logs("a").path / "curves.png") as curves:
        assert curves.width > 2 * curves.height

    # A run also resumes on a store that has lost its data.
    assert train(logs("b"), "--updates=13", store="empty") == 0
    assert logs("b").metrics("eval/return")[-1]["update"] == 13


def test_a_new_run_on_episodes_that_are_too_short_collects_a_chain(train, logs, echo, tmp_path):
    with (
        closing(Environment(echo, EnvConfig())) as env,
        replaysvc.open(tmp_path / "store") as store,
    ):
        rows = [env.reset(), *(env.step(env.random_action()) for _ in range(5))]
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        for _ in range(20):
            store.dataset("train", fields=env.fields).add_episode(columns)
    options = [f"--task={echo}", "--deterministic", "--envs=1", "--set=replay.prefill=1"]
    assert train(logs(), *options, "--updates=1", "--set=evaluation.episodes=0") == 0
    assert logs().metrics()[-1]["steps"] == 100 + 9


def test_on_shards_a_run_has_chains_and_keeps_its_ratio(server, logs, tmp_path):
    options = ["--task=gym:CartPole-v1", "--updates=60", "--set=evaluation.episodes=0"]
    options += ["--set=replay.ratio=4", "--set=replay.prefill=100", "--envs=2"]
    with Server(tmp_path / "second") as second:
        store = f"--store={server.url},{second.url}"
        assert main(["train", store, f"--logdir={logs().path}", *BRIEF, *options]) == 0
        with connect(second.url) as client:
            assert any(episode.follows for episode in client.dataset("train").episodes())
            client.delete_dataset("train")
    # An update of 32 rows is worth 8 steps, and the tolerance is 16 updates.
    assert logs().metrics()[-1]["steps"] == pytest.approx(100 + 60 * 8, abs=24 * 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "loss/reward is not finite; the batch holds NaN or infinity in 'reward'"),
        (["--device=abacus"], "cannot use device 'abacus'"),
        (["--device=meta"], "cannot use device 'meta'"),
        (["--updates=1.5"], "updates: expected an integer of at least 0"),
        (["--set=model.hiden=3"], "the nearest is 'model.hidden'"),
        (["--config=missing.yaml"], "missing.yaml"),
        (["--steps=5"], "needs a --task"),
        (
            ["--preset=size1m", "--seconds=5", "--set=world_optimizer.schedule=cosine"],
            "needs updates or",
        ),
        (["--task=gym:Nothing-v0", "--deterministic"], "cannot make 'gym:Nothing-v0'"),
        (["--task=gym:CartPole-v1", "--deterministic"], "the stored rows lack it"),
        (["--set=replay.recent=0.6", "--set=replay.curious=0.6"], "their sum is at most 1"),
        (
            ["--task=gym:CartPole-v1", "--deterministic", "--set=replay.valid_fraction=0.1"],
            "held out by their ids, which are random",
        ),
        (["--role=actor"], "run `replaysvc serve`"),
    ],
)
def test_a_failure_is_one_line(train, fill, moving_bar, logs, capsys, options, message):
    fill(moving_bar | {"reward": np.full(16, np.nan)})
    assert train(logs(), *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_log_folder_that_cannot_be_resumed_is_left_alone(train, fill, moving_bar, logs, capsys):
    fill(moving_bar)
    log = logs()
    assert train(log, "--updates=1") == 0
    before = {path.name: path.read_bytes() for path in log.path.iterdir()}

    def refusal(*options):
        assert train(log, "--updates=2", *options) == 1
        return capsys.readouterr().err

    assert "model.hidden = 64, which cannot become 8" in refusal("--set=model.hidden=8")
    assert "another --role" in refusal(*FROZEN)
    with Logdir(log.path):
        assert "another learner is using" in refusal()
    assert {path.name: path.read_bytes() for path in log.path.iterdir()} == before
    (log.path / "checkpoint.npz").write_bytes(before["checkpoint.npz"][:1000])
    assert "cannot resume from" in refusal()

    (log.path / "checkpoint.npz").unlink()
    assert train(log, "--updates=1") == 0
    assert (log.path / "previous-1/metrics.jsonl").read_bytes() == before["metrics.jsonl"]


@pytest.mark.parametrize("arguments", [["demo"], ["train", "--store", "s", "--logdir", "l"]])
def test_a_missing_extra_names_its_install_command(monkeypatch, capsys, tmp_path, arguments):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert main(arguments) == 1
    assert 'pip install ".[train]"' in capsys.readouterr().err
