"""`replaysvc demo`, run as a user runs it, and the processes that it looks after."""

import os
import queue
import re
import signal

import pytest

import replaysvc
from replaysvc_client import AccessDenied, StoreLocked, connect
from replaysvc_dreamer._supervisor import Processes
from support.server import wait_until


@pytest.fixture
def demo(launch, tmp_path):
    (tmp_path / "scratch").mkdir()
    scratch = str(tmp_path / "scratch")
    return lambda *options: launch("-m", "replaysvc", "demo", *options, TMPDIR=scratch)


def assert_nothing_is_left(process, tmp_path):
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert list((tmp_path / "scratch").iterdir()) == []


def test_it_replaces_dead_children_trains_and_ends_by_itself(demo, logs, tmp_path):
    process = demo("--seconds", "2", "--logdir", logs().path)
    started = [process.read_until(f"Started {name}") for name in ("server", "evaluator")]
    for line in started:
        os.kill(int(re.search(r"pid (\d+)", line)[1]), signal.SIGKILL)
    output = process.stdout.read()
    assert process.wait() == 0, process.stderr.read()
    for name in ("server", "evaluator"):
        assert f"{name} ended with status -9, and runs again" in output
    assert "the agent's evaluation return is" in output.splitlines()[-1]
    first, *_, last = logs().metrics()
    assert last["loss/observation"] < first["loss/observation"]
    assert logs().metrics("eval/return")[-1]["update"] == last["update"]
    assert_nothing_is_left(process, tmp_path)


def test_it_prints_an_address_with_frames_to_watch_and_no_folder_that_it_removes(demo, tmp_path):
    process = demo("--seconds", "1")
    url, token = process.read_until("Watch the episodes at").split()[-1].split("/#token=")
    with connect(url, token) as client:
        data = client.dataset("train")
        assert "log_frame" not in data.sample(1, 2, limited=False, timeout=120)
        episode = next(data.episodes()).id
        assert data.episode(episode)["log_frame"].shape[1:] == (64, 64, 3)
        with pytest.raises(AccessDenied, match="read-only"):
            data.delete_episode(episode)
    output = process.stdout.read()
    assert process.wait() == 0, process.stderr.read()
    assert str(tmp_path) not in output


def test_ctrl_c_stops_everything(demo, tmp_path):
    process = demo()
    process.read_until("Waiting for data")
    os.killpg(process.pid, signal.SIGINT)
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGINT
    assert "Traceback" not in output + errors
    assert_nothing_is_left(process, tmp_path)


def test_a_killed_learner_leaves_no_server_on_its_store(demo, logs):
    def is_free():
        try:
            replaysvc.open(logs().path / "store").close()
        except StoreLocked:
            return False
        return True

    process = demo("--logdir", logs().path)
    process.read_until("Started server")
    assert not is_free()
    process.kill()
    wait_until(is_free)


def test_a_child_that_keeps_dying_is_given_up_with_its_last_words(tmp_path):
    errors = queue.Queue()
    with Processes(tmp_path, {}, errors.put) as processes:
        processes.start("actor", lambda: ["no_such_module"])
        message = str(errors.get(timeout=60))
    assert re.match("actor ended 3 times, now with status 1; .*no_such_module", message)
