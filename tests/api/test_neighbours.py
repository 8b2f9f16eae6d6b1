"""No peer and no dataset can stall another, and a full disk can be freed from inside."""

import concurrent.futures
import contextlib
import os
import shutil
import socket
import subprocess
import threading
import types

import numpy as np
import pytest

import replaysvc
from replaysvc.api import flow
from replaysvc.cli import main
from replaysvc.engine import maintenance
from replaysvc.engine.upkeep import compaction, schedule
from replaysvc.engine.upkeep.housekeeping import Upkeep
from replaysvc_client import StorageFull, connect
from support.cells import rows
from support.server import Server, wait_until

NOISE = np.random.default_rng(0).integers(0, 256, (100, 8192), np.uint8)


def test_frozen_peers_are_cut_off_when_others_need_their_memory(tmp_path):
    with (
        Server(tmp_path, "--max-decoded-bytes", 20 << 20) as server,
        connect(server.url) as client,
        contextlib.ExitStack() as peers,
    ):

        def peer(request):
            link = peers.enter_context(socket.create_connection(("127.0.0.1", server.port), 20))
            link.sendall(request.replace(b"\n", b"\r\n"))
            return link

        data = client.dataset("train")
        data.add_episode({"x": NOISE})
        post = b"POST /v1/datasets/train/%s HTTP/1.1\nHost: localhost\n%s\n\n%s"
        for _ in range(3):
            peer(post % (b"episodes/e/rows", b"Transfer-Encoding: chunked", b"1\n \n"))
        body = b'{"batch_size": 32, "length": 64}'
        readers = []
        for _ in range(3):
            readers.append(peer(post % (b"sample", b"Content-Length: %d" % len(body), body)))
            assert readers[-1].recv(1) == b"H"
            data.add_episode({"x": NOISE})
        assert server.log.count("cutting off") == 2


class Connection:
    """As much of uvicorn's as `Flow` uses."""

    def __init__(self, cycle):
        self.client, self.cycle, self.transport, self.aborted = id(self), cycle, self, False

    def abort(self):
        self.aborted = True


@pytest.mark.parametrize(
    ("bytes_a_second", "survives"), [(0, False), (100, False), (10_000, True), (None, False)]
)
def test_a_peer_has_time_only_while_it_makes_progress(monkeypatch, bytes_a_second, survives):
    """None is a peer that never finishes its request's head."""
    now = [0.0]
    monkeypatch.setattr(flow, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    budget = flow.Flow(1 << 20)
    began = bytes_a_second is not None
    connection = Connection(types.SimpleNamespace(response_complete=False) if began else None)
    hold = flow.Hold(budget, connection.client)
    if began:
        hold.wait_for_peer()
    for now[0] in range(1, 100):
        hold.moved(bytes_a_second or 0)
        budget.tick([connection])
        assert now[0] > 30 or not connection.aborted
    assert connection.aborted != survives


def test_large_requests_leave_memory_for_small_ones():
    budget = flow.Flow(16 << 20)
    oldest, large, larger, small = (flow.Hold(budget, None) for _ in range(4))
    assert budget.grant(oldest, 100 << 20) and budget.grant(large, 12 << 20)
    assert not budget.grant(larger, 13 << 20)
    assert budget.grant(small, 1 << 20)
    for hold in (oldest, large):
        budget.release(hold)
    assert budget.grant(larger, 13 << 20)
    assert budget.used == 14 << 20


def test_stuck_upkeep_holds_up_no_other_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "_SEGMENT_ROWS", 10)
    monkeypatch.setattr(compaction, "_SMALLEST_ROWS", 1)
    monkeypatch.setattr(schedule, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(maintenance, "_OPEN_DATASETS", 4)
    stuck, released, maintain = threading.Event(), threading.Event(), Upkeep.maintain

    def slow(upkeep, *arguments):
        if upkeep._name != "busy":
            stuck.set()
            released.wait()
        maintain(upkeep, *arguments)

    def journals():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return sum(link.startswith(str(tmp_path)) and link.endswith(".log") for link in links)

    monkeypatch.setattr(Upkeep, "maintain", slow)
    with replaysvc.open(tmp_path) as client, contextlib.ExitStack() as stack:
        stack.callback(released.set)
        for number in range(20):
            client.dataset(f"quiet-{number}").add_episode({"x": [0, 1]})
        assert stuck.wait(30)
        for number in range(5):
            client.dataset("busy").add_episode(rows(number, 40))
        wait_until(lambda: journals() <= 6)


def test_a_snapshot_that_is_slow_to_open_holds_up_nothing_else(tmp_path, monkeypatch):
    opening, released, begin = threading.Event(), threading.Event(), Upkeep.__init__

    def slow(upkeep, files, directory, *arguments):
        if directory.name == "slow":
            opening.set()
            released.wait()
        begin(upkeep, files, directory, *arguments)

    monkeypatch.setattr(Upkeep, "__init__", slow)
    with replaysvc.open(tmp_path) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        data = client.dataset("train")
        data.add_episode(rows(0, 5))
        snapshots = [data.snapshot(name) for name in ("slow", "quick")]
        waiting = pool.submit(snapshots[0].info)
        try:
            assert opening.wait(30)
            assert pool.submit(snapshots[1].fork, "other").result(30).info().steps == 4
        finally:
            released.set()
        assert waiting.result().steps == 4


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "store").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", tmp_path / "store"]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs root on Linux")
    yield tmp_path / "store"
    subprocess.run(["umount", tmp_path / "store"], check=True)


def stored(data):
    with contextlib.suppress(StorageFull):
        return data.add_episode({"x": NOISE})


def take_the_rest(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize(
    ("filler", "remedy"),
    [
        (None, "shrink"),
        (None, "thin out"),
        ("live", "shrink"),
        ("live", "delete"),
        ("before", "shrink"),
    ],
)
def test_a_full_disk_is_freed_from_inside(disk, filler, remedy):
    with replaysvc.open(disk) as client:
        data = client.dataset("train", max_steps=3200)
        while stored(data):
            pass
    if filler == "before":
        take_the_rest(disk)
    with replaysvc.open(disk) as client:
        if filler == "live":
            take_the_rest(disk)
        data = client.dataset("train")
        while stored(data):
            pass
        ids = [episode.id for episode in data.episodes()]
        if remedy == "shrink":
            client.dataset("train", max_steps=400, shrink=True)
        for id in {"thin out": ids[::2], "delete": ids[:-4]}.get(remedy, ()):
            data.delete_episode(id)
        for _ in range(3):
            newest = wait_until(lambda: stored(data))
        assert np.array_equal(data.episode(ids[-1] if remedy == "delete" else newest)["x"], NOISE)
    assert main(["check", "--store", str(disk)]) == 0


def test_a_crash_after_erased_rows_were_freed_is_no_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_PROMPT_SECONDS", 1000)
    for number in range(2):
        with replaysvc.open(tmp_path / "store") as client:
            client.dataset("train", max_steps=800).add_episode({"x": NOISE}, id=str(number))
    with replaysvc.open(tmp_path / "store") as client:
        client.dataset("train").delete_episode("0")
        dataset = client._store.store.get("train")
        assert dataset.cleanup.free_erased(dataset.upkeep.checkpointer.segments)
        shutil.copytree(tmp_path / "store", tmp_path / "crashed")
    assert main(["check", "--store", str(tmp_path / "crashed")]) == 0
    with replaysvc.open(tmp_path / "crashed") as client:
        data = client.dataset("train")
        assert ([episode.id for episode in data.episodes()], data.info().damage) == (["1"], [])
