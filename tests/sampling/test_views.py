"""The laws of views, against ones that are worked out start by start."""

import collections
import random

import numpy as np
import pytest

import replaysvc
from replaysvc_client import InvalidInput, Mixture, SampleTimeout, SchemaError
from replaysvc_client.torch import BatchStream, Windows
from replaysvc_client.transitions import stream_transitions
from replaysvc_core.sampling import episodes, groups, pool, selectors
from replaysvc_core.sampling.true_rows import TrueRows, edges_of
from support.laws import follows

pytestmark = pytest.mark.laws

LENGTHS = [5, 1, 70, 2, 9, 12, 6]
TASKS = [0, 1, 1, 2, 0, 2, None]
LENGTH = 3


def is_marked(episode, row):
    return (episode + row) % 5 < 2 and episode != 4


def priority_of(episode, row):
    return float((episode * 5 + row * 3) % 7)


def add(data, episode, count, task):
    rows = np.arange(count)
    arrays = {"obs/episode": rows * 0 + episode, "obs/row": rows, "action": rows, "reward": rows}
    arrays["marked"] = np.array([is_marked(episode, row) for row in rows])
    data.add_episode(arrays, f"e{episode}", {} if task is None else {"task": task})


def steps_of(data, episode):
    return data.episode(f"e{episode}", fields=["sample/step_id"])["sample/step_id"]


@pytest.fixture
def tasks(data):
    for episode, (count, task) in enumerate(zip(LENGTHS, TASKS, strict=True)):
        add(data, episode, count, task)
    return data


def starts_of(batch):
    return list(zip(*(batch[n][:, 0].tolist() for n in ("obs/episode", "obs/row")), strict=True))


def expected(mode, select, where, balance):
    """Each start's chance, and its importance weight."""
    unusable = LENGTH - 1 if mode == "within" else 1
    starts = [(e, row) for e, n in enumerate(LENGTHS) for row in range(n - unusable)]
    starts = [s for s in starts if not where or is_marked(*s)]
    by_group = collections.defaultdict(list)
    for start in starts:
        by_group[TASKS[start[0]] if balance else 0].append(start)
    by_group.pop(None, None)
    weigh = {
        "uniform": lambda e, row: 1 if where or mode == "within" else 1 + 1 / (LENGTHS[e] - 1),
        "recent": lambda e, row: 0.5 ** ((sum(LENGTHS[e:]) - row) / 30),
        "priority": priority_of,
    }
    law, weights = {}, {}
    for members in by_group.values():
        totals = {name: sum(weigh[name](*s) for s in members) for name in select}
        for start in members:
            chance = sum(share * weigh[n](*start) / totals[n] for n, share in select.items())
            if chance:
                law[start], weights[start] = chance / len(by_group), 1 / len(members) / chance
    return law, weights


def test_each_law_of_where_and_balance(tasks):
    for episode, count in enumerate(LENGTHS):
        priorities = [priority_of(episode, row) for row in range(count)]
        tasks.update(steps_of(tasks, episode), priority=priorities)
    tasks.flush()
    mixed = {"uniform": 0.5, "recent": 0.25, "priority": 0.25}
    for select in ({"uniform": 1}, {"recent": 1}, {"priority": 1}, mixed):
        for mode in ("within", "stitch"):
            for where, balance in (("marked", None), (None, "task"), ("marked", "task")):
                half_life = 30 if "recent" in select else None
                view = tasks.view(
                    where=where, balance=balance, select=select, recent_half_life=half_life
                )
                batch = view.sample(12_000, LENGTH, mode=mode, seed=3, fields=["obs"])
                law, weights = expected(mode, select, where, balance)
                drawn = starts_of(batch)
                assert follows(collections.Counter(drawn), law), (select, mode, where, balance)
                if select != {"uniform": 1}:
                    wanted = [weights[start] for start in drawn]
                    np.testing.assert_allclose(batch["sample/weight"], wanted, rtol=1e-4)


def test_every_batch_has_equal_shares_and_a_sequence_keeps_its_task(tasks):
    tasks.set_tags("e6", ["task=2"])
    tasks.add_tags("e5", {"task": "2"})
    with tasks.stream(7, 40, balance="task", seed=1) as stream:
        for _ in range(20):
            task = np.array([*TASKS[:-1], 2])[next(stream)["obs/episode"]]
            assert (task == task[:, :1]).all()
            assert sorted(np.bincount(task[:, 0])) == [2, 2, 3]


def test_chains_start_only_where_they_may(data):
    with data.writer() as writer:
        for number in range(60):
            writer.add({"n": number, "marked": number % 4 == 3, "is_last": number % 6 == 5})
    batch = data.sample(2000, 9, mode="chain", context=4, where="marked", seed=0)
    assert (np.diff(batch["n"]) == 1).all()
    assert set(batch["n"][:, 4]) == set(range(7, 52, 4))


def test_filters_narrow_each_other(tasks):
    def ids(view, **more):
        listed = [int(episode.id[1:]) for episode in view.episodes(**more)]
        drawn = view.sample(3000, 1, mode="within", **more)["obs/episode"]
        assert set(drawn.ravel()) == set(listed)
        return listed

    some = tasks.view(tags={"task": [0, 2]})
    assert ids(some) == [0, 3, 4, 5]
    assert ids(some.view(tags={"task": np.array([1, 2])})) == [3, 5]
    assert ids(some.view(episodes=["e0", "e2", "e4"]), episodes={"e4", "e5"}) == [4]
    assert ids(some.view(min_length=5).view(min_length=3, max_length=9)) == [0, 4]
    assert ids(some, where="marked") == [0, 5]
    assert ids(tasks, balance="task") == [0, 1, 2, 3, 4, 5]
    assert ids(tasks.view(episodes=tasks.episodes()[-2:])) == [5, 6]
    assert ids(tasks.view(since=tasks.episodes()[5].started)) == [5, 6]
    assert some.view(fields=["obs"]).sample(1, 2).keys() == {"obs/episode", "obs/row", "is_first"}
    assert some.sample(1, 4, fields=["obs"], offsets={"obs": [1]})["obs/row"].shape == (1, 1)


@pytest.mark.one_store
def test_what_cannot_be_meant_is_refused(tasks):
    for tags in ("task!=3", "task==3", "task>3", "task<=3", "!task", "task = 3", {"task": []}):
        for call in (tasks.view, tasks.episodes, lambda **given: tasks.sample(1, 1, **given)):
            with pytest.raises(InvalidInput, match="tag"):
                call(tags=tags)
    tasks.set_tags("e0", ["a>b"])
    assert [episode.id for episode in tasks.episodes(tags={"a>b": True})] == ["e0"]
    for outer, inner in (
        ({"split": "train"}, {"split": "valid"}),
        ({"episodes": ["e0"]}, {"episodes": ["e1"]}),
        ({"min_score": 2}, {"max_score": 1}),
        ({"ended": True}, {"running": True}),
        ({"fields": ["obs"]}, {"fields": ["action"]}),
        ({}, {"episodes": []}),
        ({}, {"mode": "pad"}),
    ):
        with pytest.raises(InvalidInput):
            tasks.view(**outer).view(**inner)
    with pytest.raises(InvalidInput, match="one boolean in each row"):
        tasks.sample(1, 1, where="reward")
    with pytest.raises(SchemaError, match="no field 'marekd'"):
        tasks.sample(1, 1, where="marekd")
    with pytest.raises(InvalidInput, match="online"):
        tasks.stream(1, 1, where="marked", online=True)
    with pytest.raises(SampleTimeout, match="no row to start at"):
        tasks.sample(1, 1, where="marked", episodes=["e4"], timeout=0)


@pytest.mark.parametrize("durable", [True, False])
def test_where_follows_a_mutable_field(client, tasks, durable):
    client.dataset("train", fields={"good": {"dtype": "bool", "mutable": True, "durable": durable}})
    steps, chance, labels = steps_of(tasks, 2), random.Random(0), {}
    for _ in range(6):
        new = {row: chance.random() < 0.5 for row in chance.sample(range(69), 20)}
        tasks.update(steps[[*new]], fields={"good": [*new.values()]})
        tasks.flush()
        labels |= new
        for select in ("uniform", "priority"):
            good = tasks.sample(1500, 2, where="good", select=select)["obs/row"][:, 0]
            assert set(good) == {row for row, label in labels.items() if label}
        assert set(tasks.sample(1500, 2, where="sample/set/good")["obs/row"][:, 0]) == set(labels)


def test_a_view_goes_wherever_a_dataset_is_read(client, tasks):
    view = tasks.view(tags={"task": [1, 2]}, where="marked")
    marked = [(e, row) for e in (1, 2, 3, 5) for row in range(LENGTHS[e]) if is_marked(e, row)]
    starts = [(e, row) for e, row in marked if row < LENGTHS[e] - 1]
    assert view.statistics()["obs/row"].mean == pytest.approx(np.mean([row for _, row in marked]))
    windows = Windows(view, 2)
    assert [(int(w["obs/episode"][0]), int(w["obs/row"][0])) for w in windows] == starts
    assert [start for batch in view.one_pass(4, 1) for start in starts_of(batch)] == marked
    cut = [start for batch in view.one_pass(4, 7) for start in starts_of(batch)]
    assert cut[:4] == [(1, 0), (2, 3), (2, 13), (2, 23)]
    with BatchStream(view, 500, 2, seed=0) as stream:
        assert set(starts_of(next(iter(stream)))) == set(starts)
    with stream_transitions(view, 500, obs=["obs/episode", "obs/row"], n_step=2) as stream:
        assert set(zip(*next(stream)["obs"].values(), strict=True)) == set(starts)
    assert view.copy_to(client.dataset("copy")) == 3
    assert (
        (view.info().episodes, view.info().rows)
        == (3, 83)
        == (3, client.dataset("copy").info().rows)
    )


def test_a_mixture_of_views_keeps_each_law(tasks):
    tasks.update(steps_of(tasks, 2), priority=np.arange(70) == 7)
    tasks.flush()
    sharp = tasks.view(episodes=["e2"], select="priority")
    batch = Mixture({sharp: 1, tasks.view(balance="task"): 3}).sample(24, 2, min_length=2)
    first = batch["sample/source"] == 0
    assert set(starts_of({name: a[first] for name, a in batch.items()})) == {(2, 7)}
    assert np.bincount([TASKS[e] for e in batch["obs/episode"][~first, 0]]).tolist() == [6, 6, 6]
    assert (batch["sample/weight"][~first] == 1).all()


@pytest.mark.one_store
def test_groups_across_pages_while_the_budget_erases(tmp_path, monkeypatch):
    for module in (episodes, groups, pool, selectors):
        for name, value in ("PAGE", 128), ("PAGE_BITS", 7):
            monkeypatch.setattr(module, name, value, raising=False)
    with replaysvc.open(tmp_path) as client:
        data, chance = client.dataset("train", max_steps=1500), np.random.default_rng(0)
        for turn in range(6):
            for task in range(turn, turn + 3):
                with data.writer(tags={"task": task}) as writer:
                    envs = int(chance.integers(30, 120))
                    for row in range(4):
                        marked = chance.random(envs) < 0.3
                        writer.add_batch(
                            {"task": np.full(envs, task), "n": np.full(envs, row), "marked": marked}
                        )
            held = {}
            for batch in data.one_pass(4096, 1, ids=True):
                rows = (
                    batch[name][:, 0].tolist() for name in ("sample/step_id", "task", "marked", "n")
                )
                held |= {
                    step: task
                    for step, task, marked, n in zip(*rows, strict=True)
                    if marked and n < 3
                }
            sizes = collections.Counter(held.values())
            law = {step: 1 / len(sizes) / sizes[task] for step, task in held.items()}
            for select in ("uniform", "priority"):
                batch = data.sample(
                    20_000, 1, where="marked", balance="task", select=select, ids=True, seed=turn
                )
                assert follows(collections.Counter(batch["sample/step_id"][:, 0].tolist()), law)


@pytest.mark.one_store
def test_true_rows_are_a_set():
    chance, true, members = np.random.default_rng(0), TrueRows(), np.zeros(200, bool)
    for _ in range(200):
        ranges = np.sort(chance.choice(200, 4, replace=False))
        inside = (ranges.searchsorted(np.arange(200), "right") & 1) > 0
        members = np.where(inside, chance.random(200) < 0.6, members)
        new = np.flatnonzero(members & inside)
        true.replace(ranges, edges_of(new, new + 1))
        assert (true.has(np.arange(200)) == members).all()
        assert (true.below(np.arange(200)) == members.cumsum() - members).all()
        assert (true.member(np.arange(members.sum())) == np.flatnonzero(members)).all()
        _, first, counts = true.runs(ranges[:1], ranges[3:])
        listed = [step for a, n in zip(first, counts, strict=True) for step in range(a, a + n)]
        assert listed == [step for step in range(ranges[0], ranges[3]) if members[step]]
        assert counts.all()
