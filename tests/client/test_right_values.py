"""Nothing given to a writer is lost, moved or rounded away, and no filler is taken for data."""

import numpy as np
import pytest

from replaysvc_client import SchemaError

NOW = 1_790_000_000.0


def only_episode(data):
    (summary,) = data.episodes()
    return summary, data.episode(summary.id)


@pytest.mark.parametrize("name", ["reward", "rewards"])
def test_each_agents_reward_counts(data, name):
    with data.writer() as writer:
        writer.add({"obs": [0.0], name: {"red": 0, "blue": 0}})
        writer.add({"obs": [0.0], name: {"red": 1, "blue": 2}, "discount": {"red": 1}})
        writer.add({"obs": [0.0], name: {"red": 0.5, "blue": 0}, "discount": {"red": 0.5}})
    fields = data.info().fields
    for part in (f"{name}/red", "discount/red"):
        assert (fields[part].role, fields[part].dtype) == ("extra", "float32")
    assert only_episode(data)[0].score == 3.5


def test_the_terms_of_a_reward_are_not_counted_twice(data):
    data.add_episode({"reward": [0, 3], "reward/speed": [0, 2], "reward/alive": [0, 1]})
    assert only_episode(data)[0].score == 3


@pytest.mark.parametrize("name", ["logprob", "log_prob", "logp", "action_logprob", "logprob/arm"])
@pytest.mark.parametrize("batched", [False, True])
def test_a_log_probability_moves_with_its_action(data, name, batched):
    with data.writer(aligned="action") as writer:
        for step in range(1, 5):
            row = {"obs": [0.0], "action": step, name: -1.0 * step}
            writer.add_batch(
                {key: [value] for key, value in row.items()}
            ) if batched else writer.add(row)
    rows = only_episode(data)[1]
    assert rows["action"].tolist() == (-rows[name]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("way", ["add", "add_batch", "add_episode"])
def test_nan_in_row_0_is_no_action_and_no_reward(data, way):
    column = [np.nan, 1.0, 1.0]
    given = {"obs": column, "action": [[v] for v in column], "reward": column, "discount": column}
    given["log_cost"] = column
    with data.writer() as writer:
        for row in range(3) if way != "add_episode" else ():
            pick = row if way == "add" else slice(row, row + 1)
            getattr(writer, way)({name: values[pick] for name, values in given.items()})
    for _ in range(2 * (way == "add_episode")):
        data.add_episode(given, id="e")
    summary, rows = only_episode(data)
    assert (summary.score, summary.logs) == (2, {"log_cost": 2})
    assert [rows[name][0].item() for name in ("action", "reward", "discount")] == [0, 0, 1]
    assert np.isnan(rows["obs"][0])


def test_nan_passes_for_row_0s_discrete_action_and_stays_in_later_rows(data):
    with data.writer() as writer:
        for _ in range(2):
            writer.add({"obs": 0.0, "action": np.nan, "reward": np.nan, "is_first": True})
            writer.add({"obs": 0.0, "action": 2, "reward": np.nan})
    assert data.info().fields["action"].dtype == "int64"
    assert np.isnan([episode.score for episode in data.episodes()]).all()


def test_statistics_leave_out_the_fillers_of_interleaved_episodes(data):
    with data.writer() as writer:
        for step in range(9):
            first = np.arange(3) == step % 4 if step else np.ones(3, bool)
            action = np.where(first[:, None], 0, np.full((3, 300), 45.0))
            writer.add_batch(
                {"obs": first * 1.0, "action": action, "reward": first - 1.0, "is_first": first}
            )
    found, info = data.statistics(), data.info()
    assert (found["action"].count, found["reward"].count, found["obs"].count) == (
        info.steps,
        info.steps,
        info.rows,
    )
    assert (found["action"].min.min(), found["action"].std.max(), found["reward"].max) == (
        45,
        0,
        -1,
    )


@pytest.mark.parametrize(
    ("name", "values", "dtype"),
    [
        ("when", NOW + np.arange(9) / 30, "float64"),
        ("when", [0.0, NOW + 0.25, NOW + 0.5], "float64"),
        ("uptime", 912_345.01 + np.arange(9) / 100, "float64"),
        ("timestamp", np.arange(9) / 30, "float64"),
        ("camera/stamp", [[NOW, NOW + 0.01]] * 3, "float64"),
        ("speed", 1000.1 + np.arange(9), "float32"),
    ],
)
def test_plain_numbers_that_float32_would_merge_keep_their_bits(client, name, values, dtype):
    values = np.asarray(values).tolist()
    with client.dataset("rows").writer() as writer:
        for value in values:
            writer.add({name: value})
    client.dataset("whole").add_episode({name: values})
    for dataset in ("rows", "whole"):
        stored = only_episode(client.dataset(dataset))[1][name]
        assert stored.dtype == dtype
        assert np.array_equal(stored, np.array(values, dtype))


def test_times_in_json_keep_their_bits(server):
    path, times = "/v1/datasets/train/episodes/e/rows", [1_790_000_000_001, 1_790_000_000_002]
    server.request("POST", path, {"rows": [{"ms": time, "s": time / 1000} for time in times]})
    stored = server.request("GET", f"{path}?format=json").json()
    assert (stored["ms"], stored["s"]) == (times, [time / 1000 for time in times])


def test_flags_and_a_reward_may_come_late_and_a_discount_follows_from_terminals(client):
    data = client.dataset("bare")
    data.add_episode({"obs": np.zeros(2)}, id="old")
    data.add_episode(
        {"obs": np.zeros(2), "reward": [0, 2], "is_last": [0, 1], "is_terminal": [0, 1]}
    )
    assert [episode.score for episode in data.episodes()] == [0, 2]
    data = client.dataset("dreamer")
    data.add_episode({"discount": [1, 1], "is_terminal": [0, 0], "is_last": [0, 1]})
    data.add_episode({"is_terminal": [0, 0, 1]}, id="new")
    assert data.episode("new")["discount"].tolist() == [1, 1, 0]
    with pytest.raises(SchemaError, match="missing"):
        data.add_episode({"discount": [1, 1]})
