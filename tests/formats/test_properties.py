"""Known episodes in random layouts. An import is exactly right or refused, and never wrong."""

import json
import shlex

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaysvc
from formats.truth import assert_episodes, end_to_end, episode, only, without_final
from formats.writers import CAMERA, FPS, save, write_lerobot, write_rlds


def seeds(quick, thorough):
    slow = (pytest.param(seed, marks=pytest.mark.thorough) for seed in range(quick, thorough))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def known(random, count=4):
    return [episode(n, random.integers(4, 9), random.random() < 0.5, 1) for n in range(count)]


def by_start(episodes, key):
    return sorted(episodes, key=lambda rows: rows[key][0, 0])


def flags_of(random, died, ended):
    """Columns that tell how each step ended, and whether they tell a terminal state."""
    cut = ended & ~died
    return pick(
        random,
        ({"terminated": died, "truncated": cut}, True),
        ({"terminateds": died, "truncateds": ended}, True),
        ({"terminals": ended.astype("f4"), "masks": (~died).astype("f4")}, True),
        ({"terminals": ended, "timeouts": cut}, True),
        ({"dones": ended, "TimeLimit.truncated": cut}, True),
        ({"Done": ended, "not_done": ~died}, True),
        ({"dones": ended.astype("i8")}, False),
        ({"is_terminal": died, "is_last": ended}, True),
    )


@seeds(24, 500)
def test_transitions(cli, source, seed):
    random = np.random.default_rng(seed)
    made = known(random)
    seen, twin = pick(
        random,
        *[("obs", "next_obs"), ("obs", "new_obs"), ("observations", "next_observations")],
        *[("states", "next_states"), ("state", "state_next"), ("s", "sp"), ("obs", None)],
    )
    action, reward = pick(random, ("action", "reward"), ("actions", "rewards"), ("act", "rew"))
    steps = end_to_end(
        [
            {seen: r["state"][:-1], twin: r["state"][1:], action: r["action"][1:]}
            | {reward: r["reward"][1:], "died": r["is_terminal"][1:], "ended": r["is_last"][1:]}
            | {"id": np.full(len(r["state"]) - 1, n), "t": np.arange(len(r["state"]) - 1)}
            for n, r in enumerate(made)
        ],
        [None],
    )
    ids, counter = steps.pop("id"), steps.pop("t")
    flags, tells_terminals = flags_of(random, steps.pop("died"), steps.pop("ended"))
    steps |= flags
    # Two environments, each with two episodes, which take turns if something tells them apart.
    label = pick(random, None, "episode_id", "eps_id", "env_id", "Episode")
    turns = np.argsort(
        np.concatenate([np.arange((ids // 2 == env).sum()) for env in (0, 1)]), kind="stable"
    )
    in_turns = random.random() < 0.5 and (label or twin)
    steps |= {label: ids // 2 if label == "env_id" else 90 - 7 * ids} if label else {}
    steps |= {"t": counter} if random.random() < 0.4 else {}
    fault = (
        pick(random, None, None, None, "lost row", "shuffled") if twin and twin != "sp" else None
    )
    order = turns if in_turns else np.arange(len(ids))
    order = {"lost row": order[order != 1], "shuffled": random.permutation(order)}.get(fault, order)
    suffix = pick(random, ".npz", ".h5", ".csv", ".jsonl", ".parquet")
    path = save(source / f"x{suffix}", {name: column[order] for name, column in steps.items()})

    result = cli.run("import", path, "--store", cli.store, "--dataset", "d", "--aligned", "from")
    assert result.status == 0 or fault or (in_turns and not label), result.err
    name = "obs" if seen.startswith("obs") else seen
    stored = cli.episodes() if cli.store.exists() else []
    expected = [only(r, "action", "reward", **{name: "state"}) for r in made]
    expected = [r | {"is_terminal": r["is_terminal"] & tells_terminals} for r in expected]
    expected = expected if twin else list(map(without_final, expected))
    assert len(stored) == len(made) or result.status or "an episode ends" in result.out
    for rows in stored:
        # Each value names its episode and its row.
        number, first = divmod(int(rows[name][0, 0]) - 1000, 1000)
        truth = {key: column[first:][: len(rows[name])] for key, column in expected[number].items()}
        assert rows.keys() == truth.keys()
        assert fault or in_turns or len(rows[name]) == len(expected[number][name])
        for key in (name, "action", "reward", "is_terminal"):
            assert np.array_equal(rows[key][key != name :], truth[key][key != name :]), key


@seeds(6, 100)
def test_rows_whose_blanks_show_their_alignment(cli, source, seed):
    random, aligned = np.random.default_rng(seed), ("to", "from", "action")[seed % 3]
    made, tables = known(random), []
    for number, rows in enumerate(made):
        table = {"x": rows["state"], "episode": np.full(len(rows["state"]), number)}
        for name in ("action", "reward"):
            column = rows[name].copy()
            column[0] = np.nan
            table[name] = np.roll(column, -(aligned in ("from", name)), 0)
        flags = {
            "terminated": rows["is_terminal"],
            "truncated": rows["is_last"] & ~rows["is_terminal"],
        }
        moves = aligned == "from" and seed % 2
        tables.append(table | {name: np.roll(flag, -moves) for name, flag in flags.items()})
    arrays = end_to_end(tables, pick(random, [], ["episode"]))
    path = save(source / ("x" + pick(random, ".npz", ".csv", ".parquet", ".jsonl")), arrays)
    wrong = pick(random, *sorted({"to", "from", "action"} - {aligned}))
    (command,) = (
        shlex.split(line)[1:]
        for line in cli.bring(path, "--aligned", wrong, status=1).err.splitlines()
        if line.startswith("  replaysvc")
    )
    assert (aligned in command, cli.store.exists()) == (True, False)
    cli.bring(path)
    for rows, truth in zip(cli.episodes(), made, strict=True):
        np.testing.assert_equal(rows, only(truth, "action", "reward", x="state"))


@seeds(2, 20)
def test_rlds(cli, source, seed):
    random, has_filler = np.random.default_rng(seed), seed % 2
    made, episodes = known(random), []
    for rows in made:
        steps = {"observation/state": rows["state"], "is_terminal": rows["is_terminal"]}
        steps |= {name: np.roll(rows[name], -1, 0) for name in ("action", "reward")}
        if not has_filler:
            steps = {n: c[1:] if n == "is_terminal" else c[:-1] for n, c in steps.items()}
        numbers = np.arange(len(steps["action"]))
        steps |= {"is_first": numbers == 0, "is_last": numbers == numbers[-1]}
        episodes.append((steps, {"n": np.array(1)}))
    cli.bring(write_rlds(source / "1.0.0", episodes, random.integers(1, 4)).parent)
    expected = [only(rows, "state", "action", "reward") for rows in made]
    assert_episodes(cli.episodes(), expected if has_filler else list(map(without_final, expected)))


def robot_tables(random, lengths):
    key = pick(random, ("observation.state", "action"), ("state", "actions"))
    return [
        {key[0]: random.random((rows, 3), "f4"), key[1]: random.random((rows, 2))}
        | {"next.done": np.arange(rows) >= rows - 2, "next.reward": np.arange(rows)}
        | {"timestamp": np.arange(rows, dtype="f4") / FPS}
        for rows in lengths
    ]


@seeds(7, 100)
def test_lerobot_with_odd_clocks_and_spans(cli, source, seed):
    random = np.random.default_rng(seed)
    lengths, odd = random.integers(4, 8, 3), int(random.integers(3))
    tables = robot_tables(random, lengths)
    videos = [10 + 80 * n + 10 * np.arange(rows) for n, rows in enumerate(lengths)]
    truth, times, records = [list(levels) for levels in videos], tables[odd]["timestamp"], {}
    fault = ("late", "restart", "jitter", "short", "long", "stale", "overlap")[seed % 7]
    if fault in ("late", "restart", "jitter"):
        clocks = (
            times + 1 / FPS,
            times % (2.99 / FPS),
            times + random.uniform(-0.03, 0.03, len(times)),
        )
        tables[odd]["timestamp"] = clocks[seed % 7].astype("f4")
    videos[odd] = {
        "short": videos[odd][:-1],
        "overlap": videos[odd][:-2],
        "long": [*videos[odd], 255],
    }.get(fault, videos[odd])
    if fault == "stale":
        records["data/file_index"] = [0, 0, 1]
    if fault == "overlap":
        starts = np.cumsum([0, *map(len, videos[:-1])])
        records[f"videos/{CAMERA}/to_timestamp"] = (starts + lengths) / FPS
    version = "v3.0" if records else pick(random, "v2.1", "v3.0")
    write_lerobot(
        source / "r", version, tables, videos, records=records, info={"total_episodes": 3.0}
    )
    is_lost = fault in ("short", "overlap")
    result = cli.bring(
        source / "r", "--codec", pick(random, "video", "lossless"), status=int(is_lost)
    )
    assert (f"skipped episode {odd}:" in result.err) == is_lost
    shown = [np.rint(rows["images.top"][:-1, 32, 32, 0] / 10) * 10 for rows in cli.episodes()]
    assert list(map(list, shown)) == [t for n, t in enumerate(truth) if not (is_lost and n == odd)]


def decoded(root):
    """Each episode's rows and frames, as a reader of LeRobot finds them."""
    info = json.loads((root / "meta/info.json").read_text())
    table = pa.concat_tables(pq.read_table(path) for path in sorted(root.glob("data/**/*.parquet")))
    frames = []
    for path in sorted(root.rglob("*.mp4")):
        with av.open(str(path)) as file:
            frames += [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    return info["features"], table.to_pydict(), np.stack(frames)


CODECS = [
    {"codec": "libx264"},
    {"codec": "libsvtav1", "settings": {"g": "2"}},
    {"codec": "libx265", "settings": {"x265-params": "log-level=none:keyint=4"}},
    {"codec": "mpeg4"},
]


@seeds(4, 24)
def test_lerobot_goes_out_as_it_came_in(cli, source, tmp_path, seed):
    random = np.random.default_rng(seed)
    lengths, version = random.integers(4, 14, 3), pick(random, "2.1", "3.0")
    videos = [30 * n + 12 * np.arange(rows) for n, rows in enumerate(lengths)]
    root = write_lerobot(
        source / "r", "v2.1", robot_tables(random, lengths), videos, **CODECS[seed % 4]
    )
    (root / "meta/modality.json").write_text('{"state": {}}')
    cli.bring(root)
    said = cli.take(tmp_path / "out", "--format", "lerobot", "--lerobot-version", version).out
    (features, table, frames), after = decoded(root), decoded(tmp_path / "out")
    assert np.array_equal(
        np.concatenate([rows["images.top"][:-1] for rows in cli.episodes()]), frames
    )
    assert {key: after[1][key] for key in table} == table
    assert after[0].keys() - features.keys() == {
        "frame_index",
        "episode_index",
        "index",
        "task_index",
    }
    assert all(after[0][key].items() >= feature.items() for key, feature in features.items())
    # Frames that are shown before their key frame cannot be put back into one stream.
    assert np.array_equal(after[2], frames) or (seed % 4 == 2 and "is lossy" in said)
    assert json.loads((tmp_path / "out/meta/modality.json").read_text()) == {"state": {}}


@pytest.mark.parametrize(
    "flags", ["npz", "zarr", "minari", "lerobot", "lerobot --lerobot-version 2.1"]
)
@seeds(1, 6)
def test_an_export_gives_the_dataset_back(cli, tmp_path, flags, seed):
    random = np.random.default_rng(seed)
    fields = {"hint": {"dtype": "int16", "shape": [2], "optional": True}, "top": {"codec": "video"}}
    fields["grey"] = {"codec": "jpeg"}
    with replaysvc.open(cli.store) as client:
        data = client.dataset("d", about={"fps": 5, "by": ["me"]}, fields=fields)
        for number, rows in enumerate(known(random, 3)):
            count = len(rows["state"])
            rows["top"] = np.broadcast_to(rows.pop("image"), (count, 16, 16, 3))
            rows |= {
                "hint": random.integers(9, size=(count, 2)),
                "sample/set/hint": random.random(count) < 0.6,
            }
            rows["grey"] = rows["top"][..., 0]
            rows["task"] = random.choice(["a", "é", ""], count).astype(object)
            data.add_episode(
                rows, id=f"e{number}", tags={"n": number}, aligned=pick(random, "to", "from")
            )
    cli.take(tmp_path / "out", "--format", *flags.split())
    cli.bring(tmp_path / "out", dataset="back")
    assert cli.info("back").about == cli.info().about
    assert [(s.id, s.tags) for s in cli.summaries("back")] == [
        (s.id, s.tags) for s in cli.summaries()
    ]
    np.testing.assert_equal(cli.episodes("back"), cli.episodes())
