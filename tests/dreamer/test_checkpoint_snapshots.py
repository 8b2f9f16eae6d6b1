"""Snapshots that go with checkpoints, and the forks that resumed runs train on."""

import argparse
import shutil
import threading

import pytest

from replaysvc.cli import main
from replaysvc_client import Dataset, StorageError, connect
from replaysvc_dreamer._report.reporter import Reporter
from replaysvc_dreamer._roles import follow
from replaysvc_dreamer._supervisor import Interruption
from replaysvc_dreamer._train.checkpoint import TrainerCheckpoint, read_checkpoint
from support.server import wait_until

BRIEF = ["--device=cpu", "--batch-size=2", "--length=4", "--set=behavior.horizon=2", "--envs=1"]
TIED = ["--set=replay.snapshots=true", "--set=checkpoint_seconds=0"]
WRITES = ["--set=replay.latents=true", "--set=replay.curious=0.5", "--set=replay.online=true"]


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing them takes longer than these runs do."""
    monkeypatch.setattr("replaysvc_dreamer._report.reporter.draw_curves", lambda *_: None)


@pytest.fixture
def store(server):
    with connect(server.url) as client:
        yield client


@pytest.fixture
def episode(store, moving_bar):
    columns = {name: values for name, values in moving_bar.items() if name != "image"}
    store.dataset("train").add_episode(columns)
    return columns


@pytest.fixture
def train(server):
    def train(log, *options):
        return main(["train", f"--store={server.url}", f"--logdir={log.path}", *BRIEF, *options])

    return train


def snapshots(store, name):
    return [about.name for about in store.dataset(name).snapshots()]


def test_resumes_from_one_checkpoint_see_none_of_its_future(train, store, episode, logs, capsys):
    options = [*TIED, *WRITES, "--deterministic", "--set=accumulate=2", "--precision=float16"]
    store.dataset("train").fork("other")
    store.dataset("train").snapshot("mine")
    assert train(logs("whole"), *options, "--dataset=other", "--updates=5") == 0
    assert train(logs("a"), *options, "--updates=3") == 0
    kept = ["mine", read_checkpoint(logs("a").path).snapshot]
    assert snapshots(store, "train") == kept
    assert capsys.readouterr().out.count("Deleted the superseded snapshot 'train@") == 2

    # The future of a run that was killed: rows, states, visits and priorities.
    assert train(logs("future"), *options, "--seed=1", "--updates=1") == 0
    kept.append(read_checkpoint(logs("future").path).snapshot)
    store.dataset("train").add_episode(episode)
    shutil.copytree(logs("a").path, logs("b").path)
    for number, name in enumerate("ab", 1):
        assert train(logs(name), "--updates=5") == 0
        assert logs(name).state() == logs("whole").state()
        saved = read_checkpoint(logs(name).path)
        assert saved.dataset == f"train.fork-{number}"
        assert snapshots(store, saved.dataset) == [saved.snapshot]
    assert snapshots(store, "train") == kept and store.dataset("train").info().episodes == 2

    # A fork of a fork does not need the first dataset.
    store.delete_dataset("train")
    assert train(logs("a"), "--updates=6") == 0
    assert logs("a").metrics()[-1]["dataset/episodes"] == 1
    assert read_checkpoint(logs("a").path).dataset == "train.fork-3"


@pytest.mark.parametrize(
    ("owner", "step", "saved", "left"),
    [
        (Dataset, "snapshot", 1, [1]),
        (TrainerCheckpoint, "write", 1, [1, 2]),
        (Dataset, "delete_snapshot", 2, [2]),
    ],
    ids=["before the snapshot", "before the checkpoint", "before the deletion"],
)
def test_a_crash_in_a_save_leaves_a_pair(train, store, episode, logs, owner, step, saved, left):
    def fail(*_):
        raise StorageError("the disk has gone")

    def show_then_break(*_):
        patch.setattr(owner, step, fail)

    with pytest.MonkeyPatch.context() as patch:
        # This is the last thing that the first save does.
        patch.setattr(Reporter, "show_reconstruction", show_then_break)
        assert train(logs(), *TIED, "--updates=3") == 1
    assert read_checkpoint(logs().path).snapshot.endswith(f"-{saved}")
    assert train(logs(), "--updates=3") == 0
    assert [int(name.rpartition("-")[2]) for name in snapshots(store, "train")] == left
    assert read_checkpoint(logs().path).dataset == "train.fork-1"


def test_a_resume_that_cannot_fork_says_how_to_go_on(train, store, episode, logs, capsys):
    assert train(logs(), *TIED, "--updates=1") == 0
    assert train(logs(), "--updates=2") == 0
    assert train(logs(), "--updates=3", "--dataset=other") == 1
    assert "of the run on dataset 'train': give that as --dataset" in capsys.readouterr().err
    fork = store.dataset("train.fork-1")
    fork.delete_snapshot(read_checkpoint(logs().path).snapshot)
    assert train(logs(), "--updates=3") == 1
    assert "set replay.snapshots=false to resume on 'train.fork-1'" in capsys.readouterr().err

    fork.add_episode(episode)
    assert train(logs(), "--updates=3", "--set=replay.snapshots=false") == 0
    assert logs().metrics()[-1]["dataset/episodes"] == 2
    assert [info.name for info in store.datasets()] == ["train", "train.fork-1"]


def test_a_deterministic_run_collects_on_the_fork(train, store, logs, echo):
    options = [f"--task={echo}", "--deterministic", "--set=env.image_size=8", *TIED, *WRITES]
    options += ["--set=replay.prefill=10", "--set=replay.pretrain=1", "--set=replay.ratio=4"]
    assert train(logs(), *options, "--set=evaluation.episodes=1", "--updates=2") == 0
    assert train(logs(), "--updates=4") == 0
    steps = {info.name: info.total_steps for info in store.datasets()}
    assert steps == {"train": 12, "train.fork-1": 16, "train-eval": 4 * 5}
    assert logs().metrics("eval/return")[-1]["update"] == 4


def test_an_actor_that_waits_for_a_dead_learner_moves_to_the_fork(
    train, store, logs, monkeypatch, capsys
):
    def die(*_):
        raise StorageError("the disk has gone")

    flags = argparse.Namespace(role="actor", dataset="train", index=0, device=None, threads=1)
    actor = threading.Thread(target=follow, args=(flags, [], store, Interruption()), daemon=True)
    actor.start()
    options = ["--role=learner", "--task=gym:CartPole-v1", *WRITES, "--set=replay.snapshots=true"]
    options += ["--set=replay.prefill=20", "--set=replay.pretrain=1", "--set=replay.ratio=1"]
    options += ["--set=replay.tolerance_updates=1", "--set=evaluation.every=3"]
    with monkeypatch.context() as patch:
        patch.setattr(Reporter, "predict", die)
        assert train(logs(), *options, "--updates=0") == 1
    home = store.dataset("train")
    wait_until(lambda: (limiter := home.info().limiter)["lead"] >= limiter["tolerance"])
    (snapshot,) = home.snapshots()

    # More updates than the tolerance allows without new steps.
    assert train(logs(), "--updates=7") == 0
    actor.join(60)
    assert not actor.is_alive()
    assert "Posting gym:CartPole-v1 to dataset 'train.fork-1'" in capsys.readouterr().out
    fork = store.dataset("train.fork-1")
    assert fork.info().steps > snapshot.steps
    earlier = {episode.id for episode in home.episodes()}
    shared = {e.id: e.rows for e in fork.episodes() if e.id in earlier}
    assert shared == {e.id: e.rows for e in store.dataset(f"train@{snapshot.name}").episodes()}
