"""Which cells a batch has and what they hold: `offsets`, `fill`, `ended` and `read`."""

import numpy as np
import pytest

from replaysvc_client import InvalidInput, Mixture, NotFound, SchemaError, TooLarge
from support import laws
from support.cells import (
    OFFSETS,
    assert_cells,
    assert_offsets,
    assert_same,
    fill_with_latents,
    one_row,
    rows,
)

pytestmark = pytest.mark.laws


@pytest.mark.parametrize("fill", ["zeros", "edge"])
@pytest.mark.parametrize("mode", ["stitch", "within", "pad", "chain"])
def test_offsets_pick_cells_of_the_same_sequences(client, mode, fill):
    assert_offsets(fill_with_latents(client), mode=mode, fill=fill)


def test_offsets_in_sealed_rows_streams_passes_and_mixtures(store):
    fill_with_latents(store.client)
    data = store.restart().dataset("train")
    assert_offsets(data, mode="pad", fill="edge")
    assert_offsets(Mixture({data: 1, fill_with_latents(store.client, "other"): 2}), mode="pad")
    options = {"context": 3, "offsets": OFFSETS, "fill": "edge"}
    with data.stream(8, 6, seed=2, **options) as stream:
        for index in range(6):
            assert_same(next(stream), data.sample(8, 6, seed=2, index=index, **options))
    for batch in data.one_pass(5, 6, ids=True, **options):
        assert_same(batch, data.read(batch["sample/step_id"][:, 3], 6, ids=True, **options))


@pytest.mark.parametrize("mode", ["stitch", "pad"])
def test_edge_repeats_the_nearest_row_and_changes_no_flag(client, mode):
    data, options = fill_with_latents(client), {"context": 4, "mode": mode, "ids": True, "seed": 1}
    zeros, edge = (data.sample(300, 9, fill=fill, **options) for fill in ("zeros", "edge"))
    held = zeros["sample/step_id"] >= 0
    assert not held[:, 0].all() and held[:, -1].all() == (mode == "stitch")
    distance = np.abs(np.arange(13)[:, None] - np.arange(13)) + 99 * ~held[:, None]
    nearest = np.arange(300)[:, None], distance.argmin(-1)
    flags = {name for name in zeros if name.startswith("sample/")} | {"is_first"}
    assert_same(edge, {n: a if n in flags else a[nearest] for n, a in zeros.items()})


def test_only_the_cells_asked_for_count_against_the_limit(data):
    data.add_episode(rows(0, 5))
    with pytest.raises(TooLarge, match="max_batch_bytes"):
        data.sample(1000, 2000, mode="pad", fields=["image"])
    batch = data.sample(1000, 2000, mode="pad", fields=["image"], offsets={"image": [0]})
    assert batch["image"].shape == (1000, 1, 20, 20, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offsets": {"obs": [-1]}}, InvalidInput, "it needs context=1"),
        ({"offsets": {"obs": [0, 4]}}, InvalidInput, "it needs length=5"),
        ({"offsets": {"obs": []}}, InvalidInput, "from 1 to"),
        ({"offsets": {"obs": 1}}, InvalidInput, "from 1 to"),
        ({"offsets": {"obs": range(10**12)}}, InvalidInput, "from 1 to"),
        ({"offsets": {"obs": [0.5]}}, InvalidInput, "an offset of field 'obs'"),
        ({"offsets": [0]}, InvalidInput, "must be a dict"),
        ({"offsets": {"nope": [0]}}, SchemaError, "'nope'"),
        ({"offsets": {"obs": [0]}, "fields": ["row"]}, InvalidInput, "leaves out"),
        ({"fill": "mirror"}, InvalidInput, "fill"),
        ({"goal": "obs"}, InvalidInput, "stream_transitions"),
    ],
)
def test_bad_options_are_refused(data, options, error, message):
    laws.fill(data, (5,))
    with pytest.raises(error, match=message):
        data.sample(2, 4, **options)


def test_ended_leaves_out_an_episode_until_it_ends(data):
    laws.fill(data, (3,))
    with data.writer() as writer:
        for row in range(3):
            writer.add(one_row(1, row, None))
        writer.flush()
        assert set(data.sample(200, 5, ended=True)["episode"].ravel()) == {0}
        assert [batch["episode"].tolist() for batch in data.one_pass(9, 3, ended=True)] == [
            [[0] * 3]
        ]
    counts = laws.count_sequences(data.sample(9000, 4, ended=True, seed=0))
    assert laws.follows(counts, laws.stitch_law((3, 3), 4))


def test_read_gives_the_padded_windows_of_a_sample(client):
    data = fill_with_latents(client)
    for options in ({}, {"context": 3, "offsets": OFFSETS, "fill": "edge"}):
        batch = data.sample(50, 6, mode="pad", ids=True, **options)
        starts = batch["sample/step_id"][:, options.get("context", 0)]
        assert_same(data.read(starts, 6, ids=True, **options), batch)


def test_read_pads_past_an_episode_and_raises_for_what_is_erased(client):
    data, starts = client.dataset("train", max_steps=7, erase="rows"), []
    for number, count in enumerate((4, 6, 1, 4)):
        data.add_episode(rows(number, count))
        starts.append(data.episodes()[-1].step_id)
    trimmed, single, last = data.episodes()
    assert trimmed.step_id % 2**32 == trimmed.first_row == 1
    for step in (starts[0], trimmed.step_id - 1, trimmed.step_id):
        with pytest.raises(NotFound, match="no longer holds all rows of 1 of"):
            data.read([last.step_id, step], 2, context=1)
    steps = [trimmed.step_id + 1, single.step_id, last.step_id + 3, last.step_id + 4, -1]
    for fill in ("zeros", "edge"):
        batch = data.read(steps, 2, context=1, fill=fill)
        mask = batch["sample/mask"]
        held = ["".join(map(str, own)) for own in mask.astype(int)]
        assert held == ["111", "010", "110", "000", "000"]
        assert_cells(batch, mask)
        assert batch["row"][mask].tolist() == [1, 2, 3, 0, 2, 3]
        assert not batch["image"][~mask.any(1)].any()


def test_read_keeps_the_shape_of_its_ids(client, data):
    with pytest.raises(NotFound):
        data.read([0])
    data.add_episode(rows(0, 6))
    first = next(iter(data.episodes())).step_id
    assert data.read(first + np.arange(6).reshape(2, 3), fields="obs")["obs"].shape == (2, 3, 1, 3)
    assert data.read(first + 2)["row"].tolist() == [[2]]
    assert data.read([], 4)["image"].shape == (0, 4, 20, 20, 3)
    with pytest.raises(InvalidInput, match="takes no seed"):
        data.read([first], seed=1)
    with pytest.raises(InvalidInput, match="step"):
        data.read([0.5])
