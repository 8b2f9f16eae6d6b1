"""The replay-ratio limiter."""

import concurrent.futures
import threading
import time
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaysvc.engine.state.limiter import Limiter
from replaysvc_client import InvalidInput, ReplayError, SampleTimeout, connect
from support.cells import one_row, rows
from support.server import Server, wait_until


@pytest.fixture
def name():
    """A closed stream's last request may outlive its test, and use the next one's credit."""
    return uuid.uuid4().hex


def drain(data):
    """How many batches of 10 rows the limiter lets through."""
    for count in range(1000):
        try:
            data.sample(2, 5, timeout=0)
        except SampleTimeout:
            return count


def test_samples_wait_for_the_minimum_and_then_for_credit(client, name):
    data = client.dataset(name, limiter={"ratio": 4, "tolerance": 25, "min_steps": 50})
    data.add_episode(rows(1, 41))
    with pytest.raises(SampleTimeout, match="had 40 steps, and its limiter's min_steps is 50"):
        data.sample(2, 5, timeout=0)
    data.add_episode(rows(2, 21))
    assert drain(data) == 7
    with pytest.raises(SampleTimeout, match=r"30 rows ahead.*2 more steps"):
        data.sample(2, 5, timeout=0.05)
    counts = {"lead": -30, "sampled_rows": 70, "written_steps": 10}
    assert data.info().limiter == {"ratio": 4, "tolerance": 25, "min_steps": 50} | counts
    data.add_episode(rows(3, 3))
    assert data.sample(100, 100, timeout=0)["row"].shape == (100, 100)


def test_imports_and_inspection_are_exempt(client, name):
    data = client.dataset(name, limiter={"ratio": 1, "tolerance": 0})
    data.add_episode(rows(1, 100), id="e", limited=False)
    data.episode("e")
    data.sample(2, 5, limited=False)
    assert (drain(data), data.info().limiter["lead"]) == (0, 0)


def test_it_changes_live_and_wakes_a_waiting_stream(client, name):
    data = client.dataset(name, limiter={"ratio": 1, "tolerance": 0})
    data.add_episode(rows(1, 11))
    with data.stream(2, 5, timeout=30) as stream, concurrent.futures.ThreadPoolExecutor() as pool:
        next(stream)
        waiting = pool.submit(next, stream)
        time.sleep(0.2)
        assert not waiting.done()
        client.dataset(name, limiter={"tolerance": 5})
        waiting.result()
        assert (data.info().limiter["ratio"], data.info().limiter["lead"]) == (1, -10)
        client.dataset(name, limiter=False)
        for _ in range(50):
            next(stream)
    assert data.info().limiter is None


@pytest.mark.parametrize(
    "limiter", [True, {}, {"ratio": 0}, {"ratio": "x"}, {"ratio": 1, "rate": 1}]
)
def test_a_bad_limiter_is_refused(client, name, limiter):
    with pytest.raises(InvalidInput, match="limiter"):
        client.dataset(name, limiter=limiter)
    assert client.datasets() == []


def test_neither_a_kill_nor_a_stop_gives_or_takes_credit(tmp_path):
    with Server(tmp_path) as server, connect(server.url) as client:
        data = client.dataset("train", limiter={"ratio": 2, "tolerance": 20})
        for stop in (server.kill, server.stop):
            data.add_episode(rows(1, 101))
            data.sample(10, 10)
            before = data.info().limiter
            stop()
            server.start()
            assert data.info().limiter == before
            assert drain(data) == (before["lead"] + 20) / 10
        reply = server.request(
            "POST", "/v1/datasets/train/episodes/e/rows?end=true", {"rows": [{"log_x": 0}]}
        )
        assert reply.json()["lead"] == -20


@pytest.mark.parametrize("slow", ["actors", "learner"])
def test_the_achieved_ratio_stays_in_its_tolerance(client, name, slow):
    ratio, tolerance, batch, actors, steps = 8, 400, 32, 3, 300
    data = client.dataset(name, limiter={"ratio": ratio, "tolerance": tolerance, "min_steps": 30})

    def act(env):
        with data.writer(pace=True) as writer:
            for row in range(steps + 1):
                writer.add(one_row(env, row, image=None))
                time.sleep(0.002 * (slow == "actors"))

    leads, used = [], 0
    with concurrent.futures.ThreadPoolExecutor() as pool, data.stream(4, 8, timeout=30) as stream:
        running = [pool.submit(act, env) for env in range(actors)]
        while used < ratio * (actors * steps - 30):
            used += next(stream)["row"].size
            leads.append(data.info().limiter["lead"])
            time.sleep(0.003 * (slow == "learner"))
        for actor in running:
            actor.result()
    # One batch may overdraw. Writers act on the last reply, so each may overshoot by its share.
    assert -tolerance - batch < min(leads)
    assert max(leads) <= 3 * tolerance
    assert (
        abs(data.info().limiter["sampled_rows"] - ratio * (actors * steps - 30)) < tolerance + batch
    )


def test_a_paced_writer_waits_but_not_while_a_learner_needs_more_data(client, name):
    data = client.dataset(name, limiter={"ratio": 10, "tolerance": 100})
    writer = data.writer(pace=True)

    def act():
        with pytest.raises(ReplayError, match="closed"):
            for row in range(10**6):
                writer.add(one_row(1, row, image=None))

    thread = threading.Thread(target=act)
    thread.start()
    try:
        wait_until(lambda: data.info().steps >= 10)
        time.sleep(0.3)
        assert data.info().steps <= 11
        data.sample(1, 1, min_steps=100, timeout=30)
    finally:
        writer.close()
        thread.join()


@given(
    st.floats(0.01, 1000),
    st.integers(0, 100),
    st.integers(0, 5),
    st.floats(-200, 200),
    st.integers(0, 9),
)
def test_the_two_sides_never_both_wait(ratio, tolerance, min_steps, lead, steps):
    limiter = Limiter(ratio, tolerance, min_steps, lead)
    assert limiter.affordable(1000, steps) > 0 or limiter.allowance(steps) > 0
