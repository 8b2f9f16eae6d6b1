"""Files from each tool's own writer, against what they should become."""

import minari
import numpy as np
import pytest

from formats.truth import FLAGS


@pytest.fixture
def imported(cli, reference):
    """A sample's episodes, each paired with the true one. Their lengths all differ."""

    def pairs(sample):
        truths = []
        for path in (reference / "samples" / "truth").iterdir():
            with np.load(path) as file:
                truths.append(dict(file))
        cli.bring(reference / "samples" / sample)
        ordered = (
            sorted(rows, key=lambda r: len(r["action"])) for rows in (cli.episodes(), truths)
        )
        return list(zip(*ordered, strict=True))

    return pairs


@pytest.mark.parametrize(
    ("sample", "added"),
    [
        ("dreamerv3-torch", {"discount", "logprob"}),
        *((name, set()) for name in ("dreamerv2", "dreamerv3", "minari-hdf5", "minari-arrow")),
    ],
)
def test_lossless_samples(imported, sample, added):
    for rows, truth in imported(sample):
        assert rows.keys() == truth.keys() | added
        for name in truth:
            assert np.array_equal(rows[name].astype(truth[name].dtype), truth[name]), name


def test_minari_with_jpeg(imported, reference):
    dataset = minari.MinariDataset(reference / "samples" / "minari-jpeg" / "data")
    frames = {len(theirs) + 1: theirs.observations["image"] for theirs in dataset}
    for rows, truth in imported("minari-jpeg"):
        truth["image"] = frames[len(truth["image"])]
        for name in truth:
            assert np.array_equal(rows[name].astype(truth[name].dtype), truth[name]), name


def test_drqv2(imported):
    for rows, truth in imported("drqv2"):
        assert np.array_equal(rows["image"][..., 6:], truth["image"])
        assert np.array_equal(rows["image"][2:, ..., :3], truth["image"][:-2])
        for name in ("action", "reward", "is_first", "is_last"):
            assert np.array_equal(rows[name], truth[name]), name
        assert not rows["is_terminal"].any()


def test_diffusion_policy(imported):
    for rows, truth in imported("diffusion-policy"):
        assert rows.keys() == {"img", "state", "action", *FLAGS}
        for name, true_name in (("img", "image"), ("state", "state"), ("action", "action")):
            assert np.array_equal(rows[name][:-1], truth[true_name][:-1]), name
        assert np.array_equal(rows["action"][-1], truth["action"][-1])
        assert (rows["is_last"][-1], rows["is_terminal"].any()) == (True, False)


def test_crafter(cli, reference):
    cli.bring(reference / "samples" / "crafter")
    (rows,) = cli.episodes()
    with np.load(next((reference / "samples" / "crafter").glob("*.npz"))) as file:
        assert all(np.array_equal(rows[name], file[name]) for name in ("image", "action", "reward"))
    assert [np.flatnonzero(rows[name]).tolist() for name in FLAGS] == [[0], [140], [140]]
