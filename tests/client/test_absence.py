"""Absent values, the last step, alignment and Gymnasium's flags."""

import numpy as np
import pytest

from replaysvc_client import InvalidInput, Mixture, SchemaError
from replaysvc_client._adapters import WholeBatches
from replaysvc_client.transitions import stream_transitions
from support.cells import assert_same

OPTIONAL = {
    "hint": {"dtype": "float32", "optional": True},
    "view": {"dtype": "uint8", "shape": [40, 40], "optional": True},
    "said": {"dtype": "str", "optional": True},
    "top": {"codec": "jpeg", "shape": [16, 16, 3], "optional": True},
}
VALUES = {"hint": 2.0, "view": np.ones((40, 40), np.uint8), "said": "go"}
VALUES["top"] = np.full((16, 16, 3), 200, np.uint8)


def only_episode(data, *more):
    (summary,) = data.episodes()
    return data.episode(summary.id, fields=[*data.info().fields, *more])


@pytest.mark.parametrize("name", OPTIONAL)
def test_every_kind_of_field_keeps_its_absence_through_sealing_and_a_copy(store, name):
    data, flag = store.client.dataset("train", fields={name: OPTIONAL[name]}), f"sample/set/{name}"
    with data.writer() as writer:
        for row in range(9):
            writer.add({"obs": float(row)} | ({name: VALUES[name]} if row % 3 == 1 else {}))
    for _ in range(2):
        data.copy_to(store.client.dataset("copy"))
        for each in (data, store.client.dataset("copy")):
            assert only_episode(each)[flag].tolist() == [False, True, False] * 3
            batch = each.sample(20, 12, mode="pad", context=1, offsets={name: [-1, 0, 11]})
            rows = np.where(batch["sample/mask"], batch["obs"], -1)[:, [0, 1, 12]]
            assert np.array_equal(batch[flag], rows % 3 == 1)
            assert not batch[name][~batch[flag]].astype(bool).any()
        data = store.restart().dataset("train")


def test_an_episode_that_is_read_can_be_added_again(client):
    fields = {"hint": OPTIONAL["hint"], "label": {"dtype": "int32", "mutable": True}}
    data, other = (client.dataset(name, fields=fields) for name in "ab")
    with data.writer() as writer:
        for row in ({"hint": 1.0}, {"label": 5}, {}):
            writer.add({"obs": 0.0} | row)
    other.add_episode(only_episode(data))
    assert_same(only_episode(other), only_episode(data))
    assert only_episode(other)["sample/set/label"].tolist() == [False, True, False]


def test_a_required_field_cannot_be_absent_in_the_middle(data):
    with pytest.raises(SchemaError, match="'obs' is absent in the middle"):
        data.add_episode({"obs": np.ones(3), "sample/set/obs": [True, False, True]})
    with pytest.raises(SchemaError, match="names no field"):
        data.add_episode({"obs": np.ones(3), "sample/set/other": [True] * 3})


def write(data, how, aligned, rows):
    if how == "episode":
        names = dict.fromkeys(name for row in rows for name in row)
        data.add_episode({n: [r[n] for r in rows if n in r] for n in names}, aligned=aligned)
        return
    with data.writer(aligned=aligned) as writer:
        for row in rows:
            writer.add(row) if how == "add" else writer.add_batch({n: [v] for n, v in row.items()})


each_way = pytest.mark.parametrize("how", ["add", "batch", "episode"])


@each_way
@pytest.mark.parametrize(
    "aligned, actions, rewards",
    [("to", [1, 2, 3], [10, 20, 30]), ("action", [0, 1, 2], [10, 20, 30])],
)
def test_alignments_that_add_no_row(data, how, aligned, actions, rewards):
    write(data, how, aligned, [{"obs": n, "action": n, "reward": 10 * n} for n in (1, 2, 3)])
    rows = only_episode(data)
    assert (rows["action"].tolist(), rows["reward"].tolist()) == (actions, rewards)


@each_way
@pytest.mark.parametrize("final", [False, True])
def test_rows_aligned_from_keep_their_last_step_and_draw_only_real_moves(data, how, final):
    rows = [{"obs": n, "action": n, "reward": 10 * n} for n in (1, 2, 3)]
    write(data, how, "from", rows + [{"obs": 4}] * final)
    stored = only_episode(data, "sample/set/obs", "sample/set/action")
    assert stored["obs"].tolist() == [1, 2, 3, 3 + final]
    assert (stored["action"].tolist(), next(data.episodes()).score) == ([0, 1, 2, 3], 60)
    assert stored["sample/set/obs"].tolist() == [True, True, True, final]
    assert stored["sample/set/action"].tolist() == [False, True, True, True]
    assert sum(batch["sample/mask"].sum() for batch in data.one_pass(2, 3)) == 4
    for options in ({}, {"mode": "pad"}, {"mode": "chain"}, {"select": "priority"}):
        assert data.sample(200, 2, seed=0, **options)["action"].max() == 2 + final
    assert data.statistics()["obs"].count == 3 + final


@each_way
@pytest.mark.parametrize("word", ["terminated", "truncated"])
def test_gymnasium_flags_end_an_episode_and_are_no_observations(data, how, word):
    rows = [{"obs": n, "action": n, "terminated": False, "truncated": False} for n in (1, 2)]
    write(data, how, "from", [rows[0], rows[1] | {word: True}])
    stored = only_episode(data)
    assert stored.keys() == {"obs", "action", "is_first", "is_last", "is_terminal"}
    assert stored["is_last"].tolist() == [False, False, True]
    assert stored["is_terminal"].tolist() == [False, False, word == "terminated"]
    assert data.sample(99, 2, seed=0)["action"].max() == 1 + (word == "terminated")


@each_way
def test_done_alone_is_refused_unless_it_is_declared(client, how):
    rows = [{"obs": 1.0, "done": False}] * 2
    with pytest.raises(SchemaError, match="ambiguous"):
        write(client.dataset("a"), how, "to", rows)
    write(
        data := client.dataset(
            "b", fields={"done": {"dtype": "bool"}, "obs": {"dtype": "float32"}}
        ),
        how,
        "to",
        rows,
    )
    assert only_episode(data)["done"].tolist() == [False, False]


def test_rows_after_an_ending_are_refused(data):
    with pytest.raises(InvalidInput, match="row 1 is terminated"):
        data.add_episode({"obs": np.ones(3), "terminated": [False, True, False]})


@pytest.fixture
def half_labelled(client):
    data = client.dataset("train", fields={"action": {"dtype": "float32", "optional": True}})
    data.add_episode({"obs": np.arange(9.0), "reward": np.ones(9)})
    data.add_episode({"obs": np.arange(9.0) + 10, "reward": np.ones(9), "action": np.full(9, 7)})
    return data


def test_transitions_and_statistics_leave_out_what_is_absent(half_labelled):
    transitions = stream_transitions(half_labelled, 64, n_step=2, seed=0)
    batch = next(transitions)
    transitions.close()
    assert (batch["action"].tolist(), batch["obs"].min()) == ([7] * 64, 10)
    found = half_labelled.statistics()["action"]
    assert (found.count, found.min) == (8, 7)


def test_a_trainer_without_masks_is_told(half_labelled):
    batches = WholeBatches(half_labelled, 64, 3, fields=["obs", "action"], seed=0)
    with pytest.raises(SchemaError, match="no value for field 'action'"):
        next(batches)
    half_labelled.delete_episode(next(half_labelled.episodes()).id)
    batches = WholeBatches(half_labelled, 64, 3, fields=["obs", "action"], seed=0)
    assert next(batches).keys() == {"obs", "action", "is_first"}


def test_a_mixture_has_flags_if_any_member_has_and_the_widest_numbers(client, half_labelled):
    other = client.dataset("other")
    rows = {"obs": np.full(9, 20, np.float32), "reward": np.ones(9, np.float16)}
    other.add_episode(rows | {"action": np.full(9, 3, np.float32)})
    batch = Mixture({half_labelled: 1, other: 1}).sample(64, 2, seed=0, mode="within")
    assert (batch["obs"].dtype, batch["reward"].dtype) == (np.float64, np.float64)
    assert np.array_equal(batch["sample/set/action"][:, 1], batch["obs"][:, 1] >= 10)
