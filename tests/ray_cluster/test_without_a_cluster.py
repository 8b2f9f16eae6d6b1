"""What is decided, or refused, before Ray runs anything."""

import dataclasses
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaysvc
from replaysvc.cli import main
from replaysvc.ray import _cluster, _shards, _training
from replaysvc.ray._shards import Label, claim, locate, read_labels
from replaysvc.ray._worker import Command, Host, settled_size
from replaysvc_client import (
    Conflict,
    InvalidInput,
    NotFound,
    ReplayError,
    StorageError,
    StoreLocked,
)
from support.server import wait_until


def label(number, node="a", count=3, store="one"):
    return Label(store, number, count, node)


def nodes(located):
    return {number: one.node for number, one in located.items()}


def test_shards_go_where_their_disks_are_now(tmp_path):
    found = {"a": [label(2)], "b": [], "new": [label(0, "gone"), label(1, "gone")]}
    assert nodes(locate(tmp_path, 3, found, False)) == {0: "new", 1: "new", 2: "a"}


def test_on_a_shared_file_system_shards_stay_put_or_spread(tmp_path):
    labels = [label(0, "gone"), label(1, "gone"), label(2, "b")]
    located = locate(tmp_path, 3, {"a": labels, "b": labels}, False)
    assert nodes(located) == {0: "a", 1: "b", 2: "b"}


def test_a_lost_shard_is_replaced_only_on_request(tmp_path):
    found = {"a": [label(0), label(2)], "b": []}
    with pytest.raises(NotFound, match=r"lacks shard-1 on every node \(a, b\).*--replace-lost"):
        locate(tmp_path, 3, found, False)
    assert list(locate(tmp_path, 3, found, True)) == [0, 2]


@pytest.mark.parametrize(
    ("found", "words"),
    [
        ({"a": [label(0, count=2), label(1, count=2)]}, "made with 2 shards, not 3"),
        ({"a": [label(0), label(1)], "b": [label(2, store="two")]}, "different stores, on a, b"),
        ({"a": [label(0)], "b": [label(0, "b")]}, "shard-0 differs between a, b"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(tmp_path, found, words):
    with pytest.raises(Conflict, match=words):
        locate(tmp_path, 3, found, True)


def test_a_shard_keeps_its_port_while_that_is_free(tmp_path):
    port = claim(tmp_path, label(1), [])
    (kept,) = read_labels(tmp_path)
    assert kept == dataclasses.replace(label(1), port=port)
    assert claim(tmp_path, kept, []) == port
    with socket.create_server(("127.0.0.1", port)):
        assert claim(tmp_path, kept, []) != port


def test_a_shard_that_is_in_use_is_left_alone(tmp_path):
    claim(tmp_path, label(0), [])
    before = read_labels(tmp_path)
    with replaysvc.open(tmp_path / "shard-0"), pytest.raises(StoreLocked):
        claim(tmp_path, label(0, "b"), [])
    assert read_labels(tmp_path) == before


def test_folders_that_are_not_what_they_seem_are_refused(tmp_path):
    claim(tmp_path, label(0), [])
    folder = (tmp_path / "shard-0").rename(tmp_path / "shard-1")
    with pytest.raises(Conflict, match="shard-1 holds shard 0"):
        read_labels(tmp_path)
    (folder / _shards.LABEL).write_text("{")
    with pytest.raises(StorageError, match="cannot read"):
        read_labels(tmp_path)
    (folder / _shards.LABEL).unlink()
    assert read_labels(tmp_path) == []
    replaysvc.open(folder).close()
    with pytest.raises(StorageError, match=r"holds data, but no shard\.json"):
        read_labels(tmp_path)
    with pytest.raises(InvalidInput, match="one server's store"):
        read_labels(folder)


def test_a_rank_sees_the_gpus_of_the_ranks_on_its_node():
    told = _training.gpu_variables(["a", "b", "a"], [["2", "3"], ["0"], ["0", "1"]])
    pairs = [(own["CUDA_VISIBLE_DEVICES"], own["LOCAL_RANK"]) for own in told]
    assert pairs == [("2,3,0,1", "0"), ("0", "0"), ("2,3,0,1", "2")]
    assert _training.gpu_variables(["a"], [[]]) == [{"CUDA_VISIBLE_DEVICES": "", "LOCAL_RANK": "0"}]
    with pytest.raises(ReplayError, match="same GPU on node a"):
        _training.gpu_variables(["a", "a"], [["0"], ["0"]])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_launcher_takes_the_preset_that_the_learner_will(device):
    assert _training._config(None, [], device).preset == _training.default_preset(device)
    assert _training._config(None, ["preset=cpu"], device).preset == "cpu"


def test_an_interface_is_named_unless_the_user_has(monkeypatch):
    gloo, nccl = _cluster.INTERFACE_VARIABLES
    for name in (gloo, nccl):
        monkeypatch.delenv(name, raising=False)
    loopback = socket.if_indextoname(1)
    assert _cluster.interface_variables("127.0.0.1", {}) == {gloo: loopback, nccl: f"={loopback}"}
    monkeypatch.setenv(nccl, "ib")
    assert _cluster.interface_variables("127.0.0.1", {nccl: "x"}) == {gloo: loopback, nccl: "ib"}
    assert _cluster.interface_variables("elsewhere", {gloo: "eth"}) == {gloo: "eth", nccl: "ib"}
    with pytest.raises(ReplayError, match="no network interface of node elsewhere"):
        _cluster.interface_variables("elsewhere", {})


def test_a_command_that_keeps_failing_is_given_up_with_its_words(tmp_path, capsys):
    job = Command(["json.tool", "--no-such-flag"], tmp_path / "log", {})
    assert re.fullmatch("usage cannot run: .*--no-such-flag", Host("usage").run(job))
    assert not capsys.readouterr().out
    job = Command(["no_such_module"], tmp_path / "log", {})
    assert re.fullmatch("broken cannot run: .*no_such_module", Host("broken").run(job))
    assert capsys.readouterr().out == "broken ended with status 1, and runs again\n" * 2


def test_a_successor_waits_for_the_last_words_of_an_orphan(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print('saved'), exit()))\n"
        "print('ready', flush=True)\n"
        "time.sleep(300)\n"
    )
    log, host = tmp_path / "log", Host("slow")
    with ThreadPoolExecutor() as pool:
        pool.submit(host.run, Command(["slow"], log, {"PYTHONPATH": str(tmp_path)}))
        wait_until(lambda: host.read(log))
        # What the death of its host does to it.
        host._process.stdin.close()
        assert settled_size(log) == len("ready\nsaved\n")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--store=http://127.0.0.1:1", "need a directory"),
        ("--serve-flags=--token secret", "set REPLAYSVC_TOKEN"),
        ("--serve-flags=--port=1", "--port is chosen for it"),
        ("--serve-flags='", "cannot read --serve-flags"),
        ("--serve-flags=--archive s3://bucket/run", "put {shard} in its prefix"),
        ("--gpus=1.5", "from 0 to 1, or a whole number"),
        ("--gpus=0.5", "several learners on one GPU"),
        ("--set=actor=2", "the nearest is 'actors'"),
    ],
)
def test_bad_flags_are_refused_before_ray_starts(tmp_path, capsys, monkeypatch, flag, words):
    monkeypatch.setattr(_cluster.ray, "init", lambda **_: pytest.fail("Ray was started"))
    places = [f"--store={tmp_path}", f"--logdir={tmp_path}"]
    assert main(["ray", *places, "--shards=2", "--learners=2", flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and "secret" not in line


def test_a_finished_run_does_not_wait_for_an_evaluation_that_is_stored(tmp_path, capsys):
    store = tmp_path / "store"
    episode = {"obs": np.arange(20.0), "action": np.zeros(20), "reward": np.ones(20)}
    with replaysvc.open(store) as client:
        client.dataset("train").add_episode(episode)
    flags = ["train", f"--store={store}", f"--logdir={tmp_path / 'run'}", "--role=learner"]
    flags += ["--device=cpu", "--batch-size=2", "--length=4", "--updates=1"]
    flags += ["--set=replay.prefill=1", "--set=replay.ratio=0"]
    assert main(flags) == 0
    tags = {"update": 1, "steps": 19, "mean_return": 7.0, "mean_length": 19}
    with replaysvc.open(store) as client:
        client.dataset("train-eval").add_episode(episode, tags=tags)
    # Ends the wait, and so fails the test, if the evaluation is missed.
    timer = threading.Timer(120, signal.raise_signal, [signal.SIGINT])
    timer.start()
    try:
        assert main([*flags, "--await-evaluator"]) == 0
    finally:
        timer.cancel()
    assert "evaluation return 7.0" in capsys.readouterr().out


def test_without_ray_the_command_names_the_extra(tmp_path):
    # An empty package of that name is what Python finds beside a folder called `ray`.
    hide = "import sys, types; sys.modules['ray'] = types.ModuleType('ray')"
    code = f"{hide}; from replaysvc.cli import main; sys.exit(main())"
    flags = ["ray", "--store=s", "--logdir=l", "--shards=2"]
    result = subprocess.run(
        [sys.executable, "-c", code, *flags], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert 'pip install ".[ray]"' in line
