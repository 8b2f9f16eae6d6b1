"""The replay-ratio limiter over three shards."""

import contextlib
import json
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from replaysvc.engine.state.limiter import ShardLimiter
from replaysvc_client import InvalidInput, Mixture, ReplayError, SampleTimeout, Unreachable, connect
from replaysvc_client._shards import ring
from replaysvc_core.requests import CallLimiter
from support.cells import one_row, rows
from support.server import wait_until
from support.shards import part


@pytest.fixture
def name():
    """A closed stream's last request may outlive its test, and use the next one's credit."""
    return uuid.uuid4().hex


@pytest.fixture
def parts(client, name):
    return [part(client, name, number) for number in range(3)]


def drain(data):
    """How many batches of 10 rows the limiter lets through."""
    for count in range(1000):
        try:
            data.sample(2, 5, timeout=0)
        except SampleTimeout:
            return count


@contextlib.contextmanager
def endless_episode(data):
    """A paced writer, all of whose rows go to one shard. Gives the future of its thread."""
    writer, stop = data.writer(pace=True), threading.Event()

    def act():
        for row in range(10**6):
            if stop.is_set():
                return
            writer.add(one_row(1, row, image=None))

    with ThreadPoolExecutor() as pool:
        try:
            yield pool.submit(act)
        finally:
            stop.set()
            with contextlib.suppress(ReplayError):
                writer.close()


def test_the_minimum_and_the_credit_are_those_of_all_shards(client, parts, name):
    settings = {"ratio": 4, "tolerance": 30, "min_steps": 50}
    data = client.dataset(name, limiter=settings)
    parts[0].add_episode(rows(1, 41))
    with pytest.raises(SampleTimeout, match="had 40 steps, and its limiter's min_steps is 50"):
        data.sample(2, 5, timeout=0)
    parts[1].add_episode(rows(2, 61))
    assert data.info().limiter == settings | {"lead": 200, "sampled_rows": 0, "written_steps": 50}
    # The third shard is empty, and its share of the tolerance is used all the same.
    assert drain(data) == 23
    with pytest.raises(SampleTimeout, match=r"30 rows ahead \(tolerance 30\)"):
        data.sample(2, 5, timeout=0)
    data.sample(2, 5, limited=False)
    data.add_episode(rows(3, 100), limited=False)
    client.dataset(name, limiter=settings)
    assert data.info().limiter == settings | {"lead": -30, "sampled_rows": 230, "written_steps": 50}

    client.dataset(name, limiter={"min_steps": 1000})
    with pytest.raises(SampleTimeout, match="min_steps is 1000"):
        data.sample(2, 5, timeout=0)
    client.dataset(name, limiter=False)
    assert data.info().limiter is None
    data.sample(2, 5, timeout=0)


def test_a_bad_limiter_is_refused(client, name):
    with pytest.raises(InvalidInput, match="limiter's ratio"):
        client.dataset(name, limiter={"tolerance": 5})
    assert client.datasets() == []


def test_a_running_stream_comes_under_a_new_limiter(client, name):
    data = client.dataset(name)
    for number in range(6):
        data.add_episode(rows(number, 10))
    with data.stream(2, 5, timeout=0.2) as stream:
        for _ in range(20):
            next(stream)
        client.dataset(name, limiter={"ratio": 1, "tolerance": 30})
        with pytest.raises(SampleTimeout, match="rows ahead"):
            for _ in range(5000):
                next(stream)


def test_a_fast_stream_pays_ahead_by_no_more_than_its_share_of_the_tolerance(client, name):
    data = client.dataset(name, limiter={"ratio": 5000, "tolerance": 2400})
    for number in range(6):
        data.add_episode(rows(number, 2, image=None))
    with data.stream(2, 5, timeout=0.3, prefetch=8) as stream, pytest.raises(SampleTimeout):
        for taken in range(10**6):
            next(stream)
            if taken % 500 == 499:
                assert 0 <= data.info().limiter["sampled_rows"] - 10 * (taken + 1) <= 200 + 90
    assert taken == (6 * 5000 + 2400) // 10


def test_a_mixture_pays_for_its_share_of_a_batch(client, name):
    limited, free = client.dataset(name, limiter={"ratio": 1}), client.dataset(name + "-free")
    for data in (limited, free):
        data.add_episode(rows(1, 10))
    Mixture({limited: 1, free: 3}).sample(8, 5)
    assert limited.info().limiter["sampled_rows"] == 10


def test_a_reader_that_does_not_pay_is_counted_and_never_held(client, shards, parts, name):
    """As one in another language is, which knows of this shard only."""
    data = client.dataset(name, limiter={"ratio": 1, "tolerance": 0, "min_steps": 100})
    parts[0].add_episode(rows(1, 10))
    asked = {"batch_size": 20, "length": 5, "timeout": 0}
    assert shards[0].request("POST", f"/v1/datasets/{name}/sample", asked).status == 200
    assert data.info().limiter["sampled_rows"] == 100


@pytest.mark.parametrize(
    ("actors", "envs", "length"),
    [
        (1, 1, 1000),
        pytest.param(3, 1, 20, marks=pytest.mark.thorough),
        pytest.param(2, 4, 30, marks=pytest.mark.thorough),
    ],
)
def test_the_achieved_ratio_stays_in_its_bounds(client, name, actors, envs, length):
    ratio, tolerance, batch, least, steps = 8, 300, 32, 60, 120 if actors == 1 else 240
    settings = {"ratio": ratio, "tolerance": tolerance, "min_steps": least}
    data = client.dataset(name, limiter=settings)

    def act():
        with data.writer(pace=True) as writer:
            for number in range(steps // envs):
                for env in range(envs):
                    row = number % length
                    writer.add(one_row(env, row, image=None), env=env)
                    if row == length - 1:
                        writer.end_episode(env=env)

    leads, used = [], 0
    written = actors * (steps - envs * -(-steps // envs // length)) - least
    with ThreadPoolExecutor() as pool, data.stream(4, 8, timeout=60) as stream:
        running = [pool.submit(act) for _ in range(actors)]
        while used < ratio * written:
            used += next(stream)["row"].size
            leads.append(data.info().limiter["lead"])
        for actor in running:
            actor.result()
    assert data.info().limiter["written_steps"] == written
    assert -tolerance - 3 * batch < min(leads)
    # Writers act on their last replies, so each may overshoot.
    assert max(leads) <= (tolerance if actors == 1 else 3 * tolerance)


def test_a_writer_on_one_shard_goes_on_to_the_minimum_and_while_data_is_lacking(
    shards, client, name
):
    data = client.dataset(name, limiter={"ratio": 10, "tolerance": 90, "min_steps": 60})
    with endless_episode(data):
        # No learner is there yet. The writer's shard has a third of the tolerance.
        wait_until(lambda: data.info().steps >= 63)
        wait_until(lambda: held_writers(shards, name))
        assert data.info().steps <= 64
        data.sample(1, 1, min_steps=100, timeout=60)
        assert not any(
            part(client, name, n)._channel.send(CallLimiter())["starved"] for n in range(3)
        )


def held_writers(shards, name):
    """Whether a shard has told a paced writer to wait, as its viewer shows."""
    waits = [w for s in shards for w in s.request("GET", "/viewer/api/status").json()["waits"]]
    return any((wait["dataset"], wait["kind"]) == (name, "paced writer") for wait in waits)


@pytest.mark.thorough
def test_a_restart_neither_gives_nor_takes_credit(shards, client, parts, name):
    data = client.dataset(name, limiter={"ratio": 2, "tolerance": 30, "min_steps": 20})
    parts[0].add_episode(rows(1, 71))
    data.sample(5, 10)
    before = data.info().limiter
    shards[0].kill()
    shards[0].start()
    assert data.info().limiter == before
    assert drain(data) == 8
    manifests = shards[0].store.glob(f"datasets/*{name}*/manifest.json")
    assert [json.loads(path.read_text())["features"] for path in manifests] == [["shard-limiter"]]


@pytest.mark.thorough
def test_a_shard_that_comes_back_empty_gets_its_part_again(shards, client, parts, name):
    data = client.dataset(name, limiter={"ratio": 2, "tolerance": 30, "min_steps": 20})
    parts[0].add_episode(rows(1, 31))
    assert drain(data) == 5
    shards[2].kill()
    shutil.rmtree(shards[2].store)
    shards[2].start()
    assert drain(data) == 0
    with data.writer() as writer:
        for row in range(11):
            for env in range(3):
                writer.add(one_row(env, row), env=env)
    # Each shard earns 20 rows, and the new one has its share of the tolerance anew.
    assert drain(data) == 7


@pytest.mark.thorough
@pytest.mark.parametrize("allowed", [True, False])
def test_the_loss_of_the_shard_that_holds_a_writer_back(
    shards, urls, parts, name, allowed, monkeypatch
):
    monkeypatch.setattr(ring, "_GRACE_SECONDS", 0.2)
    with connect(urls, allow_lost_shards=allowed, retry_seconds=60 if allowed else 1) as client:
        data = client.dataset(name, limiter={"ratio": 10, "tolerance": 90})
        for number, one in enumerate(parts):
            one.add_episode(rows(number, 10, image=None), limited=False)
        go_on, writer = threading.Event(), data.writer(pace=True)

        def act():
            with writer:
                for row in range(50):
                    writer.add(one_row(7, row, image=None))
                writer.end_episode()
                for row in range(50):
                    writer.add(one_row(8, row, image=None))
                go_on.set()

        # Closing the writer ends its thread, also if the test fails.
        with ThreadPoolExecutor() as pool, contextlib.closing(writer):
            acting = pool.submit(act)
            wait_until(lambda: held_writers(shards, name))
            (lost,) = [s for s, p in zip(shards, parts, strict=True) if p.info().running_episodes]
            lost.kill()
            try:
                if not allowed:
                    with pytest.raises(Unreachable, match=lost.url):
                        acting.result(60)
                    return
                # The second episode is paced by another shard, on which the learner pays.
                wait_until(lambda: drain(data) is None or go_on.is_set())
                assert data.info().limiter["sampled_rows"] >= 300
            finally:
                lost.start()
            acting.result(60)
        wait_until(lambda: not data.info().lost_shards)
        drain(data)
        counts = {"written_steps": 98, "sampled_rows": 98 * 10 + 90}
        assert counts.items() <= data.info().limiter.items()


@given(st.floats(0.01, 1000), st.integers(0, 100), st.integers(1, 200), st.floats(-200, 200))
@example(ratio=1.0, tolerance=0, count=1, lead=5e-324)
def test_a_shard_that_holds_writers_back_has_credit(ratio, tolerance, count, lead):
    one = ShardLimiter(ratio, tolerance, 5, lead, shards=count, started=True)
    assert one.affordable(1000, 0) > 0 or one.allowance(0) > 0
