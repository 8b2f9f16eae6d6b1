"""`replaysvc demo`, run as a user runs it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest


@pytest.fixture
def demo(tmp_path):
    """Start the demo in a process group of its own, with an empty folder for temporary files."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with contextlib.ExitStack() as stack:

        def start(*options):
            process = subprocess.Popen(
                [sys.executable, "-m", "replaysvc", "demo", *options],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | {"TMPDIR": str(scratch)},
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(kill_group, process)
            return process

        yield start


def kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def read_until(process, prefix):
    for line in process.stdout:
        if line.startswith(prefix):
            return line
    pytest.fail(f"the demo ended without printing {prefix!r}: {process.stderr.read()}")


def assert_nothing_is_left(process, tmp_path):
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert list((tmp_path / "scratch").iterdir()) == []


def test_it_trains_and_ends_by_itself(demo, tmp_path):
    process = demo("--seconds", "2", "--logdir", tmp_path / "logs")
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, "")
    assert output.splitlines()[-1].startswith("Done. The loss went from")
    lines = (tmp_path / "logs/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["loss"] < json.loads(lines[0])["loss"]
    assert_nothing_is_left(process, tmp_path)


@pytest.mark.parametrize(
    ("moment", "send", "number"),
    [("update", os.killpg, signal.SIGINT), ("Actor 2", os.kill, signal.SIGTERM)],
    ids=["ctrl-c in training", "sigterm in start-up"],
)
def test_a_signal_stops_everything(demo, tmp_path, moment, send, number):
    process = demo()
    read_until(process, moment)
    send(process.pid, number)
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert "Traceback" not in output + errors
    assert_nothing_is_left(process, tmp_path)


def test_a_dead_actor_is_reported(demo, tmp_path):
    process = demo()
    pid = int(re.search(r"pid (\d+)", read_until(process, "Actor 1"))[1])
    os.kill(pid, signal.SIGKILL)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "actor 1 ended early with status -9" in errors
    assert_nothing_is_left(process, tmp_path)
