"""`replaysvc export`, and the way back."""

import zipfile

import minari
import numpy as np
import pytest
import zarr

import replaysvc
from formats.truth import assert_episodes, end_to_end, episode, three
from replaysvc.formats import exporting
from replaysvc.formats.job import Job, Options
from replaysvc_core.arrays import DTYPES
from support.cameras import frames
from support.pages import code_blocks

FORMATS = ["npz", "zarr", "minari"]
ODD_NAMES = [
    "a",
    "a/b",
    "A",
    "a%2Fb",
    ".",
    "../up",
    "/x//",
    "é 速",
    "file",
    "zarr.json",
    "<b>",
    "x" * 256,
]
ODD_IDS = ["..\\CON", "Run", "run", " ", "é:*?" * 51, ".hidden"]


def fill(cli, episodes, **settings):
    with replaysvc.open(cli.store) as client:
        data = client.dataset("d", **settings)
        for number, rows in enumerate(episodes):
            data.add_episode(rows, id=f"e{number}")


def assert_round_trip(cli, folder, name):
    result = cli.take(folder, "--format", name)
    cli.bring(folder, dataset="again")
    expected = [
        rows | {"is_first": np.arange(len(rows["is_first"])) == 0} for rows in cli.episodes()
    ]
    assert_episodes(cli.episodes("again"), expected)
    assert cli.info("again").fields == cli.info().fields
    labels = [[(s.id, s.tags) for s in cli.summaries(dataset)] for dataset in ("d", "again")]
    assert labels[0] == labels[1]
    return result


@pytest.mark.parametrize("name", FORMATS)
def test_odd_names_ids_and_values_come_back(cli, tmp_path, name):
    random = np.random.default_rng(0)
    fields = {
        "push": {"dtype": "int32", "role": "action", "classes": 7},
        "value": {"dtype": "float32", "role": "extra", "optional": True},
        "next_obs": {"dtype": "float32", "optional": True},
    }
    tags = [None, ["a", "é"], {"seed": 2**60, "eval": True, "rate": 0.5, "by": '"me"'}]
    with replaysvc.open(cli.store) as client:
        data = client.dataset("d", fields=fields)
        for number, id in enumerate(ODD_IDS):
            count = (4, 1, 2)[number % 3]
            rows = {"push": np.arange(1, count + 1), "log_x": np.ones(count)}
            # Channels first, and a reward in row 0: an import of other tools' files changes both.
            rows |= {"planes": np.ones((count, 3, 16, 16), np.uint8), "reward": -np.zeros(count)}
            for field, dtype in zip(ODD_NAMES, DTYPES.values(), strict=True):
                bits = random.integers(
                    0, 256 if dtype.kind != "b" else 2, count * 2 * dtype.itemsize
                )
                rows[field] = bits.astype(np.uint8).view(dtype).reshape(count, 2)
            data.add_episode(rows, id=id, tags=tags[number % 3])
    assert_round_trip(cli, tmp_path / "out", name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "store"]
    if name == "minari":
        dataset = minari.MinariDataset(tmp_path / "out" / "data")
        assert [len(theirs) for theirs in dataset] == [3, 0, 1, 3, 0, 1]


@pytest.mark.parametrize("name", FORMATS)
def test_trimmed_running_and_long_episodes_come_back(cli, tmp_path, name, monkeypatch):
    monkeypatch.setattr(exporting, "PART_BYTES", 10_000)
    fill(cli, [episode(0, 80, terminal=True)], max_steps=50)
    with replaysvc.open(cli.store) as client:
        rows = episode(1, 5) | {"is_last": np.zeros(5, bool)}
        writer = client.dataset("d").writer()
        for row in range(5):
            writer.add({field: column[row] for field, column in rows.items()})
        writer.flush()
        # Closing the writer would end its episode.
        client._session.handles.clear()
    assert [(s.first_row, s.running) for s in cli.summaries()] == [(33, False), (0, True)]
    result = assert_round_trip(cli, tmp_path / "out", name)
    assert "trimmed episodes" in result.out
    assert "running episodes" in result.out


@pytest.mark.parametrize("name", FORMATS)
def test_a_snapshot_with_mutable_values_comes_back(cli, tmp_path, name):
    def overwrite(dataset, value):
        with replaysvc.open(cli.store) as client:
            data = client.dataset(dataset)
            ids = data.sample(4, 8, seed=0, ids=True)["sample/step_id"]
            data.update(ids, fields={"latent": np.full((4, 8, 2), value, np.float32)})
            data.snapshot("kept")

    fill(cli, three(), fields={"latent": {"dtype": "float32", "shape": [2], "mutable": True}})
    overwrite("d", 5)
    cli.take(tmp_path / "out", "--format", name, dataset="d@kept")
    cli.bring(tmp_path / "out", dataset="again")
    assert_episodes(cli.episodes("again"), cli.episodes())
    assert max(rows["latent"].max() for rows in cli.episodes("again")) == 5
    assert cli.info("again").fields["latent"].mutable
    overwrite("again", 6)
    assert "3 were imported before" in cli.bring(tmp_path / "out", dataset="again").out


def test_npz_files_are_what_dreamerv3_torch_loads(cli, tmp_path):
    episodes = [episode(number, 12 - number) for number in range(11)]
    fill(cli, [{k: v for k, v in rows.items() if k != "is_terminal"} for rows in episodes])
    assert "exported 11 episodes (66 steps)" in cli.take(tmp_path / "out").out
    loaded = []
    for path in sorted((tmp_path / "out").iterdir()):
        with np.load(path) as file:
            loaded.append(dict(file))
        assert int(path.stem.split("-")[-1]) == len(loaded[-1]["reward"])
    assert_episodes(loaded, episodes)


def test_plain_zarr_reads_the_group(cli, tmp_path, monkeypatch):
    episodes = [*three(), episode(3, 1500)]
    fill(cli, episodes)
    cli.take(tmp_path / "walk.zarr")
    group = zarr.open_group(tmp_path / "walk.zarr", mode="r")
    assert_episodes([{name: a[:] for name, a in group["data"].arrays()}], [end_to_end(episodes)])
    monkeypatch.chdir(tmp_path)
    (code,) = code_blocks("docs/reference/import-export.md", "python")
    exec(code, names := {})
    assert list(names["episodes"]) == ["e0", "e1", "e2", "e3"]
    assert_episodes(list(names["episodes"].values()), episodes)


def test_a_lost_chunk_of_an_export_is_no_zeros(cli, tmp_path):
    fill(cli, three())
    cli.take(tmp_path / "out.zarr")
    (tmp_path / "out.zarr" / "data" / "reward" / "0").unlink()
    assert "data/reward/0 is missing" in cli.bring(tmp_path / "out.zarr", dataset="x", status=1).err


def test_nothing_is_overwritten(cli, source):
    fill(cli, three())
    cli.take(source)
    before = {path: path.read_bytes() for path in source.iterdir()}
    for destination in (source, min(before)):
        assert "not an empty folder" in cli.take(destination, status=1).err
    assert {path: path.read_bytes() for path in source.iterdir()} == before


def test_a_failed_export_leaves_nothing(cli, tmp_path, monkeypatch):
    fill(cli, three())
    assert "no dataset 'typo'" in cli.take(tmp_path / "out", dataset="typo", status=1).err
    read = exporting.Outgoing._read

    def interrupt(self, summary, *rows):
        if summary.id == "e2":
            raise KeyboardInterrupt
        return read(self, summary, *rows)

    monkeypatch.setattr(exporting.Outgoing, "_read", interrupt)
    cli.take(tmp_path / "out", status=130)
    assert not (tmp_path / "out").exists()


def test_erasure_during_an_export_gives_whole_episodes(client, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "PART_BYTES", 10_000)
    data, long = client.dataset("d"), episode(1, 100)
    data.add_episode(episode(0, 5))
    data.add_episode(long)
    budgets = [99, 99, 99, 40]

    def shrink():
        if budgets:
            client.dataset("d", max_steps=budgets.pop(0), shrink=True)

    job = Job(Options())
    taken = [e.read(0, e.rows) for _, e in exporting.Outgoing(data, tmp_path, job, shrink)]
    expected = {name: column[59:] for name, column in long.items()}
    assert_episodes(taken, [expected | {"is_first": np.arange(41) == 0}])
    assert "some were erased before their turn came (1 episode)" in job.notes


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("part_bytes", [20_000, 1 << 20])
def test_text_and_decoded_jpeg_come_back(cli, tmp_path, monkeypatch, name, part_bytes):
    monkeypatch.setattr("replaysvc.formats.exporting.PART_BYTES", part_bytes)
    texts = ["wipe", "", "拭く 🧽", "x" * 3000, "wipe"]
    with replaysvc.open(cli.store) as client:
        data = client.dataset("d", fields={"image": {"codec": "jpeg"}})
        data.add_episode({"image": frames(5), "task": texts, "action": texts[::-1]})
    cli.take(tmp_path / "out", "--format", name)
    cli.bring(tmp_path / "out", dataset="again")
    assert_episodes(cli.episodes("again"), cli.episodes())


def test_a_fields_name_never_leads_out_of_an_npz_file(cli, tmp_path):
    rows = {name: np.ones(2, np.float32) for name in ("../up", "/root", "a\\b", "c:d", "a/b")}
    with replaysvc.open(cli.store) as client:
        client.dataset("d").add_episode(rows)
    cli.take(tmp_path / "out")
    with zipfile.ZipFile(next((tmp_path / "out").glob("*.npz"))) as file:
        assert {"..%2Fup.npy", "%2Froot.npy", "a%5Cb.npy", "a/b.npy"} <= set(file.namelist())
    cli.bring(tmp_path / "out", dataset="back")
    assert cli.episodes("back")[0].keys() >= rows.keys()


@pytest.mark.parametrize("kind", ["npz", "zarr", "minari", "lerobot"])
def test_absent_values_stay_absent(cli, tmp_path, kind):
    has = {"sample/set/action": [False, True, False, True], "sample/set/hint": [1, 0, 0, 0]}
    with replaysvc.open(cli.store) as client:
        optional = {"dtype": "float32", "optional": True}
        data = client.dataset("d", fields={"action": optional, "hint": optional})
        data.add_episode(dict.fromkeys(("state", "action", "hint"), np.ones(4, np.float32)) | has)
    cli.take(tmp_path / "out", "--format", kind)
    cli.bring(tmp_path / "out", dataset="back")
    (back,) = cli.episodes("back")
    assert {key: back[key].tolist() for key in has} == has
