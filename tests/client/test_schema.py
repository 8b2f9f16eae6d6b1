"""Which values are taken, as what, and which are refused."""

import numpy as np
import pytest
import torch

from replaysvc_client import Conflict, InvalidInput, SchemaError
from support.cells import assert_same, rows

DTYPES = [
    "bool",
    "float16",
    "float32",
    "float64",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
]


def stored(data, arrays):
    result = data.episode(data.add_episode(arrays))
    del result["is_first"]
    return result


def test_every_dtype_keeps_every_bit(store):
    random = np.random.default_rng(0)
    arrays = {}
    for dtype in DTYPES:
        for size in (3, 1100):
            noise = np.frombuffer(random.bytes(50 * size * np.dtype(dtype).itemsize), dtype)
            noise = noise.view(np.uint8) > 127 if dtype == "bool" else noise
            arrays[f"{dtype} {size}"] = noise.reshape(50, size)
    arrays["special"] = np.array([np.nan, np.inf, -np.inf, -0.0, 5e-324] * 10)
    arrays["wide"] = np.full(50, 2**53 + 1)
    assert_same(stored(store.client.dataset("train"), arrays), arrays)
    data = store.restart().dataset("train")
    assert_same(data.episode(next(data.episodes()).id, fields=list(arrays)), arrays)
    batch = data.sample(1, 50, mode="within", fields=list(arrays))
    assert_same({name: batch[name][0] for name in arrays}, arrays)


def test_any_memory_layout_comes_back_as_it_looked(data):
    rgba = np.random.default_rng(0).integers(0, 255, (5, 24, 24, 4), np.uint8)
    arrays = {
        "flipped": rgba[:, ::-1],
        "transposed": rgba.transpose(0, 2, 1, 3),
        "rgb": rgba[..., :3],
        "fortran": np.asfortranarray(rgba[:, :3, :2, 0]),
        "big endian": np.arange(10, dtype=">f4").reshape(5, 2),
        "broadcast": np.broadcast_to(np.int16(7), (5, 2)),
    }
    with data.writer() as writer:
        for row in range(5):
            writer.add({name: column[row] for name, column in arrays.items()})
    data.add_episode(arrays)
    for summary in data.episodes():
        result = data.episode(summary.id)
        assert all(np.array_equal(result[name], column) for name, column in arrays.items())
    assert data.info().episodes == 2


def test_torch_tensors(data):
    result = stored(
        data,
        {
            "half": torch.tensor([1.5, 2.5], dtype=torch.bfloat16),
            "grad": torch.ones(2, 3, requires_grad=True),
            "list": [torch.tensor([1, 2]), torch.tensor([3, 4])],
        },
    )
    expected = {"half": np.float32([1.5, 2.5]), "grad": np.ones((2, 3), np.float32)}
    assert_same(result, expected | {"list": np.int64([[1, 2], [3, 4]])})


def test_untyped_values_and_nested_names(data):
    result = stored(
        data,
        {
            "obs": {"x": [0.1, 0.2], "deep": {"n": [1, 2**53 + 1]}},
            "reward": [[0], [1]],
            "discount": np.array([1, 0]),
            "is_last": [[False], [True]],
        },
    )
    expected = {"obs/x": np.float32([0.1, 0.2]), "obs/deep/n": np.int64([1, 2**53 + 1])}
    scalars = {"reward": np.float32([0, 1]), "discount": np.float32([1, 0])}
    assert_same(result, expected | scalars | {"is_last": np.array([False, True])})


def test_a_declared_float64_gets_all_of_a_python_float(client):
    data = client.dataset("train", fields={"x": {"dtype": "float64"}})
    with data.writer() as writer:
        writer.add({"x": 0.1})
    assert data.episode(next(data.episodes()).id)["x"].tolist() == [0.1]


def test_odd_field_names_survive_sealing(store):
    names = [
        "a",
        "A",
        "a/b",
        "a.b",
        "a b",
        "a\\b",
        "..",
        "zarr.json",
        "__x",
        "観測",
        "a,b",
        "é" * 128,
    ]
    arrays = {name: np.full(2, number) for number, name in enumerate(names)}
    store.client.dataset("train").add_episode(arrays, id="e")
    assert_same(store.restart().dataset("train").episode("e", fields=names), arrays)


@pytest.mark.parametrize(
    ("dtype", "value", "fits"),
    [
        ("float32", np.float64(0.1), True),
        ("float32", np.float64(1e39), False),
        ("float16", 70000.0, False),
        ("float32", 2**24, True),
        ("float32", 2**24 + 1, False),
        ("float64", 2**63 - 1, False),
        ("int64", 2.0, True),
        ("int64", 0.5, False),
        ("int64", np.nan, False),
        ("int64", 2.0**63, False),
        ("int64", np.uint64(2**63), False),
        ("uint64", -1, False),
        ("uint64", 2**64 - 1, True),
        ("uint8", 255, True),
        ("uint8", 300, False),
        ("int8", np.uint8(200), False),
        ("bool", 1, True),
        ("bool", 2, False),
        ("float32", True, True),
    ],
)
def test_conversion_loses_only_float_rounding(client, dtype, value, fits):
    data = client.dataset("train", fields={"x": {"dtype": dtype}})
    with data.writer() as writer:
        for _ in range(3):
            writer.add({"x": type(value)(0)})
        for write in (lambda: writer.add({"x": value}), lambda: data.add_episode({"x": [value]})):
            if fits:
                write()
            else:
                with pytest.raises(SchemaError, match=f"'x' is {dtype}"):
                    write()
    last = [data.episode(summary.id)["x"][-1] for summary in data.episodes()]
    assert last == ([np.dtype(dtype).type(value)] * 2 if fits else [0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": None}, r"'obs' is missing: expected float32 \[3\]"),
        ({"extra": np.zeros(10)}, "'extra' is unknown"),
        ({"obs": np.zeros((10, 4), np.float32)}, r"'obs'.*float32 \[3\].*float32 \[4\]"),
        ({"reward": np.zeros(11)}, "'reward' has 11 rows.*10"),
        ({"reward": 1.0}, "'reward' is a single value"),
        ({"obs": [[1.0], [1.0, 2.0]] * 5}, "'obs' is not a rectangular array"),
        ({"obs": ["a"] * 10}, "'obs' must hold"),
        ({"obs": np.zeros((10, 3), complex)}, "'obs' must hold"),
    ],
)
def test_a_bad_episode_is_refused_by_name(data, change, message):
    data.add_episode(rows(1, 10))
    arrays = {name: value for name, value in (rows(2, 10) | change).items() if value is not None}
    with pytest.raises(SchemaError, match=message):
        data.add_episode(arrays)
    assert data.info().total_episodes == 1


@pytest.mark.parametrize(
    "arrays",
    [
        {},
        {"x": []},
        {"sample/x": [1]},
        {"": [1]},
        {3: [1]},
        {"x": np.zeros((2, 0))},
        {"x" * 300: [1]},
        [1],
    ],
)
def test_a_refused_first_write_creates_no_dataset(client, data, arrays):
    with pytest.raises(InvalidInput):
        data.add_episode(arrays)
    assert client.datasets() == []


@pytest.mark.parametrize("placeholder", [{}, {"action": 0}])
def test_row_0_may_lack_fields_across_a_restart(store, placeholder):
    store.client.dataset("train").add_episode(
        {"obs": [[1.0]]} | {name: [value] for name, value in placeholder.items()}, id="lone"
    )
    data = store.restart().dataset("train")
    with data.writer() as writer:
        for _ in range(2):
            writer.add({"obs": [1.0], "is_first": True} | placeholder)
            writer.flush()
            writer.add({"obs": [2.0], "action": [0.5, 0.25], "reward": 0.5, "discount": 0.0})
    for _ in range(2):
        for summary in data.episodes():
            episode = data.episode(summary.id)
            assert episode["action"].tolist() == [[0, 0], [0.5, 0.25]][: summary.rows]
            assert episode["reward"].tolist() == [0, 0.5][: summary.rows]
            assert episode["discount"].tolist() == [1, 0][: summary.rows]
        assert data.info().rows == 5
        data = store.restart().dataset("train")


def test_an_optional_field_can_be_added_later(store):
    data = store.client.dataset("train")
    data.add_episode(rows(1, 3), id="old")
    with pytest.raises(Conflict, match="optional"):
        store.client.dataset("train", fields={"value": {"dtype": "float32"}})
    optional = {"dtype": "float32", "optional": True}
    store.client.dataset("train", fields={"value": optional, "latent": optional | {"shape": [512]}})
    data.add_episode(rows(2, 3) | {"value": [1, 1, 1], "latent": np.ones((3, 512))}, id="new")
    for _ in range(2):
        batch = data.sample(32, 4, seed=0)
        assert np.array_equal(batch["value"], batch["episode"] == 2)
        assert np.array_equal(batch["latent"].mean(-1), batch["value"])
        assert not data.episode("old")["latent"].any()
        data = store.restart().dataset("train")


def test_a_stored_field_cannot_be_declared_otherwise(client, data):
    data.add_episode(rows(1, 3))
    client.dataset("train", fields=data.info().fields)
    with pytest.raises(Conflict, match=r"'obs' is stored as float32 \[3\]"):
        client.dataset("train", fields={"obs": {"dtype": "float64", "shape": [3]}})


def test_declaring_an_observation_closes_the_list_of_observations(client):
    data = client.dataset("closed", fields={"obs": {"dtype": "float32"}})
    with pytest.raises(SchemaError, match="'other' is unknown"):
        data.add_episode({"obs": [1, 2], "other": [1, 2]})
    data.add_episode({"obs": [1, 2], "reward": [0, 1]})
    data = client.dataset("open", fields={"action": {"dtype": "int64", "classes": 2}})
    data.add_episode({"obs": [1, 2], "action": [0, 1]})
    with pytest.raises(SchemaError, match=r"2 classes.*got 2"):
        data.add_episode({"obs": [1, 2], "action": [0, 2]})
    assert data.info().fields["action"].classes == 2


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"dtype": "complex64"},
        {"dtype": None},
        {"dtype": "f4", "shape": [-1]},
        {"dtype": "f4", "role": "x"},
        {"dtype": "f4", "shpae": []},
    ],
)
def test_a_bad_declaration_names_its_field(client, spec):
    with pytest.raises(InvalidInput, match="'x'"):
        client.dataset("train", fields={"x": spec})


def test_log_fields_are_optional_summed_and_not_sampled(data):
    data.add_episode({"analog_stick": [1.0, 2.0], "action": [0, 1]})
    logs = {"log_wood": [1, 2], "log/a": [0.5, 0.5], "info/log_map": np.ones((2, 3))}
    data.add_episode({"analog_stick": [1.0, 2.0], "action": [0, 1]} | logs)
    assert [s.logs for s in data.episodes()] == [
        {"log_wood": 0, "log/a": 0},
        {"log_wood": 3, "log/a": 1},
    ]
    assert sorted(data.sample(1, 2)) == ["action", "analog_stick", "is_first"]
    assert sorted(data.sample(1, 2, fields=["log_wood"])) == ["is_first", "log_wood"]
    roles = {name: field.role for name, field in data.info().fields.items()}
    others = {"analog_stick": "observation", "action": "action", "is_first": "extra"}
    assert roles == dict.fromkeys(logs, "log") | others


def test_precision_narrows_what_fits(client):
    data = client.dataset("train", precision=16)
    arrays = {"f": np.float64([0.5, 1]), "i": np.int64([1, 2]), "u": np.uint8([1, 2])}
    assert [str(a.dtype) for a in stored(data, arrays).values()] == ["float16", "int16", "uint8"]
    with pytest.raises(SchemaError, match="40000"):
        data.add_episode(arrays | {"i": np.int64([1, 40000])})
    client.dataset("wide").add_episode(arrays)
    with pytest.raises(Conflict, match="'f' is already stored"):
        client.dataset("wide", precision=32)
