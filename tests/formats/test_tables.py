"""Tables, as programs and spreadsheets save them, and stable-worldmodel's."""

import lance
import numpy as np
import pyarrow as pa
import pytest

from formats.truth import assert_episodes, end_to_end, only, three
from formats.writers import picture_file, save
from support.cameras import decode, encode, frames

CLEAN = """episode,step,obs_0,obs_1,action,reward,terminated,note
0,0,0.5,-1.25,1,0.0,false,"left, then é"
0,1,1.5,2.0,0,1.5,true,b
1,0,2.5,1000.125,2,-1.0,false,c
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",").replace("; then", ", then")
LISTS = """episode,step,obs,action,reward,terminated,note
0,0,"[0.5, -1.25]",1,0,0,"left, then é"
0,1,[1.5 2. ],0,1.5,1,b
1,0,"(2.5, 1000.125)",2,-1,0,c
"""
JSON = """\ufeff{"episode":0,"step":0,"obs":[0.5,-1.25],"action":1,"reward":0,"note":"left, then é"}

{"step":1,"episode":0,"obs":["1.5","2"],"action":0.0,"reward":"1.5","terminated":true,"note":"b"}
{"episode":1,"step":0,"obs":[2.5,1000.125],"action":2,"reward":-1,"terminated":null,"note":"c"}
"""
LINES = CLEAN.splitlines()
SAME = {
    "clean.csv": CLEAN,
    "german.csv": "\ufeffsep=;\n" + GERMAN.replace("\n", "\r\n"),
    "tabs.tsv": CLEAN.replace(",", "\t").replace("\t then", ", then"),
    "title.CSV": "Run 7, by me,,,,,,\n,,,,,,,\n" + CLEAN + ",,,,,,,\n\n",
    "spelled.csv": CLEAN.replace("episode,step", " Episode ID ,Step")
    .replace("action,reward", "Action,Reward")
    .replace("true", "TRUE")
    .replace("2.0", " 2")
    .replace("-1.25", "\N{MINUS SIGN}1.25E+00"),
    "sorted.csv": "\n".join(LINES[at] for at in (0, 2, 1, 0, 3)),
    "pandas.csv": "\n".join(f"{at or ''},{line}," for at, line in enumerate(LINES)),
    "lists.csv": LISTS,
    "lines.jsonl": JSON,
    "list.json": f"[{','.join(filter(None, JSON[1:].splitlines()))}]",
}
REFUSED = {
    "comma may mark": CLEAN.replace("1000.125", '"1,000"').replace(".", ""),
    "one decimal mark": GERMAN.replace("1000,125", "1.000"),
    "'1,000.125' in row 3: save numbers without": CLEAN.replace("1000.125", '"1,000.125"'),
    "'Total' in row 4": CLEAN + "Total,,,,,0.5,,\n",
    "has 3 cells, where the header has 8": CLEAN + "1,1,3\n",
    "two columns named 'obs_0'": CLEAN.replace("obs_1", "obs_0"),
    "one id in each row": CLEAN.replace("\n0,1,", "\n,1,"),
    "should hold true or false": CLEAN.replace("true", "WAHR").replace("false", "FALSCH"),
    "not UTF-8": CLEAN,
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_gives_the_same_episodes_however_it_was_saved(cli, source, name):
    (source / name).write_bytes(SAME[name].encode())
    cli.bring(source / name, "--aligned", "from")
    first, second = cli.episodes()
    assert {name: column.tolist() for name, column in first.items()} == {
        "obs": [[0.5, -1.25], [1.5, 2], [1.5, 2]],
        "action": [0, 1, 0],
        "reward": [0, 0, 1.5],
        "note": ["left, then é", "b", "b"],
        "is_first": [True, False, False],
        "is_last": [False, False, True],
        "is_terminal": [False, False, True],
    }
    assert (first["action"].dtype, second["obs"][0, 1]) == (np.int64, 1000.125)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_table_that_is_in_doubt_is_refused_with_its_cause(cli, source, cause):
    (source / "x.csv").write_bytes(REFUSED[cause].encode("cp1252" if "UTF" in cause else "utf-8"))
    result = cli.bring(source, "--aligned", "from", status=1)
    assert (cause in result.err, "imported 0 episodes" in result.out) == (True, True), result


def test_parquet_with_nested_columns_pictures_and_a_last_row_without_a_step(cli, source):
    pictures = frames(3)
    rows = [
        {"obs": {"x": [n, 1.0], "top": {"bytes": picture_file(pictures[n]), "path": None}}}
        | {"action": [3, 4, None][n], "reward": [1.0, 2.0, None][n]}
        for n in range(3)
    ]
    pa.parquet.write_table(pa.Table.from_pylist(rows), source / "x.parquet")
    (source / "progress.csv").write_text("epoch,loss\n1,0.5\n")
    assert "passed over (1 file)" in cli.bring(source).out
    (stored,) = cli.episodes()
    assert (stored["action"].tolist(), stored["action"].dtype) == ([0, 3, 4], np.int64)
    assert (stored["reward"].tolist(), stored["x"][:, 0].tolist()) == ([0, 1, 2], [0, 1, 2])
    assert np.array_equal(stored["top"], pictures)


def stable_worldmodel():
    tables = []
    for rows in three():
        action, reward = rows["action"].copy(), rows["reward"].copy()
        action[0] = reward[0] = np.nan
        table = {"proprio": rows["state"], "action": np.roll(action, -1, 0), "reward": reward}
        table |= {"terminated": rows["is_terminal"], "step_idx": np.arange(len(reward))}
        tables.append(table | {"truncated": rows["is_last"] & ~rows["is_terminal"]})
    return end_to_end(tables), [only(r, "action", "reward", proprio="state") for r in three()]


def test_stable_worldmodel_in_hdf5(cli, source):
    arrays, expected = stable_worldmodel()
    path = save(source / "x.h5", arrays | {"ep_len": [6, 9, 4], "ep_offset": [0, 6, 14]})
    assert "'ep_offset' and 'ep_len' put episodes in other" in cli.bring(path, status=1).err
    cli.bring(save(path, arrays | {"ep_len": [6, 9, 4], "ep_offset": [0, 6, 15]}))
    assert_episodes(cli.episodes(), expected)


def test_stable_worldmodel_in_lance_with_its_episode_data(cli, source):
    (arrays, expected), files = stable_worldmodel(), list(map(encode, frames(19)))
    arrays = {
        n: a if n == "step_idx" else a.astype("f4").reshape(19, -1) for n, a in arrays.items()
    }
    arrays |= {"episode_idx": np.repeat([0, 1, 2], [6, 9, 4]), "pixels": np.array(files, object)}
    save(source / "x.lance", arrays)
    side = {"episode_idx": [2, 0, 1], "level": [7, 5, 6], "goal": [[2.0], [0.0], [1.0]]}
    lance.write_dataset(
        pa.table(side | {"xml": [c * 999 for c in "cab"]}), source / "x_episodes.lance"
    )
    cli.bring(source)
    stored = cli.episodes()
    assert np.array_equal(np.concatenate([rows.pop("pixels") for rows in stored]), decode(files))
    assert [(r.pop("goal").item(), r.pop("xml").item()[-1]) for r in stored] == [*enumerate("abc")]
    assert_episodes(stored, expected)
    assert ([s.tags["level"] for s in cli.summaries()], cli.info().fields["pixels"].codec) == (
        [5, 6, 7],
        "jpeg",
    )
