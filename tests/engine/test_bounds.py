"""What must stay bounded however long a store runs: disk, memory, descriptors and work."""

import concurrent.futures
import contextlib
import gc
import math
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import settings

import replaysvc
from replaysvc.embedded import EmbeddedStore
from replaysvc.engine.limits import Limits
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.store import open_store
from replaysvc.engine.upkeep import compaction, schedule
from replaysvc.storage.files import Files
from replaysvc.storage.manifest import Counters
from replaysvc.storage.records import DeleteEpisodes
from replaysvc_client import Client, Conflict, ReplayError, Unreachable, connect
from replaysvc_client._write import row_queue
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import StoredSettings
from replaysvc_core.requests import DeleteDataset
from replaysvc_core.sampling.pool import Pool
from replaysvc_core.schema import Schema
from replaysvc_core.sharing import Era, Sharing
from support.catalogs import append
from support.cells import assert_batch, assert_episode, one_row, rows
from support.disk import Disk, open_on
from support.server import Server, wait_until


def add_episodes(catalog, lengths):
    serial = catalog.counters.next_serial
    append(catalog, [str(serial + number) for number in range(len(lengths))], lengths, True)


def test_weights_equal_a_recount_after_many_adds_and_erasures():
    random = np.random.default_rng(0)
    catalog = Catalog(StoredSettings(max_steps=20_000), Schema(), Counters())
    table = catalog.table
    indexes = {window: Pool(table, window, None) for window in (None, 4)}
    # The thorough profile makes this more than a million episodes.
    for _ in range(max(150, settings.default.max_examples)):
        add_episodes(catalog, random.integers(1, 12, 700))
        catalog.apply(DeleteEpisodes([table.ids[s] for s in random.choice(table.live(), 20)]))
        held = (table.stop - table.first)[: table.count]
        for window, weights in indexes.items():
            weights.refresh()
            expected = np.maximum(held - 3, 0) if window else held * (held > 1)
            every_draw = weights.find(np.arange(expected.sum(), dtype=np.uint64))
            assert weights.total == expected.sum()
            assert np.array_equal(np.bincount(every_draw, minlength=table.count), expected)
    assert catalog.counters.total_episodes > 20 * len(table.slots)
    assert table.count < 3 * len(table.slots)
    assert len(catalog.placement._keys) < 4 * len(table.slots)
    assert catalog.sources.live.sum() == catalog.rows


def test_a_write_among_many_episodes_dirties_only_its_own_pages():
    catalog = Catalog(StoredSettings(max_steps=100_000), Schema(), Counters())
    add_episodes(catalog, np.full(100_000, 2))
    seen = catalog.table.changes
    add_episodes(catalog, np.full(1, 2))
    assert np.flatnonzero(catalog.table.page_changes > seen).tolist() == [0, 97]


def test_a_slow_actor_among_fast_ones_pins_no_disk():
    disk, random = Disk(), np.random.default_rng(0)
    store, client = open_on(disk)
    data, sizes = client.dataset("train", max_steps=10_000), []
    with data.writer() as writer:
        for step in range(8000):
            noise = random.integers(0, 256, (5, 1024), np.uint8)
            writer.add_batch({"noise": noise}, mask=[step % 100 == 0, *[True] * 4])
            if step % 100 == 99:
                writer.flush()
                store.get("train").upkeep.maintain(time.monotonic())
                sizes.append(disk.used())
        segment = compaction.segment_rows(store.get("train").catalog) * 1024
        assert max(sizes) < 1.25 * data.info().raw_bytes + 2 * segment
        assert data.info().total_steps > 3 * data.info().steps
    client.close()


def test_sporadic_checkpoints_leave_few_segments():
    store, client = open_on(Disk())
    for number in range(100):
        client.dataset("train").add_episode(rows(number, 5, image=None))
        store.get("train").upkeep.seal()
    assert len(store.get("train").upkeep.checkpointer.segments) <= 7


@pytest.fixture
def no_collector():
    """A server freezes what it loads at its start, and full collections are rare in any case."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("how", ["deleted", "closed", "snapshot deleted", "snapshot idle"])
def test_a_dataset_that_is_let_go_frees_its_memory_at_once(tmp_path, no_collector, how):
    store = open_store(tmp_path, Limits())
    with Client(EmbeddedStore(store)) as client:
        fields = {"latent": {"dtype": "int32", "mutable": True}}
        data = client.dataset("train", fields=fields, limiter={"ratio": 100})
        data.add_episode(rows(0, 50))
        data.update([1, 2], priority=2, fields={"latent": [1, 2]})
        data.flush()
        used = data.snapshot("s") if "snapshot" in how else data
        used.sample(4, 4, select={"recent": 1, "priority": 1}, min_score=0)
        with contextlib.suppress(Conflict):
            used.add_episode(rows(1, 5))
        catalog = store.get(used.name).catalog
        held = [
            weakref.ref(part) for part in (catalog.table, catalog.marks.columns.get("priority"))
        ]
        del catalog
        if how == "deleted":
            client.delete_dataset("train")
        elif how == "closed":
            client.close()
        elif how == "snapshot deleted":
            data.delete_snapshot("s")
        else:
            store.snapshots.release_idle(math.inf)
        wait_until(lambda: all(reference() is None for reference in held), 10)


def test_many_segments_need_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "_SEGMENT_ROWS", 30)
    monkeypatch.setattr(compaction, "_SMALLEST_ROWS", 1)
    monkeypatch.setattr(Files, "sync", lambda files, descriptor: None)
    with replaysvc.open(tmp_path / "store") as client, client.dataset("train").writer() as writer:
        for number in range(2300):
            for _ in range(3):
                writer.add({"image": np.full(1024, number % 251, np.uint8), "episode": number})
            writer.end_episode()
    assert len(list(tmp_path.glob("store/datasets/train/segments/*"))) >= 200
    with Server(tmp_path, before="ulimit -n 100") as server, connect(server.url) as client:
        batch = client.dataset("train").sample(512, 16)
        assert np.array_equal(batch["image"][..., 5], batch["episode"] % 251)
        assert len(np.unique(batch["episode"])) > 1000


def test_64_writers_on_a_slow_disk_are_slowed_and_lose_nothing(tmp_path, monkeypatch):
    backlog = []

    def slow(files, descriptor):
        time.sleep(0.003)

    def write(env):
        with data.writer() as writer:
            for row in range(50):
                writer.add(one_row(env, row))
                assert writer._queue._bytes < 22_000
                if row % 10 == 9:
                    writer.flush()
                    backlog.append(store.get("train").schedule.unsealed_rows)

    monkeypatch.setattr(Files, "sync", slow)
    monkeypatch.setattr(compaction, "_SEGMENT_ROWS", 100)
    monkeypatch.setattr(compaction, "_SMALLEST_ROWS", 1)
    monkeypatch.setattr(row_queue, "_QUEUE_BYTES", 20_000)
    store = open_store(tmp_path, Limits())
    with Client(EmbeddedStore(store)) as client:
        data = client.dataset("train")
        records = []
        store.on_sync = records.append
        threads = [threading.Thread(target=write, args=(env,)) for env in range(64)]
        for thread in threads:
            thread.start()
        with data.stream(4, 8) as stalled:
            assert_batch(next(stalled))
            for thread in threads:
                thread.join()
            assert store.get("train").reader.sampled_rows <= 3 * 4 * 8
        assert max(backlog) <= 3 * 100 + 64 * 10
        assert len(records) < 64 * 5 / 2
        for summary in data.episodes():
            arrays = data.episode(summary.id)
            assert_episode(arrays, arrays["episode"][0], 50)
        assert data.info().episodes == 64


def test_a_write_in_process_waits_for_a_busy_store_as_one_over_http_does(monkeypatch, caplog):
    monkeypatch.setattr(compaction, "_SEGMENT_ROWS", 10)
    monkeypatch.setattr(compaction, "_SMALLEST_ROWS", 1)
    monkeypatch.setattr(schedule, "_BACKLOG_WAIT", 0.01)
    store, client = open_on(Disk())
    data = client.dataset("train")
    data.add_episode(rows(0, 50))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        write = pool.submit(data.add_episode, rows(1, 50), id="1")
        wait_until(lambda: write.done() or "not keeping up" in caplog.text)
        store.get("train").upkeep.seal()
        assert_episode(data.episode(write.result()), 1, 50)
    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="not keeping up"):
        patch.setattr(client._store, "_retry_seconds", 0.05)
        data.add_episode(rows(2, 50))
    caplog.clear()
    client.close()
    with pytest.raises(Unreachable, match="closed"):
        EmbeddedStore(store).send(DatasetRef("train"), DeleteDataset())
    assert "still trying" not in caplog.text


@pytest.mark.parametrize("read", ["sample", "episode"])
def test_rows_erased_between_planning_and_reading_are_still_right(read):
    disk = Disk()
    store, client = open_on(disk)
    data = client.dataset("train")
    data.add_episode(rows(1, 300), id="1")
    store.get("train").upkeep.seal()

    def erase_first(number, call):
        disk.fault = lambda number, call: None
        data.delete_episode("1")
        store.get("train").upkeep.seal()

    disk.fault = erase_first
    if read == "sample":
        assert_batch(data.sample(4, 64))
    else:
        assert_episode(data.episode("1"), 1, 300)
    assert (data.info().episodes, data.info().damage) == (0, [])
    store.get("train").upkeep.maintain(time.monotonic())
    assert disk.used() < 5000


def test_concurrent_uploads_share_the_memory_for_decoded_rows(tmp_path):
    zeros = {"x": np.zeros((100, 100_000), np.uint8)}
    with replaysvc.open(tmp_path, limits=Limits(max_decoded_bytes=25_000_000)) as client:
        data = client.dataset("train", max_steps=0)
        tracemalloc.start()
        try:
            with concurrent.futures.ThreadPoolExecutor(16) as pool:
                list(pool.map(data.add_episode, [zeros] * 16))
            assert tracemalloc.get_traced_memory()[1] < 40_000_000
        finally:
            tracemalloc.stop()
        assert data.info().episodes == 16


def test_step_ids_never_overflow(tmp_path):
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train", max_steps=0)
        client._store.store.get("train").catalog.counters.next_serial = 2**31 - 1
        data.add_episode(rows(0, 2))
        steps = data.sample(1, 2, ids=True)["sample/step_id"]
        assert steps.tolist() == [[2**63 - 2**32, 2**63 - 2**32 + 1]]
        with pytest.raises(ReplayError, match="episodes in its life"):
            data.add_episode(rows(1, 2))
        with pytest.raises(ReplayError, match="more serials than"):
            Sharing(2, eras=(Era(0, 2),)).steps(steps, 0)
