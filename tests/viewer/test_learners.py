"""Which batch the server takes for each learner's last."""

import subprocess
import sys

import numpy as np
import pytest

from replaysvc_client import connect
from replaysvc_core.messages import decode_message
from support.cells import rows
from support.server import Server, clean_environment, wait_until


def fill(data):
    for number in range(6):
        data.add_episode(rows(number, 6), id=f"e{number}")
    return data


def learners(server):
    status = server.request("GET", "/viewer/api/status?dataset=train").json()
    return sorted(status["datasets"][0]["learners"], key=lambda learner: learner["stream"])


def positions(server):
    return [(int(learner["index"]), learner["is_last"]) for learner in learners(server)]


def steps_shown(server, learner):
    query = f"learner={learner['label']}&stream={learner['stream']}"
    reply = server.request("GET", f"/viewer/api/datasets/train/last-batch?{query}")
    return decode_message(reply.body).arrays["steps"].tolist()


@pytest.fixture
def data(server):
    with connect(server.url, label="it") as client:
        yield fill(client.dataset("train"))


@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"prefetch": 64}, {"cache_bytes": 0}])
def test_a_stream_that_is_closed_shows_the_very_batch_that_it_gave_last(server, data, options):
    with data.stream(2, 5, ids=True, **options) as stream:
        start, batch = stream.state_dict(), [next(stream) for _ in range(501)][-1]
        stream.load_state_dict(start)
        assert positions(server) == [(500, True)]
        assert steps_shown(server, learners(server)[0]) == batch["sample/step_id"].tolist()
        batch = [next(stream) for _ in range(7)][-1]
    assert positions(server) == [(6, True)]
    assert steps_shown(server, learners(server)[0]) == batch["sample/step_id"].tolist()


def test_streams_of_one_shape_and_seed_and_those_of_ranks_are_kept_apart(server, data, monkeypatch):
    streams, last = [data.stream(2, 5, seed=0, ids=True) for _ in range(3)], []
    for rank, count, stream in zip((0, 0, 1), (50, 30, 50), streams, strict=True):
        monkeypatch.setenv("RANK", str(rank))
        last.append([next(stream) for _ in range(count)][-1]["sample/step_id"].tolist())
    wait_until(lambda: positions(server) == [(49, False), (29, False), (49, False)])
    assert [learner["rank"] for learner in learners(server)] == [0, 0, 1]
    assert [steps_shown(server, learner) for learner in learners(server)] == last


def test_a_script_that_crashes_with_its_stream_open_shows_its_last_batch(server, data):
    script = (
        "import sys, replaysvc_client\n"
        "stream = replaysvc_client.connect(sys.argv[1]).dataset('train').stream(2, 5)\n"
        "for index, batch in enumerate(stream): assert index < 300\n"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script, server.url], capture_output=True, env=clean_environment()
    )
    assert ended.stderr.decode().endswith("AssertionError\n")
    assert positions(server) == [(300, True)]


def test_each_shard_shows_the_whole_last_batch_of_each_stream(tmp_path):
    with (
        Server(tmp_path / "a") as one,
        Server(tmp_path / "b") as other,
        connect([one.url, other.url], label="it") as client,
    ):
        data = fill(client.dataset("train"))
        streams = [data.stream(4, 5, ids=True, prefetch=ahead) for ahead in (None, 0, 8)]
        last = [[next(stream) for stream in streams] for _ in range(40)][-1]
        for stream in streams:
            stream.close()
        for server in (one, other):
            assert positions(server) == [(39, True)] * 3
            shown = [steps_shown(server, learner) for learner in learners(server)]
            assert np.array_equal(shown, [batch["sample/step_id"] for batch in last])
