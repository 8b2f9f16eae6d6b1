import json

import numpy as np
import pytest

import replaysvc
from replaysvc_client import Conflict, Mixture, SchemaError
from replaysvc_core import assemble
from support.cameras import assert_near, decode, encode, frames

JPEG = {"codec": "jpeg", "quality": 90}
FILES = "sample/jpeg/image"


def files_of(data, id):
    return data.episode(id, fields=[FILES])[FILES].tolist()


@pytest.mark.parametrize("channels", [np.s_[:], np.s_[2], np.s_[2:]], ids=["rgb", "grey", "grey1"])
@pytest.mark.parametrize("declared", [True, False], ids=["shaped", "unshaped"])
def test_pixels_come_back_near_and_every_way_of_reading_agrees(client, channels, declared):
    pixels = frames(20)[..., channels]
    spec = JPEG | ({"dtype": "uint8", "shape": pixels.shape[1:]} if declared else {})
    data = client.dataset("train", fields={"image": spec})
    with data.writer() as writer:
        for row, picture in enumerate(pixels):
            writer.add({"image": picture, "row": row})
    (episode,) = data.episodes()
    stored = data.episode(episode.id)["image"]
    assert_near(stored, pixels, 2)
    assert np.array_equal(decode(files_of(data, episode.id)).reshape(stored.shape), stored)
    with data.stream(4, 5, mode="within") as stream:
        for batch in (next(stream), data.sample(4, 5), *data.one_pass(4, 5)):
            assert np.array_equal(batch["image"], stored[batch["row"]])
    assert data.info().fields["image"].quality == 90


def test_files_keep_their_bytes_through_sealing_compaction_and_copies(store, tmp_path):
    files = [encode(picture, progressive=row % 2) for row, picture in enumerate(frames(30))]
    data = store.client.dataset("train", fields={"image": JPEG})
    with data.writer() as writer:
        for row, file in enumerate(files):
            writer.add({"image": bytearray(file) if row % 3 else file})
            if row % 7 == 0:
                writer.flush()
                data.snapshot(f"at-{row}")
        id = writer.episode_id()
    data.add_episode({"image": files[:20]}, id="doomed")
    data.snapshot("both")
    data.delete_episode("doomed")
    data = store.restart().dataset("train")
    with replaysvc.open(tmp_path / "other") as other:
        data.copy_to(other.dataset("copy"))
        for own in (data, data.fork("fork"), other.dataset("copy")):
            assert files_of(own, id) == files
            assert np.array_equal(own.episode(id)["image"], decode(files))


def test_a_repeat_is_recognised_as_pixels_or_files_and_other_pictures_conflict(client):
    data = client.dataset("train", fields={"image": JPEG})
    for id, pixels in (("small", frames(3)), ("large", frames(40))):
        for _ in range(2):
            data.add_episode({"image": pixels}, id=id)
        data.add_episode({"image": files_of(data, id)}, id=id)
        with pytest.raises(Conflict, match="'image'"):
            data.add_episode({"image": pixels[::-1]}, id=id)
    assert data.info().total_steps == 41


def test_rows_without_a_picture_are_black_before_and_after_sealing(store):
    data = store.client.dataset("train", fields={"image": JPEG | {"optional": True}})
    data.add_episode({"obs": np.zeros(3)}, id="without")
    data.add_episode({"obs": np.zeros(3), "image": frames(3)}, id="with")
    for _ in range(2):
        data.add_episode({"obs": np.zeros(3)}, id="without")
        assert not data.episode("without")["image"].any()
        assert_near(data.episode("with")["image"], frames(3))
        data = store.restart().dataset("train")


def hollowed(file):
    return file[: len(file) - 60] + file[-2:]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (encode(frames(1)[0])[:-60], "file is (cut off|damaged)"),
        (b"\x89PNG not a JPEG", "not a JPEG"),
        (b"", "not a JPEG"),
        (encode(frames(1, 40)[0]), r"JPEG file of \[40, 64, 3\]"),
        (encode(frames(1)[0, ..., 0]), r"JPEG file of \[48, 64, 1\]"),
        (np.frombuffer(encode(frames(1)[0]), np.uint8), "pass a JPEG file as bytes"),
        (frames(1)[0] / 255, "cannot hold"),
        ("a picture", "must hold uint8"),
    ],
    ids=range(8),
)
def test_a_bad_picture_is_refused_by_the_call_that_gave_it(client, value, message):
    data = client.dataset("train", fields={"image": JPEG})
    with data.writer() as writer:
        for picture in frames(3):
            writer.add({"image": encode(picture)})
        with pytest.raises(SchemaError, match=message):
            writer.add({"image": value})
    with pytest.raises(SchemaError, match=message):
        data.add_episode({"image": [value] * 2})
    assert data.info().rows == 3


def test_the_store_refuses_a_file_with_a_hole_and_takes_a_webcams_padding(client):
    data, file = client.dataset("train", fields={"image": JPEG}), encode(frames(1)[0])
    with pytest.raises(SchemaError, match="damaged"):
        data.add_episode({"image": [file, hollowed(file)]})
    padded = [file + bytes(50), file[:-2] + b"\x11" * 20 + file[-2:]]
    data.add_episode({"image": padded}, id="padded")
    assert np.array_equal(data.episode("padded")["image"], decode([file] * 2))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (JPEG | {"dtype": "uint16", "shape": [8, 8]}, "keeps every bit"),
        (JPEG | {"shape": [3, 8, 8]}, "JPEG holds"),
        (JPEG | {"shape": [8, 8, 4]}, "JPEG holds"),
        (JPEG | {"mutable": True}, "mutable"),
        ({"dtype": "uint8", "shape": [8, 8], "quality": 50}, "codec='jpeg'"),
    ],
)
def test_what_jpeg_cannot_hold_is_refused(data, client, spec, message):
    with pytest.raises(SchemaError, match=message):
        client.dataset("train", fields={"image": spec})


def test_it_is_never_inferred_and_never_changes(client):
    with pytest.raises(SchemaError, match="codec='jpeg'"):
        client.dataset("plain").add_episode({"image": [encode(frames(1)[0])] * 2})
    client.dataset("train", fields={"image": JPEG}).add_episode({"image": frames(2)})
    client.dataset("train", fields={"image": JPEG})
    with pytest.raises(Conflict, match="quality 90"):
        client.dataset("train", fields={"image": JPEG | {"quality": 50}})


def test_a_mixture_of_jpeg_and_plain_pictures(client):
    pixels = np.full((5, 8, 8, 3), 200, np.uint8)
    plain, lossy = client.dataset("plain"), client.dataset("lossy", fields={"image": JPEG})
    plain.add_episode({"image": pixels // 2})
    lossy.add_episode({"image": pixels})
    for weights in ({plain: 1, lossy: 1}, {lossy: 1, plain: 1}):
        batch = Mixture(weights).sample(8, 2)
        assert (
            100 + 100 * (batch["sample/source"] == list(weights).index(lossy))
            == batch["image"].reshape(8, -1).T
        ).all()


def test_threads_share_a_large_batch(tmp_path, monkeypatch):
    shares, fill = [], assemble.copy_rows
    monkeypatch.setattr("replaysvc_core.threads._MOST_THREADS", 3)
    monkeypatch.setattr(assemble, "copy_rows", lambda *given: shares.append(fill(*given)))
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train", fields={"image": JPEG})
        data.add_episode({"image": frames(7, 240, 320)}, id="e")
        batch = data.read(next(data.episodes()).step_id + np.arange(7), 2)
        stored = data.episode("e")["image"]
    assert len(shares) == 3
    assert np.array_equal(batch["image"][:, 0], stored)
    assert np.array_equal(batch["image"][:, 1], [*stored[1:], 0 * stored[0]])


def test_a_segment_names_a_published_codec(tmp_path):
    with replaysvc.open(tmp_path) as client:
        client.dataset("train", fields={"image": JPEG}).add_episode({"image": frames(3)})
    (array,) = tmp_path.glob("datasets/train/segments/*/data/image/zarr.json")
    shard = json.loads(array.read_text())["codecs"][0]["configuration"]
    assert shard["chunk_shape"] == [1, 48, 64, 3]
    assert [codec["name"] for codec in shard["codecs"]] == ["imagecodecs_jpeg", "crc32c"]
