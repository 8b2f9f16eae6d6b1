import threading

import pytest

from replaysvc_client import Unreachable, connect
from replaysvc_client._shards import ring
from support.cells import assert_batch, assert_episode, one_row, rows
from support.server import flush_after_an_outage, wait_until


def test_reads_fail_without_a_shard(shards, urls, parts):
    for number, part in enumerate(parts):
        part.add_episode(rows(number, 10), id=str(number))
    shards[1].kill()
    with connect(urls, retry_seconds=0.2) as client:
        data = client.dataset("train")
        for call in (data.info, lambda: data.sample(1, 2)):
            with pytest.raises(Unreachable, match=urls[1]):
                call()


def test_reads_go_on_where_that_is_allowed(shards, urls, parts, monkeypatch, caplog):
    # Only one client here: each looks for a lost shard by itself, and all share the log.
    monkeypatch.setattr(ring, "_GRACE_SECONDS", 0.2)
    for number, part in enumerate(parts):
        part.add_episode(rows(number, 10), id=str(number))
    with (
        connect(urls, allow_lost_shards=True) as tolerant,
        tolerant.dataset("train").stream(64, 4, ids=True) as stream,
    ):
        data, steps = tolerant.dataset("train"), next(stream)["sample/step_id"]
        shards[1].kill()
        wait_until(lambda: set(next(stream)["episode"].flat) == {0, 2})
        assert (data.info().episodes, data.info().lost_shards) == (2, [urls[1]])
        assert f"shard {urls[1]} is lost" in caplog.text
        with pytest.raises(Unreachable):
            data.episode("1")
        data.update(steps, priority=2)
        data.flush()
        assert "steps is dropped" in caplog.text
        shards[1].start()
        # It is found again without being asked for, so the very next call has all the data.
        wait_until(lambda: f"shard {urls[1]} is back" in caplog.text)
        assert data.info().lost_shards == []
        wait_until(lambda: 1 in next(stream)["episode"])
        for shard in shards:
            shard.kill()
        with pytest.raises(Unreachable, match="any of the shards"):
            data.sample(1, 2, timeout=0.1)


def test_new_episodes_go_to_live_shards_and_running_ones_wait(shards, client, parts):
    data = client.dataset("train")
    with data.writer() as writer, data.stream(8, 4, prefetch=0) as stream:

        def write(envs, start, stop):
            for row in range(start, stop):
                for env in envs:
                    writer.add(one_row(env, row), env=env)

        write(range(3), 0, 5)
        writer.flush()
        shards[0].kill()
        write(range(3), 5, 10)
        write(range(3, 9), 0, 10)
        data.add_episode(rows(9, 10))
        wait_until(lambda: parts[1].info().rows + parts[2].info().rows == 90)
        restart = threading.Thread(target=shards[0].start)
        restart.start()
        assert_batch(next(stream))
        writer.flush()
        restart.join()
        assert parts[0].info().rows == 10
        for env in range(10, 16):
            write([env], 0, 10)
    assert parts[0].info().episodes == 3
    found = [data.episode(summary.id) for summary in data.episodes()]
    for number, arrays in enumerate(sorted(found, key=lambda arrays: arrays["episode"][0])):
        assert_episode(arrays, number, 10)
    assert len(found) == 16


def test_a_flush_names_the_shard_that_it_cannot_reach(shards, urls):
    with connect(urls, retry_seconds=0.2) as client, client.dataset("train").writer() as writer:
        for row in range(4):
            for env in range(3):
                writer.add(one_row(env, row), env=env)
            if row == 1:
                writer.flush()
                shards[2].kill()
        with pytest.raises(Unreachable, match=urls[2]):
            writer.flush()
        writer.add(one_row(3, 0), env=3)
        shards[2].start()
        flush_after_an_outage(writer)
        assert client.dataset("train").info().rows == 13
