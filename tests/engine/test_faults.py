"""A crash, a full disk and an I/O error at every file-system call of a store's life."""

import copy
import errno
import functools

import pytest

from replaysvc.engine.upkeep.compaction import Effort
from replaysvc.engine.write import updates
from replaysvc_client import NotFound, StorageError, StorageFull
from support.cells import assert_batch, rows
from support.disk import ROOT, Disk, open_on
from support.effort import thorough
from support.model import Model, Real

# Appends, erasure, trimming, deletion, pieces, rewriting, recovery of a journal, and a drop.
ROWS = [
    ("resize", 60),
    ("post", 1, 0, 20, True),
    ("post", 2, 0, 10, False),
    ("seal",),
    ("post", 3, 0, 30, True),
    ("post", 2, 10, 25, False),
    ("kill",),
    ("post", 2, 10, 25, False),
    ("post", 4, 0, 5, True),
    ("delete", 3),
    ("post", 2, 25, 90, True),
    ("post", 5, 0, 8, False),
    ("step", [(5, 8, 10, False), (6, 0, 3, True), (7, 0, 1, False)]),
    ("seal",),
    ("resize", 30),
    ("drop",),
    ("resize", 10),
]
# First values, updates, moving values out of a mostly replaced file, a snapshot and its fork.
UPDATES = [
    ("declare",),
    ("post", 1, 0, 12, False),
    ("update", [(0, 1), (0, 2), (0, 1)], 5, 100),
    ("kill",),
    ("update", [(0, row) for row in range(2, 11)], None, 200),
    ("clean",),
    ("snapshot", "a"),
    ("update", [(0, 0), (0, 11)], 2, 300),
    ("post", 1, 12, 14, True),
    ("fork", "a", "fork"),
    ("delete_snapshot", "a"),
]
SCRIPTS = {"rows": ROWS, "updates": UPDATES}
# One loop writes and reads all of a segment's arrays, so a quick run spares these the errors.
ALIKE = {"episode", "row", "reward", "is_first", "episode_ends", "episode_ids", "counts", "scores"}
each_script = pytest.mark.parametrize("script", SCRIPTS)


@pytest.fixture(autouse=True)
def _clean_small_files(monkeypatch):
    monkeypatch.setattr(updates, "_SLACK_BYTES", 0)


class Run:
    """Plays the script on a disk that has one fault in store."""

    def __init__(self, script, at=None, fault=None):
        self.disk, self.model, self.real = Disk(), Model(), None
        self.calls = self.disk.calls
        self.fault = self.disk.fault = lambda number, call: fault if number == at else None
        # The states that the store may be in: a write that was not acknowledged may be there.
        self.allowed = [None]
        self.steps = iter(SCRIPTS[script])
        self.step = None

    def play(self):
        for step in self.steps:
            self.step = step
            self.attempt()

    def attempt(self):
        action, *arguments = self.step
        if action == "kill":
            self.real, self.disk = None, self.disk.after_kill()
            self.disk.calls, self.disk.fault = self.calls, self.fault
        self.real = self.real or Real(*open_on(self.disk))
        if action == "seal":
            self.real.store.get("train").upkeep.seal(Effort.CLOSING)
        elif action == "clean":
            self.real.clean()
        elif action != "kill":
            after = copy.deepcopy(self.model)
            getattr(after, action)(*arguments)
            self.allowed.append(after.state())
            getattr(self.real, action)(*arguments)
            self.model, self.allowed = after, [after.state()]

    def after_power_loss(self, seed=None):
        return Real(*open_on(Disk(self.disk.root).after_power_loss(seed))).state()


@functools.cache
def all_calls(script):
    run = Run(script)
    run.play()
    return run.calls


def crashes(script):
    """Each call's number, the disk as a crash there would leave it, and the states allowed."""
    found, run = [], Run(script)
    run.fault = run.disk.fault = lambda n, _: found.append((n, run.disk.copy(), [*run.allowed]))
    run.play()
    return found


def check_crashes(found):
    # Most calls change nothing, and a disk that has been opened once would open the same again.
    opened = {}

    def state(disk):
        """What it shows when opened, and the disk as that leaves it."""
        if (key := disk.digest()) not in opened:
            disk = disk.copy()
            opened[key] = Real(*open_on(disk)).state(), disk
        return opened[key]

    for number, disk, allowed in found:
        assert state(disk.after_power_loss())[0] in allowed
        assert state(disk.after_power_loss(seed=number))[0] in allowed
        # What a store shows after a kill is as good as acknowledged, so it must last.
        seen, reopened = state(disk.after_kill())
        assert seen in allowed
        assert state(reopened.after_power_loss())[0] == seen


@each_script
def test_a_crash_at_every_call(script):
    calls = all_calls(script)
    assert {"write", "sync", "rename", "remove", "read"} <= {call for call, _ in calls}
    found = crashes(script)
    assert len(found) == len(calls)
    check_crashes(found)
    print(f"{len(calls)} crash points")


def test_the_updates_move_values_and_delete_a_file():
    calls = [call for call, path in all_calls("updates") if path.match("train/values/*")]
    assert {"read_into", "remove"} <= set(calls)


@each_script
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
def test_an_error_at_every_call(script, code):
    for number, (call, path) in enumerate(all_calls(script)):
        # The two differ only in the error raised, so a quick run gives each to one call in seven.
        picked = number % 7 == (0 if code == errno.EIO else 3) and not ALIKE & set(path.parts)
        if not (picked or thorough()):
            continue
        run = Run(script, number, code)
        try:
            run.play()
            # Only deleting what is no longer needed may fail without a word.
            # And a full disk does not stop a deletion, whose record is written at a second try.
            recorded = path.stem == "deleted" or path == ROOT or "journal" in path.parts
            assert call in ("remove", "names") or (recorded and code == errno.ENOSPC), (call, path)
        except (StorageError, OSError) as error:
            assert run.real is None or isinstance(error, StorageFull) == (code == errno.ENOSPC)
            assert run.after_power_loss() in run.allowed
            assert run.real is None or run.real.state() in run.allowed
            try:
                run.attempt()
            except NotFound:
                assert run.step[0] in ("drop", "delete_snapshot")
                getattr(run.model, run.step[0])(*run.step[1:])
            run.play()
        assert run.real.state() == run.model.state()
        assert len(run.disk.descriptors) <= 1 + run.model.has_latent
        assert run.after_power_loss(seed=number) == run.model.state()


SYNCED = {
    "rows": "*.log journal c.0 zarr.json image segments .manifest* erased-* datasets state-*",
    "updates": "values/0* train/values snapshots .temporary-*/values .temporary-*/segments/*/data",
}


@pytest.mark.parametrize(
    "script, name",
    [
        pytest.param(script, name, marks=[pytest.mark.thorough] * (place > 0))
        for script in SYNCED
        for place, name in enumerate(SYNCED[script].split())
    ],
)
def test_a_missing_fsync_is_noticed(monkeypatch, script, name):
    sync = Disk.sync

    def careless(disk, descriptor):
        node, path = disk.descriptors[descriptor]
        before = node.synced
        sync(disk, descriptor)
        if path.match(name):
            node.synced = before

    monkeypatch.setattr(Disk, "sync", careless)
    found = crashes(script)[::5]
    with pytest.raises((AssertionError, OSError)):
        check_crashes(found)


def test_a_write_whose_fsync_failed_never_shows_up_later():
    disk = Disk()
    real = Real(*open_on(disk))
    real.post(1, 0, 5, False)
    # With the truncation failing too, the refused record stays in its file, whole.
    disk.fault = lambda number, call: errno.EIO if call in ("sync", "truncate") else None
    with pytest.raises(StorageError, match="cannot write the journal"):
        real.post(1, 5, 50, True)
    disk.fault = lambda number, call: None
    real.post(1, 5, 7, False)
    assert Real(*open_on(disk.after_kill())).state()[0] == [(1, 0, 7, True)]


def test_a_full_disk_opens_serves_reads_and_recovers():
    def full(number, call):
        return errno.ENOSPC if call in ("create", "write", "make_directory") else None

    disk = Disk()
    Real(*open_on(disk)).post(1, 0, 50, True)
    disk = disk.after_kill()
    disk.fault = full
    store, client = open_on(disk)
    data, used = client.dataset("train"), disk.used()
    for attempt in (lambda: data.add_episode(rows(2, 5)), store.get("train").upkeep.seal):
        with pytest.raises(StorageFull, match="the disk is full"):
            attempt()
    assert_batch(data.sample(4, 8))
    assert (data.info().episodes, disk.used()) == (1, used)
    disk.fault = lambda number, call: None
    data.add_episode(rows(2, 5), id="2")
    client.close()
    assert Real(*open_on(disk.after_power_loss())).state()[0] == [
        (1, 0, 50, False),
        (2, 0, 5, False),
    ]
