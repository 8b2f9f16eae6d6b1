"""Training runs that stream from a store, and `replaysvc train`."""

import dataclasses
import json
import signal
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import PIL.Image
import pytest
import torch

import replaysvc
from replaysvc.cli import main
from replaysvc_client import connect
from replaysvc_dreamer.config import PRESETS
from replaysvc_dreamer.training import train

CPU = torch.device("cpu")
BRIEF = dataclasses.replace(PRESETS["tiny"], batch_size=4, length=4, steps=3)


def moving_bar(rows=16):
    """An episode in which a red bar crosses a blue 16 x 16 image."""
    image = np.zeros((rows, 16, 16, 3), np.uint8)
    image[..., 2] = 200
    image[np.arange(rows), :, np.arange(rows)] = (255, 0, 0)
    return {
        "image": image,
        "position": np.arange(rows, dtype=np.float32),
        "action": np.ones(rows, np.int64),
        "reward": np.ones(rows, np.float32),
        "is_terminal": np.arange(rows) == rows - 1,
    }


def read_metrics(logdir):
    return [json.loads(line) for line in (logdir / "metrics.jsonl").read_text().splitlines()]


def read_weights(logdir):
    with np.load(logdir / "model.npz", allow_pickle=False) as file:
        return np.concatenate([file[name].ravel() for name in file])


def test_losses_fall_and_the_picture_shows_real_above_reconstructed(client, tmp_path, capsys):
    data = client.dataset("bar")
    data.add_episode(moving_bar())
    config = dataclasses.replace(BRIEF, steps=50, log_every=20, learning_rate=5e-3)
    first, last = train(data, config, CPU, tmp_path / "logs")

    metrics = read_metrics(tmp_path / "logs")
    assert {1, 20, 40, 50} <= {line["step"] for line in metrics}
    assert (metrics[0], metrics[-1]) == (first, last)
    assert last["dataset_steps"] == 15
    for term in ("image", "position", "reward"):
        assert last[f"loss/{term}"] < first[f"loss/{term}"] / 2
    assert f"loss {last['loss']:.3f}" in capsys.readouterr().out

    with PIL.Image.open(tmp_path / "logs/reconstruction.png") as picture:
        real, decoded = np.split(np.asarray(picture)[-256:], 2)
    assert np.unique(real.reshape(-1, 3), axis=0).tolist() == [[0, 0, 200], [255, 0, 0]]
    assert 0 < np.abs(decoded - real.astype(float)).mean() < 40


def test_a_seed_fixes_the_weights_and_a_rerun_keeps_the_earlier_files(embedded, tmp_path):
    data = embedded.dataset("bar")
    data.add_episode(moving_bar())
    logs = tmp_path / "logs"
    for seed in (1, 1, 2):
        train(data, dataclasses.replace(BRIEF, seed=seed), CPU, logs)
    first, second, third = map(read_weights, (logs / "previous-1", logs / "previous-2", logs))
    assert np.array_equal(first, second)
    assert not np.array_equal(first, third)
    assert json.loads((logs / "run.json").read_text())["config"]["seed"] == 2


@pytest.mark.parametrize(
    ("settings", "reason"), [({}, "other"), ({"max_steps": 100}, "holds 0 steps and needs 1")]
)
def test_it_waits_for_a_missing_or_empty_dataset(embedded, tmp_path, capsys, settings, reason):
    embedded.dataset("other", max_steps=100)
    data = embedded.dataset("late", **settings)
    polls = []

    def write_at_the_second_poll():
        polls.append(None)
        if len(polls) == 2:
            data.add_episode({"position": np.arange(5.0)})

    _, last = train(data, BRIEF, CPU, tmp_path / "logs", watchdog=write_at_the_second_poll)
    said = capsys.readouterr().out.splitlines()[0]
    assert said.startswith("Waiting for data") and "late" in said and reason in said
    assert last["step"] == 3
    assert not (tmp_path / "logs/reconstruction.png").exists()


def command(tmp_path, episode, *options):
    with replaysvc.open(tmp_path / "store") as client:
        client.dataset("bar").add_episode(episode)
    paths = ["--store", str(tmp_path / "store"), "--logdir", str(tmp_path / "logs")]
    return ["train", *paths, "--dataset", "bar", "--device", "cpu", *options]


def test_flags_override_the_preset(tmp_path):
    assert main(command(tmp_path, moving_bar(), "--steps", "2", "--length", "3")) == 0
    config = json.loads((tmp_path / "logs/run.json").read_text())["config"]
    assert config == dataclasses.asdict(dataclasses.replace(PRESETS["tiny"], steps=2, length=3))
    assert read_metrics(tmp_path / "logs")[-1]["step"] == 2


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"reward": np.full(16, np.nan)}, [], "loss/reward is not finite"),
        ({}, ["--device", "abacus"], "cannot use device 'abacus'"),
        ({}, ["--device", "meta"], "cannot use device 'meta'"),
    ],
)
def test_a_failure_is_one_line(tmp_path, capsys, changes, options, message):
    assert main(command(tmp_path, moving_bar() | changes, *options)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("value", ["-1", "1.5", "nan"])
def test_a_bad_number_is_refused(tmp_path, capsys, value):
    with pytest.raises(SystemExit):
        main(["train", "--store", str(tmp_path), "--logdir", str(tmp_path), "--steps", value])
    assert "--steps: expected an integer of at least 0" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["demo"], ["train", "--store", "s", "--logdir", "l"]])
def test_a_missing_extra_names_its_install_command(monkeypatch, capsys, arguments):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert find_spec("PIL") is None
    assert main(arguments) == 1
    assert 'pip install ".[train]"' in capsys.readouterr().err


def test_sigterm_saves_the_model(server, tmp_path):
    with connect(server.url) as client:
        client.dataset("interrupted").add_episode(moving_bar())
    options = ["--store", server.url, "--dataset", "interrupted", "--logdir", tmp_path / "logs"]
    with subprocess.Popen(
        [sys.executable, "-m", "replaysvc", "train", *options, "--steps", "0", "--device", "cpu"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert any(line.startswith("update") for line in process.stdout)
            process.terminate()
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, errors) == (128 + signal.SIGTERM, "")
    assert np.isfinite(read_weights(tmp_path / "logs")).all()
    assert (tmp_path / "logs/reconstruction.png").exists()
