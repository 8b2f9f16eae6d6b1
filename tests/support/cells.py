"""Episodes whose every value is a function of (episode, row, field), so any cell can be checked."""

import functools

import numpy as np

IMAGE = (20, 20, 3)
# For a context of 3 and a length of 6: out of order, repeated, strided and single.
OFFSETS = {"image": [0, -1, -1, 5], "obs": range(-3, 6, 2), "latent": [-1], "is_first": [0, 1]}


def values(episode, row, image=IMAGE):
    """All fields for arrays of episode and row numbers."""
    episode, row = np.broadcast_arrays(np.asarray(episode, np.int64), np.asarray(row, np.int64))
    mixed = episode * 7919 + row * 104729
    fields = {
        "episode": episode.copy(),
        "row": row.astype(np.int32),
        "obs": (mixed[..., None] % 1009 + np.arange(3)).astype(np.float32),
        "reward": (row % 3).astype(np.float32),
    }
    if image:
        fields["image"] = (mixed[..., None, None, None] % 251).astype(np.uint8) + _pattern(image)
    return fields


@functools.cache
def _pattern(shape):
    return (np.arange(np.prod(shape)).reshape(shape) // 7).astype(np.uint8)


def rows(episode, stop, start=0, image=IMAGE):
    return values(episode, np.arange(start, stop), image)


def one_row(episode, row, image=IMAGE):
    return {name: column[0] for name, column in rows(episode, row + 1, row, image).items()}


def assert_cells(arrays, where=...):
    image = arrays["image"].shape[-3:] if "image" in arrays else None
    for name, expected in values(arrays["episode"], arrays["row"], image).items():
        assert arrays[name].dtype == expected.dtype, name
        assert np.array_equal(arrays[name][where], expected[where]), name


def assert_batch(batch):
    """Every cell is right, and `is_first` is true wherever a row does not follow the one before."""
    assert_cells(batch)
    episode, row, first = batch["episode"], batch["row"], batch["is_first"]
    follows = (episode[:, 1:] == episode[:, :-1]) & (row[:, 1:] == row[:, :-1] + 1)
    assert first[:, 0].all()
    assert np.array_equal(first[:, 1:], ~follows)


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        bits = np.ndarray.tolist if array.dtype == object else np.ndarray.tobytes
        assert bits(actual[name]) == bits(array), name


def assert_episode(arrays, episode, stop, start=0, image=IMAGE):
    is_first = np.arange(start, stop) == 0
    assert_same(arrays, rows(episode, stop, start, image) | {"is_first": is_first})


def held(data):
    """Each episode's id with its first row and number of rows."""
    return {summary.id: (summary.first_row, summary.rows) for summary in data.episodes()}


def fill_with_latents(client, name="train"):
    """Short and long episodes of three environments, with a mutable field in two rows of three."""
    data = client.dataset(
        name, fields={"latent": {"dtype": "int64", "shape": [2], "mutable": True}}
    )
    with data.writer() as writer:
        for number, count in enumerate((2, 40, 1, 7, 3, 150, 12)):
            for row in range(count):
                latent = {"latent": [number, row]} if row % 3 else {}
                writer.add(one_row(number, row) | latent, number % 3)
            writer.end_episode(number % 3)
    return data


def assert_offsets(source, **options):
    """A batch with `OFFSETS` is the whole batch with those cells picked."""
    options |= {"context": 3, "ids": True, "seed": 0}
    expected = source.sample(200, 6, **options)
    assert 0 < expected["sample/set/latent"].mean() < 1
    for name, offsets in (OFFSETS | {"sample/set/latent": OFFSETS["latent"]}).items():
        expected[name] = expected[name][:, 3 + np.array(offsets)]
    assert_same(source.sample(200, 6, offsets=OFFSETS, **options), expected)
