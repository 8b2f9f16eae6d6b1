"""A later release's codec or kind of record plugs in at one place, and is never misread here."""

import dataclasses
import json
import shutil
import zlib
from typing import ClassVar

import numpy as np
import pytest
import zarr

import replaysvc
from replaysvc.storage import records
from replaysvc_client import StorageError
from replaysvc_core.codecs import CODECS, Codec
from replaysvc_core.messages import Message

IMAGES = np.random.default_rng(0).integers(4, size=(40, 64, 64, 3), dtype=np.uint8)


class Gzip(Codec):
    def compress(self, rows, *, sealed):
        return zlib.compress(rows.tobytes(), 1, wbits=31)

    def decompress(self, data, out):
        out[:] = zlib.decompress(data, wbits=31)

    def decoded_size(self, chunk):
        return int.from_bytes(chunk[-8:-4], "little")

    def zarr_metadata(self, dtype):
        return {"name": "gzip", "configuration": {"level": 1}}


@dataclasses.dataclass
class SampledLater(records.Sampled):
    """A new kind to the journal, which the catalog can apply as the kind that it extends."""

    required_keys: ClassVar = {"sampled_later"}
    feature: ClassVar = "sampled-later"

    def to_message(self):
        return Message({"sampled_later": self.rows})

    @classmethod
    def from_message(cls, message):
        return cls(message.header["sampled_later"])


def features(store):
    return json.loads((store / "datasets" / "train" / "manifest.json").read_text())["features"]


def crash_copy(store):
    """The files as a crash would leave them: the last records are only in the journal."""
    return shutil.copytree(store, store.with_name("crashed"))


def assert_refused(store, text):
    with pytest.raises(StorageError, match=text), replaysvc.open(store) as client:
        client.dataset("train").info()


def commit(client, record):
    dataset = client._store.store.get("train")
    dataset.changes.commit(lambda _: (record, None), set())


def test_a_codec_is_one_entry_of_the_table(tmp_path, monkeypatch):
    store = tmp_path / "store"
    monkeypatch.setitem(CODECS, "gzip", Gzip())
    image = {"dtype": "uint8", "shape": [64, 64, 3], "codec": "gzip"}
    with replaysvc.open(store) as client:
        data = client.dataset("train", fields={"image": image})
        data.add_episode({"image": IMAGES}, id="a")
        assert features(store) == ["codec:gzip"]
        crashed = crash_copy(store)
    for directory in (store, crashed):
        with replaysvc.open(directory) as client:
            data = client.dataset("train")
            assert np.array_equal(data.episode("a")["image"], IMAGES)
            with data.stream(2, 40, mode="within") as stream:
                assert np.array_equal(next(stream)["image"], [IMAGES, IMAGES])
    (segment,) = (store / "datasets" / "train" / "segments").iterdir()
    array = zarr.open_group(segment, mode="r")["data/image"]
    assert array.compressors[0].to_dict()["name"] == "gzip"
    assert np.array_equal(array[:], IMAGES)
    monkeypatch.undo()
    assert_refused(store, "codec:gzip")


def test_a_records_feature_is_listed_before_the_record_is_written(tmp_path, monkeypatch):
    store = tmp_path / "store"
    records.RECORDS.append(SampledLater)
    try:
        with replaysvc.open(store) as client:
            client.dataset("train", limiter={"ratio": 1})
            assert features(store) == []
            commit(client, SampledLater(7))
            crashed = crash_copy(store)
        assert features(crashed) == ["sampled-later"]
        with replaysvc.open(crashed) as client:
            assert client.dataset("train").info().limiter["sampled_rows"] == 7
    finally:
        records.RECORDS.remove(SampledLater)
    assert_refused(store, "sampled-later")


def test_an_unknown_record_is_refused_even_without_a_feature(tmp_path, monkeypatch):
    store = tmp_path / "store"
    monkeypatch.setattr(SampledLater, "feature", None)
    with replaysvc.open(store) as client:
        client.dataset("train", limiter={"ratio": 1})
        commit(client, SampledLater(7))
        crashed = crash_copy(store)
    assert_refused(crashed, "sampled_later")
