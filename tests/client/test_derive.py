"""Fields that are derived after their rows were stored, and fields that are dropped."""

import dataclasses

import numpy as np
import pytest

from replaysvc.engine.upkeep import revision
from replaysvc_client import Conflict, SchemaError
from replaysvc_client._write import deriving
from support.disk import Disk, open_on
from support.effort import thorough
from support.shards import open_shards

pytestmark = pytest.mark.laws

KINDS = {
    "vector": (None, lambda n: np.stack([n, -n], 1).astype(np.float32)),
    "wide": (None, lambda n: np.float32(n[:, None] + np.arange(400))),
    "text": (None, lambda n: [f"row {one}" for one in n]),
    "half": ({"dtype": "bfloat16", "shape": [600]}, lambda n: (n[:, None] + np.arange(600)) % 256),
    "tokens": ({"dtype": "int16", "shape": [None]}, lambda n: [np.full(one % 3, one) for one in n]),
    "thumb": ({"codec": "jpeg"}, lambda n: np.tile(np.uint8(n % 2 * 255)[:, None, None], (8, 8))),
}


def add(data, number, count=10):
    n = np.arange(count) + 100 * number
    image = np.tile(np.uint8(n % 251)[:, None, None], (40, 40))
    data.add_episode({"n": n, "image": image, "reward": np.ones(count)}, f"e{number}")


def derive(data, name, **options):
    return data.derive(
        name, lambda rows: KINDS[name][1](rows["n"]), ["n"], progress=False, **options
    )


def check(data, name):
    """The rows that have the field, which must be right."""
    found = []
    for summary in data.episodes():
        rows = data.episode(summary)
        is_set, values = rows[f"sample/set/{name}"], rows[name]
        assert not any(np.any(value) for value in values[~is_set])
        for value, wanted in zip(values[is_set], KINDS[name][1](rows["n"][is_set]), strict=True):
            np.testing.assert_array_equal(
                value[: len(wanted)] if name == "tokens" else value, wanted
            )
        found += rows["n"][is_set].tolist()
    return sorted(found)


def test_each_kind_is_derived_for_the_rows_that_lack_it(client, data):
    add(data, 0), add(data, 1)
    data.snapshot("before")
    for name, (declared, _) in KINDS.items():
        if declared:
            client.dataset("train", fields={name: declared | {"optional": True}})
        assert derive(data.view(episodes=["e1"]), name, batch_size=4) == 10
    add(data, 2), add(data, 1)
    for name in KINDS:
        assert check(data, name) == [*range(100, 110)]
        assert set(data.sample(50, 2, where=f"sample/set/{name}")["n"][:, 0] // 100) == {1}
        assert (derive(data, name), derive(data, name)) == (20, 0)
        assert len(check(data, name)) == len(check(data.fork(name), name)) == 30
    assert data.statistics()["vector"].max.tolist() == [209, 0]
    assert data.statistics(lifetime=True)["vector"].mean.tolist() == [104.5, -104.5]
    assert "vector" not in client.dataset("train@before").info().fields


def test_what_was_worked_out_before_a_failure_stays(data, capsys):
    add(data, 0, 30)

    def stopping(rows):
        if rows["n"][0] >= 16:
            raise KeyboardInterrupt
        return KINDS["wide"][1](rows["n"])

    with pytest.raises(KeyboardInterrupt):
        data.derive("wide", stopping, ["n"], 8)
    assert "8 of 30 rows" in capsys.readouterr().err
    assert check(data, "wide") == [*range(16)]
    assert derive(data, "wide") == 14
    for name, fn, error in (
        ("short", lambda rows: rows["n"][1:], SchemaError),
        ("image", lambda rows: rows["n"], Conflict),
        ("log/late", lambda rows: rows["n"], SchemaError),
    ):
        with pytest.raises(error, match=name):
            data.derive(name, fn, ["n"])
    assert "short" not in data.info().fields


def test_an_absent_input_is_never_taken_for_zero(client):
    data = client.dataset("train", fields={"hint": {"dtype": "float32", "optional": True}})
    given = {"obs": [1.0, 2.0, 3.0], "action": [4, 5, 6], "hint": [7.0, 0.0, 9.0]}
    data.add_episode(given | {"sample/set/hint": [True, False, True]}, "a", aligned="from")
    for inputs, wanted in (
        (["obs"], [1, 1, 1, 0]),
        (["hint"], [1, 0, 1, 0]),
        (["action"], [0, 1, 1, 1]),
        (["obs", "action"], [1, 1, 1, 0]),
        (["hint", "sample/set/hint"], [1, 1, 1, 1]),
    ):
        assert data.derive("z", lambda rows, name=inputs[0]: rows[name], inputs) == sum(wanted)
        assert data.episode("a")["sample/set/z"].tolist() == wanted
        data.drop_field("z")


def test_a_stream_sees_values_that_come_after_their_rows(data):
    add(data, 0), add(data, 1)
    data.view(episodes=["e0"]).derive("z", lambda rows: rows["n"] + 1, ["n"])
    with data.stream(40, 2, prefetch=1, fields=["n", "z"]) as stream:
        for _ in range(20):
            batch = next(stream)
            assert (batch["z"] == (batch["n"] + 1) * (batch["n"] < 100)).all()
        data.derive("z", lambda rows: rows["n"] + 1, ["n"])
        batch = [next(stream) for _ in range(6)][-1]
    assert (batch["z"] == batch["n"] + 1).all() and batch["sample/set/z"].all()


def test_a_second_copy_brings_what_has_been_derived_since(client, data):
    add(data, 0), add(data, 1)
    derive(data.view(episodes=["e0"]), "wide")
    data.copy_to(copy := client.dataset("copy"))
    for name in ("wide", "text"):
        derive(data, name)
    data.copy_to(copy)
    assert len(check(copy, "wide")) == len(check(copy, "text")) == 20
    data.drop_field("wide")
    data.derive("wide", lambda rows: KINDS["wide"][1](rows["n"] + 1), ["n"])
    with pytest.raises(Conflict, match="other values of field 'wide'"):
        data.copy_to(copy)


def test_a_dropped_field_stays_in_snapshots_and_never_comes_back(client, data):
    client.dataset("train", fields={"label": {"dtype": "int32", "mutable": True}})
    add(data, 0), derive(data, "vector"), add(data, 1)
    data.update(data.episodes()[0].step_id + np.arange(5), fields={"label": np.ones(5, int)})
    kept, fields = data.snapshot("kept"), data.info().fields
    add(data, 2)
    for name in ("image", "vector", "label"):
        data.drop_field(name)
        assert name not in data.sample(2, 2) and kept.episode("e0")[name].any()
        spec = {"dtype": fields[name].dtype, "shape": fields[name].shape, "optional": True}
        client.dataset("train", fields={name: spec | {"mutable": name == "label"}})
        for each in (data, data.fork(name)):
            (batch,) = each.one_pass(9, 10)
            assert not (batch[name].any() or batch[f"sample/set/{name}"].any())
    for name in ("reward", "is_first", "typo"):
        with pytest.raises(SchemaError, match=name):
            data.drop_field(name)


def files_of(store, field):
    found = store.directory.glob(f"datasets/*/segments/*/data/{field}/c.*")
    return {path.stat().st_ino for path in found}


def test_other_files_stay_and_a_dropped_fields_go(store):
    for number in range(3):
        add(store.client.dataset("train"), number)
    data = store.restart().dataset("train")
    images, size = files_of(store, "image"), data.info().stored_bytes
    derive(data, "wide")
    assert files_of(store, "image") == images and files_of(store, "wide")
    data = store.restart().dataset("train")
    assert len(check(data, "wide")) == 30
    data.drop_field("wide")
    assert (files_of(store, "image"), files_of(store, "wide")) == (images, set())
    assert data.info().stored_bytes == size and not store.restart().dataset("train").info().damage


@pytest.mark.parametrize("store", ["embedded"], indirect=True)
def test_a_field_that_dwarfs_its_segment_is_stored_in_smaller_ones(store, monkeypatch):
    monkeypatch.setattr(revision, "_FIELD_BYTES", 10_000)
    monkeypatch.setattr("replaysvc.engine.upkeep.compaction._SEGMENT_RAW_BYTES", 40_000)
    monkeypatch.setattr(deriving, "_PORTION_BYTES", 20_000)
    for number in range(6):
        store.client.dataset("train").add_episode({"n": np.arange(10) + 100 * number})
    data = store.restart().dataset("train")
    assert derive(data, "wide", batch_size=7) == len(check(data, "wide")) == 60
    assert len(files_of(store, "wide")) > 1


def test_a_crash_anywhere_loses_nothing_acknowledged_and_brings_nothing_back():
    disk, moments = Disk(), []
    client = open_on(disk)[1]
    add(data := client.dataset("train"), 0, 4)
    data.snapshot("sealed")
    add(data, 1, 4)
    stage = ["deriving"]
    disk.fault = lambda _, call: (
        moments.append((stage[0], disk.copy())) if thorough() or call == "rename" else None
    )
    derive(data, "wide")
    moments.append(("derived", disk.copy()))
    stage[0] = "dropping"
    data.drop_field("wide")
    seen = set()
    for number, (when, moment) in enumerate([*moments, ("dropped", disk.copy())]):
        for after in moment.after_kill(), moment.after_power_loss(number):
            data = open_on(after.copy())[1].dataset("train")
            held = len(check(data, "wide")) if "wide" in data.info().fields else None
            allowed = {"deriving": (None, 0, 4, 8), "derived": (8,), "dropping": (8, None)}
            assert held in allowed.get(when, (None,)), when
            assert derive(data, "wide") == 8 - (held or 0)
            assert len(check(data, "wide")) == 8 and not data.info().damage
            seen.add(held)
    assert seen == {None, 0, 4, 8}


def test_a_shard_keeps_a_field_that_a_newer_schema_only_lacks(tmp_path):
    with open_shards(tmp_path) as client:
        for number in range(6):
            add(data := client.dataset("train"), number)
        derive(data, "vector")
        shards = data._channel._to._dataset
        shared = shards.agree(None).shared
        fields = {name: field for name, field in shared.schema.fields.items() if name != "vector"}
        # As a first shard would have it that came back from an older archive.
        older = dataclasses.replace(shared.schema, fields=fields, declared=frozenset())
        shards.agree(dataclasses.replace(shared, schema=older))
        assert len(check(data, "vector")) == 60
