"""KeyboardInterrupt at each line of a call leaves it whole or not done, and everything usable."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import replaysvc
import replaysvc_client
from replaysvc_client import Writer
from replaysvc_core import threads
from support.cells import assert_episode, assert_same, one_row, rows
from support.effort import thorough

# An interrupt between opening a socket and keeping it leaves the socket to the collector.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
OURS = tuple(str(Path(package.__file__).parent) for package in (replaysvc, replaysvc_client))
NOTE = {"note": {"dtype": "int64", "mutable": True}}


def traced(call, stop_at=None):
    """Run a call, interrupted on first reaching the line `stop_at`. Returns the lines that ran."""
    lines = {}

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            lines[line] = None
            if line == stop_at:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return list(lines)


def at_each_line(case, client, wanted=None):
    """A case is a generator: it prepares, yields a call, checks what that left, and so on."""
    calls = case(client)
    # The first call does what later ones need not, such as starting a thread.
    lines = dict.fromkeys(traced(next(calls)) + traced(next(calls)))
    if wanted:
        chosen = [line for line in lines if wanted in line[0]]
    else:
        chosen = list(lines)[:: 1 if thorough() else 7]
    assert chosen
    for line in chosen:
        traced(next(calls), line)
    next(calls)
    calls.close()


def lengths(data):
    """Each episode's number of rows, having checked every cell."""
    episodes = [data.episode(summary.id) for summary in data.episodes()]
    for arrays in episodes:
        assert_episode(arrays, int(arrays["episode"][0]), len(arrays["row"]))
    return sorted(len(arrays["row"]) for arrays in episodes)


def fresh(client, **settings):
    """Datasets without end, each of which is deleted after its turn."""
    while True:
        yield client.dataset("train", max_steps=1000, **settings)
        client.delete_dataset("train")


def adding_a_row(client):
    for data in fresh(client):
        with data.writer() as writer:
            for row in range(3):
                writer.add(one_row(0, row))
            yield lambda: writer.add(one_row(0, 3))
        assert lengths(data) in ([3], [4])


def starting_episodes(client):
    def batch(first, row, is_first):
        columns = rows(np.array([first, first + 1]), row + 1, row)
        return columns | {"is_first": np.full(2, is_first)}

    for data in fresh(client):
        with data.writer() as writer:
            writer.add_batch(batch(0, 0, True))
            yield lambda: writer.add_batch(batch(2, 0, True))
            writer.flush()
            started = data.info().episodes == 4
            writer.add_batch(batch(2 * started, 1, False))
        assert lengths(data) == ([1, 1, 2, 2] if started else [2, 2])


def flushing_and_closing(client):
    for data in fresh(client):
        writer = data.writer()
        for row in range(3):
            writer.add(one_row(0, row))
        yield lambda: (writer.flush(), writer.close())  # noqa: B023
        writer.close()
        assert (lengths(data), data.info().running_episodes) == ([3], 0)


def adding_an_episode(client):
    for data in fresh(client):
        arrays = rows(0, 5)
        yield lambda: data.add_episode(arrays, id="a")  # noqa: B023
        for column in arrays.values():
            column[:] = 0
        assert lengths(data) in ([], [5])
        data.add_episode(rows(0, 5), id="a")
        assert lengths(data) == [5]


def updating(client):
    data = client.dataset("train", fields=NOTE)
    data.add_episode(rows(0, 4), id="a")
    steps = data.episode("a", fields=["sample/step_id"])["sample/step_id"]

    def update(version):
        data.update(steps, priority=version, fields={"note": np.full(4, version)})
        data.flush()

    for version in itertools.count(1, 2):
        update(version)
        yield lambda: update(version + 1)  # noqa: B023
        data.flush()
        stored = data.episode("a", fields=["note", "sample/priority"])
        assert {*stored["note"], *stored["sample/priority"]} in ({version}, {version + 1})


def putting_weights(client):
    data = client.dataset("train")
    for value in itertools.count(0, 2):
        yield lambda: data.put_weights({"w": np.full(3, value)})  # noqa: B023
        version = data.put_weights({"w": np.full(3, value + 1)})
        found, arrays = data.get_weights()
        assert (found, arrays["w"].tolist()) == (version, [value + 1] * 3)


def sampling_by_priority(client):
    for data in fresh(client):
        data.add_episode(rows(0, 9))
        data.sample(4, 2, select="priority")
        data.add_episode(rows(1, 9))
        yield lambda: data.sample(4, 2, select="priority")  # noqa: B023
        data.add_episode(rows(2, 9))
        batch = data.sample(128, 1, select="priority", timeout=0, seed=0)
        assert set(batch["episode"].ravel()) == {0, 1, 2}
        assert np.allclose(batch["sample/weight"], 1)


def streaming(client, prefetch=None):
    data = client.dataset("train")
    data.add_episode(rows(0, 50))
    for taken in itertools.cycle([0, 2]):
        with data.stream(2, 4, seed=0, prefetch=prefetch) as stream:
            for _ in range(taken):
                next(stream)
            yield stream.__next__
            index = stream.state_dict()["index"]
            assert index in (taken, taken + 1)
            for later in (index, index + 1):
                assert_same(next(stream), data.sample(2, 4, seed=0, index=later))


def streaming_on_demand(client):
    return streaming(client, 0)


def making_and_deleting(client):
    def call():
        data.snapshot("s")
        client.delete_dataset("train")

    while True:
        data = client.dataset("train", max_steps=1000)
        data.add_episode(rows(0, 3), id="a")
        yield call
        if client.datasets():
            assert lengths(data) == [3]
            assert [snapshot.steps for snapshot in data.snapshots()] in ([], [2])
            client.delete_dataset("train")


CASES = [
    *(adding_a_row, starting_episodes, flushing_and_closing, adding_an_episode, updating),
    *(putting_weights, sampling_by_priority, streaming, streaming_on_demand),
]


@pytest.mark.parametrize("case", CASES)
def test_an_interrupt_at_each_line(client, case):
    at_each_line(case, client)


def test_an_interrupted_snapshot_or_deletion(tmp_path):
    with replaysvc.open(tmp_path) as client:
        at_each_line(making_and_deleting, client)


def test_an_interrupted_close_can_be_repeated(tmp_path):
    def closing(_):
        for number in itertools.count():
            client = replaysvc.open(tmp_path / str(number))
            client.dataset("train").writer().add(one_row(0, 0))
            yield client.close
            client.close()
            with replaysvc.open(tmp_path / str(number)) as again:
                assert lengths(again.dataset("train")) == [1]

    at_each_line(closing, None)


def test_it_shows_a_store_that_works_in_the_callers_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(threads.Runner, "run", lambda runner, call: call())
    with (
        replaysvc.open(tmp_path) as client,
        pytest.raises((AssertionError, ValueError, IndexError)),
    ):
        at_each_line(sampling_by_priority, client, "selectors.py")


def test_it_shows_a_writer_that_forgets_an_unfinished_call(tmp_path, monkeypatch):
    forgetful = property(lambda writer: None, lambda writer, change: None)
    monkeypatch.setattr(Writer, "_change", forgetful, raising=False)
    with replaysvc.open(tmp_path) as client, pytest.raises(AssertionError):
        at_each_line(starting_episodes, client, "writer.py")
