"""Episodes in which every value tells its episode and row, so that no shift goes unseen."""

import h5py
import numpy as np

from support.cells import assert_same

FLAGS = ("is_first", "is_last", "is_terminal")


def episode(number, rows, terminal=False, side=16):
    """As the store should hold it."""
    row = np.arange(rows)
    key = (1000 * (number + 1) + row).astype(np.float32)
    pattern = np.arange(side * side * 3).reshape(side, side, 3) % 97
    return {
        "state": key[:, None] + np.float32([0, 0.25, 0.5]),
        "image": (pattern + (7 * number + 3 * row)[:, None, None, None] % 150).astype(np.uint8),
        "action": np.where(row[:, None], key[:, None] * np.float32([-1, 2]), np.float32(0)),
        "reward": np.where(row, key / 8, np.float32(0)),
        "is_first": row == 0,
        "is_last": row == rows - 1,
        "is_terminal": (row == rows - 1) & terminal,
    }


def three():
    return [episode(0, 6, terminal=True), episode(1, 9), episode(2, 4, terminal=True)]


def only(rows, *names, **renamed):
    """These fields and the flags. A keyword gives a field a new name."""
    return {name: rows[name] for name in (*names, *FLAGS)} | {
        new: rows[old] for new, old in renamed.items()
    }


def part(rows, start, stop):
    """Some rows as an episode of their own."""
    rows = {name: column[start:stop].copy() for name, column in rows.items()}
    for name in rows.keys() & {"action", "reward"}:
        rows[name][0] = 0
    rows["is_first"][0] = rows["is_last"][-1] = True
    return rows


def without_final(rows):
    """As it is stored if the source lacks its final observation."""
    rows = {name: column.copy() for name, column in rows.items()}
    for name in rows.keys() - {"action", "reward", *FLAGS}:
        rows[name][-1] = rows[name][-2]
    return rows


def with_last_step(rows):
    """As it is stored if the source has all of its observations, and after the last a zero step."""
    longer = {name: np.concatenate([column, column[-1:]]) for name, column in rows.items()}
    for name in rows.keys() & {"action", "reward", *FLAGS}:
        longer[name][-1] = 0
    return longer | {"is_last": np.arange(len(rows["is_last"]) + 1) == len(rows["is_last"])}


def with_text(rows, **texts):
    return rows | {
        name: np.full(len(rows["is_first"]), text, object) for name, text in texts.items()
    }


def transitions(rows, observation="state"):
    """As D4RL holds it."""
    return {
        "observations": rows[observation][:-1],
        "next_observations": rows[observation][1:],
        "actions": rows["action"][1:],
        "rewards": rows["reward"][1:],
        "terminals": rows["is_terminal"][1:],
        "timeouts": (rows["is_last"] & ~rows["is_terminal"])[1:],
    }


def end_to_end(tables, without=()):
    return {
        name: np.concatenate([table[name] for table in tables])
        for name in tables[0]
        if name not in without
    }


def write_hdf5(path, arrays, **settings):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(settings if np.ndim(array) else {}))
    return path


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def assert_episodes(actual, expected):
    assert [len(rows["is_first"]) for rows in actual] == [len(r["is_first"]) for r in expected]
    for got, wanted in zip(actual, expected, strict=True):
        assert_same(got, wanted)
