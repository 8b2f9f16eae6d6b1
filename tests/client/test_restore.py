"""Rolling a dataset back under its own name."""

import itertools
import threading

import pytest

from replaysvc_client import InvalidInput, NotFound
from support.cells import assert_episode, one_row, rows
from support.disk import Disk, open_on
from support.effort import thorough
from support.shards import open_shards

pytestmark = pytest.mark.laws


def ids(data):
    return {episode.id: episode.step_id for episode in data.episodes()}


def test_writers_streams_and_updates_go_on_after_a_restore(client, data):
    data.add_episode(rows(0, 5), id="old")
    data.put_weights({"w": [1.0]})
    with data.writer() as writer, data.stream(32, 2, ids=True, prefetch=0) as stream:

        def write(envs, start, stop):
            for row, env in itertools.product(range(start, stop), envs):
                writer.add(one_row(env, row), env)
            writer.flush()

        write([1], 0, 3)
        then = ids(snapshot := data.snapshot("a"))
        write([1], 3, 6)
        write([2], 0, 4)
        data.delete_episode("old")
        replaced, steps = ids(data), next(stream)["sample/step_id"]
        kept = data.restore(snapshot)
        assert (ids(data), ids(kept), kept.info().rows) == (then, replaced, 10)
        assert set(next(stream)["episode"].flat) == {0, 1}
        data.update(steps, priority=2)
        data.flush()
        write([1, 2], 6, 8)
        assert sorted(episode.rows for episode in data.episodes()) == [3, 3, 3, 5]
        assert len({*ids(data).values(), *replaced.values()}) == 5
    assert_episode(data.episode("old"), 0, 5)
    data.restore(kept.name)
    assert (ids(data), len(data.snapshots()), data.get_weights()[0]) == (replaced, 3, 1)
    with pytest.raises(NotFound):
        data.restore("b")
    with pytest.raises(InvalidInput, match="is no snapshot of"):
        data.restore(client.dataset("a"))


def test_each_acknowledged_episode_is_kept_or_comes_after(client, data):
    data.add_episode(rows(0, 2), id="0")
    data.snapshot("a")
    stop, begun, stored = threading.Event(), threading.Event(), {"0"}

    def write():
        while not stop.is_set():
            stored.add(client.dataset("train").add_episode(rows(1, 2)))
            begun.set()

    (thread := threading.Thread(target=write)).start()
    begun.wait()
    kept = [data.restore("a") for _ in range(2)]
    stop.set()
    thread.join()
    assert set().union(*map(ids, (data, *kept))) == stored


def test_shards_that_were_added_since_are_emptied(tmp_path):
    with open_shards(tmp_path, range(2)) as client:
        client.dataset("train").add_episode(rows(0, 2), id="0")
        client.dataset("train").snapshot("a")
    with open_shards(tmp_path) as client:
        data = client.dataset("train", max_steps=500)
        for number in range(1, 12):
            data.add_episode(rows(number, 2), id=str(number))
        assert (data.restore("a").info().episodes, [*ids(data)], data.info().max_steps) == (
            12,
            ["0"],
            0,
        )


def test_a_crash_anywhere_leaves_one_state_or_the_other_and_every_snapshot():
    disk, moments = Disk(), []
    data = open_on(disk)[1].dataset("train")
    data.add_episode({"obs": [1.0, 2.0]}, id="old")
    data.snapshot("a")
    data.add_episode({"obs": [3.0, 4.0]}, id="new")
    disk.fault = lambda _, call: (
        moments.append(disk.copy()) if thorough() or call == "rename" else None
    )
    data.restore("a")
    seen = set()
    for number, moment in enumerate([*moments, disk]):
        for after in (
            moment.after_kill(),
            moment.after_power_loss(),
            moment.after_power_loss(number),
        ):
            client = open_on(after.copy())[1]
            held, kept = ids(data := client.dataset("train")), [s.name for s in data.snapshots()]
            assert [*ids(client.dataset("train@a"))] == ["old"] and not data.info().damage
            assert "new" in held or "new" in ids(client.dataset(f"train@{kept[1]}"))
            seen.add(tuple(held))
    assert seen == {("old",), ("old", "new")} and [*held] == ["old"]
