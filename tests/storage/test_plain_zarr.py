"""Other zarr readers see what the store holds, by the recipe in docs/reference/format.md."""

import numpy as np
import tensorstore
import zarr

from support.cells import assert_episode, assert_same, one_row, rows
from support.pages import code_blocks


def read_with_tensorstore(path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec, read=True).result().read().result()


def test_zarr_and_tensorstore_read_every_episode_after_a_clean_stop(store):
    recipe = {}
    exec(code_blocks("docs/reference/format.md", "python")[0], recipe)
    odd = {name: {"dtype": "float16", "optional": True} for name in ("A/b", "a/b", "zarr.json")}
    data = store.client.dataset("train", max_steps=6000, fields=odd)
    with data.writer() as writer:
        for number in range(30):
            extra = {"A/b": np.ones(200), "log_x": np.ones(200)} if number > 20 else {}
            data.add_episode(rows(number, 200) | extra, id=f"é{number}", tags=["t"])
            for row in range(100):
                writer.add(one_row(99, number * 100 + row))
            writer.flush()
    data.delete_episode("é25")
    data.add_episode(rows(50, 9) | {"a/b": np.ones(9), "sample/set/a/b": np.arange(9) % 2 > 0})
    names = [*data.info().fields, *(f"sample/set/{name}" for name in (*odd, "log_x"))]
    expected = {summary.id: data.episode(summary.id, fields=names) for summary in data.episodes()}
    assert any(summary.first_row for summary in data.episodes())
    store.stop()
    folder = store.directory / "datasets" / "train"
    assert not list((folder / "journal").iterdir())
    assert len(list((folder / "segments").iterdir())) > 3
    for found in (
        recipe["read_dataset"](folder),
        recipe["read_dataset"](folder, read_with_tensorstore),
    ):
        assert found.keys() == expected.keys()
        for episode, arrays in expected.items():
            assert_same(found[episode], arrays)
    store.start()


def test_a_segment_is_episodes_end_to_end(store):
    for number in range(3):
        store.client.dataset("train").add_episode(rows(number, 10 + number))
    store.restart()
    (segment,) = (store.directory / "datasets" / "train" / "segments").iterdir()
    group = zarr.open_group(segment, mode="r")
    assert group["meta/episode_ends"][:].tolist() == [10, 21, 33]
    assert_episode({name: array[10:21] for name, array in group["data"].arrays()}, 1, 11)


def test_the_recipe_reads_text(store):
    recipe, task = {}, ["", "stack", "stack", "é" * 100]
    exec(code_blocks("docs/reference/format.md", "python")[0], recipe)
    store.client.dataset("train").add_episode({"task": task}, id="e")
    store.restart()
    found = recipe["read_dataset"](store.directory / "datasets" / "train")
    assert found["e"]["task"].tolist() == task
