"""Block tables: the same frames, in files that are shared, private, bounded and checked."""

import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
import types

import numpy as np
import pytest

import replaysvc
from replaysvc_client import Mixture
from replaysvc_client._read import table_files, tables
from replaysvc_client.transitions import stream_transitions
from replaysvc_core import codecs
from support.cells import assert_same

SHAPE = (21, 21, 3)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tables, "_FIRST_BYTES", 0)
    yield table_files.folder()
    tables._drop_unused(-math.inf)


def fill(data, noisy=False):
    """A dot moves over a plain picture, in two segments."""
    for number in range(2):
        image = np.random.default_rng(number).integers(
            1 + 255 * noisy, size=(700, *SHAPE), dtype=np.uint8
        )
        image.reshape(700, -1)[np.arange(700), np.arange(700) + 623 * number] = (
            1 + np.arange(700) % 255
        )
        data.add_episode({"obs": image, "action": np.arange(700), "reward": np.ones(700)})
        data.snapshot(str(number))
    return data


def assert_right(source, batches=20, **options):
    with source.stream(8, 9, seed=0, prefetch=0, **options) as stream:
        for index, batch in enumerate(itertools.islice(stream, batches)):
            assert_same(batch, source.sample(8, 9, seed=0, index=index, **options))


def without_decoding(monkeypatch, stream, count=20):
    """Batches that a stream gives, once it has had time for its tables, though no chunk decodes."""
    list(itertools.islice(stream, 20))
    with monkeypatch.context() as patch:
        patch.setattr(codecs.Blosc, "decompress", None)
        return list(itertools.islice(stream, count))


def test_tables_take_the_place_of_chunks_and_go_at_the_end(data, folder, monkeypatch):
    fill(data)
    with data.stream(8, 9, seed=0, prefetch=0, mode="pad", context=2) as stream:
        for index, batch in enumerate(without_decoding(monkeypatch, stream), 20):
            assert_same(batch, data.sample(8, 9, seed=0, index=index, mode="pad", context=2))
        assert not stream._cache.nbytes
    assert 0 < sum(file.stat().st_size for file in folder.iterdir()) < 1400 * math.prod(SHAPE) / 4
    assert folder.stat().st_mode & 0o777 == 0o700
    tables._drop_unused(-math.inf)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("n_step", [1, 3])
def test_stacks_and_mixtures(client, folder, monkeypatch, n_step):
    data, noisy = fill(client.dataset("a")), fill(client.dataset("b"), noisy=True)
    assert_right(Mixture({data: 1, noisy: 1, fill(client.dataset("c")): 1}))
    options = {"stack": 4, "n_step": n_step, "seed": 0, "prefetch": 0}
    tabled = without_decoding(monkeypatch, stream_transitions(data, 16, **options))
    plain = itertools.islice(stream_transitions(data, 16, cache_bytes=0, **options), 20, None)
    for batch, expected in zip(tabled, plain, strict=False):
        assert_same(batch, expected)


def test_noisy_frames_get_no_table_and_are_cached(data, folder, monkeypatch):
    with fill(data, noisy=True).stream(64, 9, seed=0, prefetch=0) as stream:
        without_decoding(monkeypatch, stream)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("obstacle", ["no room", "a folder that others may read"])
def test_without_a_place_for_tables_the_batches_are_the_same(data, folder, monkeypatch, obstacle):
    if obstacle == "no room":
        monkeypatch.setenv("REPLAYSVC_TABLE_BYTES", "1000")
    else:
        folder.chmod(0o755)
    assert_right(fill(data))
    assert not list(folder.iterdir())


def test_a_killed_learners_tables_are_used_checked_and_cleared_away(tmp_path, folder, monkeypatch):
    with replaysvc.open(tmp_path / "store") as client:
        fill(client.dataset("train"))
    code = f"""import itertools, os, replaysvc
stream = replaysvc.open({str(tmp_path / "store")!r}, read_only=True).dataset("train").stream(64, 9)
list(itertools.islice(stream, 50))
os._exit(0)"""
    subprocess.run([sys.executable, "-c", code], check=True)
    table, *_ = found = list(folder.glob("*.table"))
    with replaysvc.open(tmp_path / "store") as client:
        with monkeypatch.context() as patch:
            patch.setattr(table_files, "write_table", None)
            assert_right(client.dataset("train"))
        contents = {file: file.read_bytes() for file in found}
        tables._drop_unused(-math.inf)
        table.write_bytes(b"\xff" + contents[table][1:])
        (left_over := folder / "old.table").write_bytes(b"x")
        os.utime(left_over, (0, 0))
        assert_right(client.dataset("train"))
        assert {file: file.read_bytes() for file in folder.iterdir()} == contents


def test_tables_survive_a_pause_and_go_once_they_are_not_drawn_from(data, folder, monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=time.sleep)
    monkeypatch.setattr(tables, "time", clock)

    def tables_after(seconds):
        clock.now += seconds
        next(stream)
        tables._drop_unused(tables._UNUSED_SECONDS)
        return len(list(folder.glob("*.table")))

    # Too short to be merged with the rows before it.
    image = np.zeros((300, *SHAPE), np.uint8)
    fill(data).add_episode({"obs": image, "action": np.arange(300), "reward": np.ones(300)})
    data.snapshot("short")
    assert_right(data)
    with data.stream(1, 2, seed=0, prefetch=0) as stream:
        assert [tables_after(0), tables_after(600)] == [2, 2]
        data.delete_episode(min(data.episodes(), key=lambda episode: episode.steps).id)
        assert [tables_after(1) for _ in range(40)][-1] == 1
