import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import replaysvc
from replaysvc_client import InvalidInput, Mixture, SchemaError, connect
from replaysvc_client.torch import BatchStream, Windows
from replaysvc_client.transitions import stream_transitions
from replaysvc_core.messages import Message, decode_message, encode_message
from replaysvc_core.strings import objects

TEXTS = ["pick up the cube", "", "積み木 🧱\n", "NaN", "ends in a null\0", "x" * 70_000, "\ud800"]


def episode(rows=14):
    return {"row": np.arange(rows), "task": [TEXTS[row % len(TEXTS)] for row in range(rows)]}


def assert_right(batch):
    expected = objects(TEXTS)[np.asarray(batch["row"]) % len(TEXTS)]
    expected[~np.asarray(batch.get("sample/mask", np.ones(expected.shape, bool)))] = ""
    assert isinstance(batch["task"], np.ndarray)
    assert batch["task"].tolist() == expected.tolist()


def test_every_way_in_and_out(client, data):
    data.add_episode(episode(), id="whole")
    data.add_episode(episode(), id="whole")
    with data.writer() as writer:
        for row, task in enumerate(episode()["task"]):
            writer.add({"row": row, "task": task}, env="one")
            writer.add_batch({"row": [row] * 2, "task": [task] * 2})
    assert (data.info().fields["task"].dtype.name, data.info().episodes) == ("str", 4)
    for summary in data.episodes():
        assert data.episode(summary.id)["task"].tolist() == episode()["task"]
    with data.stream(6, 9) as stream, BatchStream(data, 6, 9) as tensors:
        batches = [next(stream), next(iter(tensors)), *data.one_pass(3, 5)]
    other = client.dataset("other")
    data.copy_to(other)
    batches += [data.sample(6, 20, mode="pad"), Mixture({data: 1, other: 1}).sample(6, 9)]
    for batch in batches:
        assert_right(batch)
    edge = data.sample(8, 20, mode="pad", fill="edge", offsets={"task": [19]})
    assert edge["task"].tolist() == [[TEXTS[13 % len(TEXTS)]]] * 8
    assert "task" not in data.statistics()


def test_windows_go_through_a_plain_data_loader(data):
    data.add_episode(episode(4))
    (batch,) = torch.utils.data.DataLoader(Windows(data, 2), batch_size=3)
    assert [list(step) for step in batch["task"]] == [TEXTS[:3], TEXTS[1:4]]


def test_transitions_carry_text(data):
    data.add_episode(episode() | {"action": np.arange(14), "reward": np.zeros(14)})
    batch = next(stream_transitions(data, 8, obs=["row", "task"], n_step=2))
    assert_right(batch["obs"])
    assert_right(batch["next_obs"])


def test_a_repeated_text_is_stored_once_a_segment_and_survives(store):
    task = "Put the bowl on the plate, " * 100
    data = store.client.dataset("train")
    for number in range(10):
        data.add_episode({"task": [task] * 500}, id=str(number))
    data.add_episode({"task": TEXTS[:5]}, id="mixed")
    data = store.restart().dataset("train")
    assert data.info().stored_bytes < 3 * len(task)
    assert set(data.episode("9")["task"]) == {task}
    assert data.episode("mixed")["task"].tolist() == TEXTS[:5]


def test_a_text_field_declared_later_is_empty_in_older_rows(store):
    store.client.dataset("train").add_episode({"obs": np.zeros(3)}, id="old")
    data = store.restart().dataset("train", fields={"note": {"dtype": str, "optional": True}})
    data.add_episode({"obs": np.zeros(2), "note": np.array(["a", "bc"])}, id="new")
    for _ in range(2):
        notes = [data.episode(id)["note"].tolist() for id in ("old", "new")]
        assert notes == [[""] * 3, ["a", "bc"]]
        data = store.restart().dataset("train")


def test_damaged_text_is_never_served(tmp_path):
    with replaysvc.open(tmp_path) as client:
        client.dataset("train").add_episode({"task": ["open the drawer"] * 3}, id="e")
    (file,) = tmp_path.glob("datasets/train/segments/*/data/task@text/c*")
    file.write_bytes(file.read_bytes().replace(b"open", b"shut"))
    with replaysvc.open(tmp_path) as client, pytest.raises(LookupError):
        client.dataset("train").episode("e")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"obs": 1.0, "task": 3}, "'task' must hold str"),
        ({"obs": "one", "task": "a"}, "'obs' must hold float32"),
        ({"obs": 1.0, "task": ["a", "b"]}, "one string"),
        ({"obs": 1.0, "task": b"a"}, "decode them"),
        ({"obs": 1.0, "task": None}, "'task'"),
    ],
)
def test_text_and_numbers_do_not_mix(data, row, message):
    with data.writer() as writer:
        for _ in range(3):
            writer.add({"obs": 1.0, "task": "a"})
        with pytest.raises(SchemaError, match=message):
            writer.add(row)
    with pytest.raises(SchemaError, match="mixes str with 3"):
        data.add_episode({"obs": [1.0, 2.0], "task": ["a", 3]})
    assert data.info().rows == 3


def test_over_plain_http(server):
    path = "/v1/datasets/train/episodes/e/rows"
    rows = [{"task": task, "x": "NaN"} for task in ("wipe", "NaN", "wipe")]
    assert server.request("POST", path, {"rows": rows}).status == 200
    tasks = [row["task"] for row in rows]
    assert server.request("GET", f"{path}?format=json").json()["task"] == tasks
    assert (
        np.load(io.BytesIO(server.request("GET", f"{path}?format=npz").body))["task"].tolist()
        == tasks
    )
    with connect(server.url) as client:
        assert client.dataset("train").info().fields["x"].dtype == "float32"


@given(st.lists(st.text(max_size=4)) | st.lists(st.binary(max_size=4), min_size=1))
def test_a_frame_carries_any_strings(values):
    data = b"".join(encode_message(Message({}, {"x": objects(values)})))
    assert decode_message(data).arrays["x"].tolist() == values


@pytest.mark.parametrize("spans", [[[0, 9]], [[0, 3], [1, 4]], [[-1, 2]], [[0, 2], [1, 2]]])
def test_spans_that_overlap_or_overrun_are_refused(spans):
    arrays = {"sample/spans/x": np.array(spans), "sample/text/x": np.full(4, 97, np.uint8)}
    with pytest.raises(InvalidInput, match="spans"):
        decode_message(b"".join(encode_message(Message({}, arrays))))
