"""Rows that have each kind of field, and say which row they are. Frozen stores hold them too."""

import numpy as np
import torch

FIELDS = {
    "n": {"dtype": "int64"},
    "points": {"dtype": "float32", "shape": [None, 3]},
    "goal": {"dtype": "uint8", "shape": [5, 8], "per": "episode"},
    "task": {"dtype": "int32", "per": "episode"},
    "order": {"dtype": "str", "per": "episode"},
    "words": {"dtype": "bfloat16", "shape": [None], "per": "episode"},
    "small": {"dtype": "bfloat16", "shape": [2]},
    "large": {"dtype": "bfloat16", "shape": [600]},
}
ONCE = ("goal", "task", "order", "words")


def row(n):
    """Row n % 100 of episode n // 100."""
    noise, episode = np.float32((np.arange(602) * 37 + n * 11) % 1001 - 500) / 7, n // 100
    return {
        "n": n,
        "points": np.full((n % 7, 3), n, np.float32),
        "goal": np.arange(40, dtype=np.uint8).reshape(5, 8) + episode,
        "task": episode,
        "order": f"go to {episode}",
        "words": np.arange(1.0, episode + 1),
        "small": noise[:2],
        "large": noise[2:],
        "action": n,
        "reward": 1.0,
    }


def episode(number, count=5):
    rows = [row(number * 100 + at) for at in range(count)]
    return {name: rows[0][name] if name in ONCE else [r[name] for r in rows] for name in rows[0]}


def rounded(values):
    return torch.tensor(values).bfloat16().float().numpy()


def check(batch):
    """Every cell is the row that it says it is, with zeros after each ragged value."""
    for at in zip(*np.nonzero(batch.get("sample/mask", batch["n"] >= 0)), strict=True):
        expected = row(int(batch["n"][at]))
        for name in FIELDS:
            value, wanted = batch[name][at], expected[name]
            if None in FIELDS[name].get("shape", ()):
                assert batch[f"sample/size/{name}"][at] == len(wanted)
                assert not value[len(wanted) :].any()
                value = value[: len(wanted)]
            wanted = rounded(wanted) if FIELDS[name]["dtype"] == "bfloat16" else wanted
            np.testing.assert_array_equal(value, wanted, name)


def check_all(data, rows):
    (batch,) = data.one_pass(1000, 3)
    check(batch)
    assert batch["sample/mask"].sum() == rows
    assert batch["points"].shape[2] == batch["sample/size/points"].max()
