import sys

import numpy as np
import pytest

import replaysvc
from replaysvc_client import Conflict, ReplayError, SchemaError
from replaysvc_client._write.packing import Packer
from replaysvc_core import clips
from replaysvc_core.codecs import FOLLOWS
from replaysvc_core.fields.video import to_rows
from replaysvc_core.upload import Run, Runs, table_from_columns

VIDEO = {"image": {"codec": "video", "shape": [32, 48, 3]}}
PACKED = "sample/video/image"


def footage(rows, first=0):
    """Neighbours differ by far more than the codec changes them."""
    shades = (first + np.arange(rows)) * 23 % 170 + 20
    ramp = np.arange(48)[:, None] // 2 + [0, 15, 30]
    return np.broadcast_to(shades[:, None, None, None] + ramp, (rows, 32, 48, 3)).astype(np.uint8)


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).reshape(len(actual), -1).mean(1).max() < 3


def clip_lengths(data, id):
    packed = data.episode(id, fields=[PACKED])[PACKED]
    return np.diff(np.flatnonzero(packed != FOLLOWS), append=len(packed)).tolist()


@pytest.mark.parametrize("part", [np.s_[:], np.s_[:, :31, :, 2]], ids=["rgb", "odd grey"])
def test_every_way_of_reading_gives_the_same_pixels(client, part):
    pixels = footage(21)[part]
    data = client.dataset("train", fields={"image": {"codec": "video"}})
    data.add_episode({"image": pixels, "row": np.arange(21)}, id="a")
    stored = data.episode("a")["image"]
    assert_near(stored, pixels)
    assert np.array_equal(data.episode("a", 5, 11)["image"], stored[5:11])
    data.snapshot("sealed")
    with data.stream(4, 5, mode="within") as stream:
        apart = data.sample(4, 9, mode="within", offsets=dict.fromkeys(["image", "row"], (0, 8)))
        for batch in (next(stream), next(stream), apart, *data.one_pass(4, 7)):
            assert np.array_equal(batch["image"], stored[batch["row"]])


def test_clips_span_a_writers_uploads_and_outlast_sealing_restarts_and_copies(store, tmp_path):
    data = store.client.dataset("train", fields=VIDEO)
    pixels = np.stack([footage(20), footage(20, 3)], 1)
    with data.writer() as writer:
        for row, pictures in enumerate(pixels):
            for env in range(2):
                writer.add({"image": pictures[env]}, env=env)
            if row % 3 == 0:
                writer.flush()
    ids = [episode.id for episode in data.episodes()]
    before = [data.episode(id)["image"] for id in ids]
    data.snapshot("sealed")
    data = store.restart().dataset("train")
    with replaysvc.open(tmp_path / "other") as other:
        data.copy_to(other.dataset("copy"))
        for own in (data, other.dataset("copy")):
            for env, id in enumerate(ids):
                assert_near(before[env], pixels[:, env])
                assert np.array_equal(own.episode(id)["image"], before[env])
                assert clip_lengths(own, id) == [8, 8, 4]


def test_trimming_and_absence_inside_a_clip_change_no_other_frame(store):
    data = store.client.dataset("train", fields={"image": VIDEO["image"] | {"optional": True}})
    has = np.arange(14) % 8 > 1
    data.add_episode({"image": footage(14), "sample/set/image": has, "x": np.arange(14)}, id="a")
    before = data.episode("a")["image"]
    assert_near(before[has], footage(14)[has])
    assert not before[~has].any()
    store.client.dataset("train", max_steps=10, shrink=True)
    data.snapshot("sealed")
    rows = store.restart().dataset("train").episode("a")
    assert len(rows["x"]) == 11
    assert np.array_equal(rows["image"], before[rows["x"]])


def test_a_repeat_is_recognised_however_it_is_cut_and_other_pictures_conflict(client):
    data = client.dataset("train", fields=VIDEO)
    data.add_episode({"image": footage(12)}, id="a")
    data.add_episode({"image": footage(12)}, id="a")
    data.add_episode({"image": footage(20, -3)}, id="shifted")
    recut = data.episode("shifted", 3, 15, fields=[PACKED])[PACKED]
    data.add_episode({"image": recut}, id="a")
    for other in (footage(12, 1), data.episode("shifted", 4, 16, fields=[PACKED])[PACKED]):
        with pytest.raises(Conflict, match="'image'"):
            data.add_episode({"image": other}, id="a")


def test_bytes_that_are_not_whole_clips_are_refused(client):
    data = client.dataset("train", fields=VIDEO)
    data.add_episode({"image": footage(8)}, id="a")
    packed = data.episode("a", fields=[PACKED])[PACKED].tolist()
    noise = packed[0][:70] + bytes(range(1, 256)) * 99
    for bad in (packed[1:], packed[:-1], [packed[0][:-1], *packed[1:]], [b"junk"], [noise]):
        with pytest.raises(SchemaError, match="cannot take these bytes"):
            data.add_episode({"image": bad})
    assert data.info().total_episodes == 1


def test_an_upload_that_is_sent_again_starts_a_new_clip(client):
    packer = Packer(client.dataset("train", fields=VIDEO)._channel)

    def places(offset):
        table = table_from_columns({"image": footage(3, offset)})
        (table,) = packer.packed([table], Runs.of([Run("a", offset, 0, 3)]))
        return [row.place for row in to_rows(table.columns["image"])]

    assert [places(0), places(3), places(3)] == [[0, 1, 2], [3, 4, 5], [0, 1, 2]]


def test_a_damaged_clip_costs_only_its_episode(tmp_path):
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train", fields=VIDEO)
        for id in "ab":
            data.add_episode({"image": footage(12)}, id=id)
    (path,) = tmp_path.rglob("data/image/c.*")
    content = bytearray(path.read_bytes())
    content[-40] ^= 1
    path.write_bytes(content)
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train")
        data.sample(16, 12, mode="within", seed=0)
        assert [episode.id for episode in data.episodes()] == ["a"]
        assert_near(data.episode("a")["image"], footage(12))


def test_a_learner_without_pyav_is_told_what_to_install(client, monkeypatch):
    data = client.dataset("train", fields=VIDEO)
    data.add_episode({"image": footage(8)})
    clips.library.cache_clear()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ReplayError, match="pip install av"):
        data.sample(2, 2)
