"""A store: a directory of datasets, and the threads that look after them."""

import contextlib
import heapq
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from replaysvc.engine.call import Call
from replaysvc.engine.dataset import Hooks, OpenDataset, opened_read_only
from replaysvc.engine.limits import Limits
from replaysvc.engine.locks import NamedLocks
from replaysvc.engine.maintenance import Maintenance
from replaysvc.engine.snapshots import SEPARATOR, TEMPORARY, SnapshotManager
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.upkeep.checkpoint import manifest_of
from replaysvc.engine.upkeep.cleanup import Rescue
from replaysvc.storage.answers import replay
from replaysvc.storage.deleted import DeletedDatasets
from replaysvc.storage.files import Files, file_name, storage_error
from replaysvc.storage.lock import DirectoryLock
from replaysvc.storage.manifest import (
    COPIES,
    RESTORED,
    NoManifest,
    identity_of,
    publish_manifest,
    stage_manifest,
)
from replaysvc.storage.migration import is_outdated
from replaysvc.storage.records import damage_report
from replaysvc.storage.space import Space
from replaysvc_core.checks import brief
from replaysvc_core.errors import (
    Conflict,
    DatasetGone,
    NotFound,
    ReplayError,
    StorageError,
    StorageFull,
    Unreachable,
    error_to_json,
)
from replaysvc_core.identity import DatasetRef, RequestId
from replaysvc_core.info import LOST_FILE, LOST_PROBLEM, SnapshotInfo
from replaysvc_core.requests import Restore
from replaysvc_core.sharing import Sharing, proposal

log = logging.getLogger("replaysvc")
# A dataset that stands in for a lost one takes its serials from somewhere in this range, so that
# it is unlikely to share a step id with that one.
_SERIALS_AFTER_LOSS = range(1 << 20, 1 << 24)
# A fork skips this many serials, since the writers of its source may go on for a while.
_SERIALS_LEFT_TO_SOURCE = 1 << 16


class OpenStore:
    """A directory's datasets by name, and the upkeep that they share.

    Recovers every dataset when made. `open_store` adds the lock and the threads.
    """

    def __init__(
        self, directory: Path, files: Files, limits: Limits, rescue: Rescue | None = None
    ) -> None:
        self.directory = directory
        self.limits = limits
        self.lock: DirectoryLock | None = None
        # Datasets that cannot be opened, by directory name, with the reason.
        self.broken: dict[str, str] = {}
        self.on_sync: Callable[[float], None] = lambda seconds: None
        # Figures for monitoring, from the archive if the store has one.
        self.archive_figures: Callable[[], dict[str, float]] = dict
        # Whether readers on this machine are told where the sealed chunks are.
        self.offers_files = True
        # What tells this run from any other, and the URL that it is served at.
        self.instance, self.url = secrets.token_hex(16), ""
        self.files = files
        self._rescue = rescue
        self._root = directory / "datasets"
        self._datasets: dict[str, OpenDataset] = {}
        # A dataset's is held while it, or one of its snapshots, is created or dropped.
        self._naming = NamedLocks()
        # Each callback, with the name of the dataset that it watches.
        self._watchers: dict[Callable[[], object], str] = {}
        self._maintenance = Maintenance(self._datasets, self._late, self._tick)
        self.space = Space(files, directory)
        self._hooks = Hooks(
            self.notify, self._maintenance.hurry, lambda seconds: self.on_sync(seconds), self.space
        )
        self.snapshots = SnapshotManager(files, self._root, self._open)
        self._closing = threading.Lock()
        self.closed = False
        self.pid = os.getpid()
        self._deadline = math.inf
        files.ensure_directory(self._root)
        # A killed process may have made or renamed these without syncing.
        for path in (self._root, directory):
            files.sync_path(path)
        with contextlib.suppress(PermissionError):
            files.sync_path(directory.parent)
        for name in files.names(self._root):
            if name.startswith(TEMPORARY):
                with contextlib.suppress(OSError):
                    files.remove_tree(self._root / name)
        if not files.read_only:
            self.snapshots.finish_restores()
        self._deleted = DeletedDatasets(files, directory)
        for path in dataset_directories(files, directory):
            self.load(path)

    def load(self, directory: Path, new: bool = False) -> None:
        try:
            dataset = self._open(directory)
        except NoManifest as error:
            if not self.files.exists(directory):
                return  # Without the lock, its owner may have just deleted it.
            self.broken[directory.name] = f"{error}; run `replaysvc check --repair`"
            log.error("%s", self.broken[directory.name])
            return
        if dataset.name in self._datasets:
            twin = self._datasets[dataset.name].directory
            raise StorageError(f"{twin} and {directory} both hold dataset {dataset.name!r}")
        self.broken.pop(directory.name, None)
        dataset.reader.may_have_given_ids = not new
        if is_outdated(dataset.manifest) and not dataset.is_read_only:
            # On a full disk the dataset is still served, and a later checkpoint upgrades it.
            with contextlib.suppress(StorageFull):
                dataset.upkeep.seal()
        self._datasets[dataset.name] = dataset
        self.notify(dataset.name)

    def datasets(self) -> list[OpenDataset]:
        self._check_open()
        return self.loaded()

    def loaded(self) -> list[OpenDataset]:
        """The datasets, also while the store is closing."""
        return [dataset for _, dataset in sorted(self._datasets.copy().items())]

    def neighbour(self) -> Sharing | None:
        """This store's place in the dataset that has the most shards."""
        places = [d.catalog.shard for d in self.loaded() if d.catalog.shard]
        return max(places, key=lambda sharing: sharing.count, default=None)

    def find(self, name: str) -> OpenDataset | None:
        self._check_open()
        dataset = self._datasets.get(name)
        if dataset is None:
            self.limits.check_name(name, "a dataset's name")
            if file_name(name) in self.broken:
                raise StorageError(self.broken[file_name(name)])
            owner, _, snapshot = name.rpartition(SEPARATOR)
            if parent := self._datasets.get(owner):
                return self.snapshots.find(parent, snapshot)
        return dataset

    def get(self, name: str) -> OpenDataset:
        return self.require(Call(DatasetRef(name)))

    def resolve(self, call: Call) -> OpenDataset | None:
        """The call's dataset, whose identity its `ref` then has; None if there is none yet.

        Raises DatasetGone if it means one that has been deleted or replaced.
        """
        ref = call.ref
        dataset = self.find(ref.name)
        if dataset and dataset.identity == ref.identity:
            return dataset
        if ref.identity is None:
            # A copy of a request that a deleted dataset has answered was meant for that one.
            gone = self._deleted.answer(call.id) is not None
        else:
            is_lost = dataset.guard.was_lost if dataset else SEPARATOR not in ref.name
            gone = ref.identity in self._deleted or not is_lost
        if gone:
            raise _gone(ref.name, replaced=dataset is not None)
        if dataset:
            ref.identity = dataset.identity
        return dataset

    def require(self, call: Call) -> OpenDataset:
        dataset = self.resolve(call)
        if dataset is None:
            known = heapq.nsmallest(50, self._datasets.copy())
            if parent := self._datasets.get(call.ref.name.rpartition(SEPARATOR)[0]):
                snapshots = self.snapshots.describe(parent)
                known[:0] = (f"{parent.name}{SEPARATOR}{about.name}" for about in snapshots)
            names = ", ".join(map(repr, known[:50])) or "none"
            raise NotFound(
                f"there is no dataset {brief(call.ref.name)}; the store has: {names}", dataset=True
            )
        return dataset

    def writable(self, call: Call) -> OpenDataset:
        dataset = self.require(call)
        if dataset.is_read_only:
            raise dataset.read_only()
        return dataset

    def create(self, call: Call, catalog: Catalog, lost: bool = False) -> OpenDataset:
        """A dataset with this empty catalog's settings, or the one that has the name by now.

        With `lost`, it stands in for one that the store came back without, and reports that.
        """
        name, files = call.ref.name, self.files
        directory = self._root / file_name(name)
        with self._holding(name):
            if dataset := self.resolve(call):
                return dataset
            if call.ref.identity and not lost:
                # Only the client can say what its settings were.
                raise DatasetGone(f"the store has come back without dataset {name!r}", lost=True)
            if call.ref.seat and not catalog.shard:
                raise proposal(catalog.shared)
            catalog.created = time.time()
            least = catalog.shard.first_serial if catalog.shard else 0
            catalog.counters.next_serial = max(least, self._deleted.first_serial(name))
            if lost:
                catalog.counters.next_serial += secrets.choice(_SERIALS_AFTER_LOSS)
                catalog.report(damage_report(LOST_FILE, LOST_PROBLEM))
            staging = self._root / f"{TEMPORARY}{secrets.token_hex(8)}"
            try:
                # An earlier attempt may have failed after its rename.
                if not files.exists(directory):
                    for path in (staging, staging / "journal", staging / "segments"):
                        files.make_directory(path)
                    stage_manifest(
                        files, staging, manifest_of(catalog, name, secrets.token_hex(16))
                    )
                    publish_manifest(files, staging)
                    files.rename(staging, directory)
                # Protects the dataset's name, before any write to it is acknowledged.
                files.sync_path(self._root)
                self.load(directory, new=True)
            except OSError as error:
                with contextlib.suppress(OSError):
                    files.remove_tree(staging)
                raise storage_error(error, f"create dataset {name!r}") from error
            log.info("created dataset %r", name)
            return self.require(call)

    def snapshot(self, call: Call, snapshot: str, uid: str) -> SnapshotInfo:
        full_name = f"{call.ref.name}{SEPARATOR}{snapshot}"
        self.limits.check_name(full_name, "a snapshot's full name")
        with self._holding(call.ref.name):
            if full_name in self._datasets:
                raise Conflict(f"{full_name!r} would be the snapshot's name, but is a dataset's")
            dataset = self.writable(call)
            # Its step ids are the dataset's.
            dataset.reader.may_have_given_ids = True
            made = dataset.changes.once(
                call.id, lambda: vars(self.snapshots.create(dataset, snapshot, uid))
            )
        self.notify(full_name)
        return SnapshotInfo(**made)

    def delete_snapshot(self, call: Call, snapshot: str) -> None:
        with self._holding(call.ref.name):
            dataset = self.writable(call)
            # Which one is meant is stored first, so that a copy can never take a later namesake.
            uid = dataset.changes.once(call.id, lambda: self.snapshots.uid(dataset, snapshot))
            self.snapshots.delete(dataset, snapshot, uid)

    def fork(self, source: Call, name: str, uid: str) -> None:
        """Repeating a call with the same `uid` makes no second dataset."""
        with self._holding(source.ref.name, name):
            if self.find(name) is None:
                if identity_of(uid) in self._deleted:
                    raise Conflict(f"this fork was made as {name!r}, and has been deleted since")
                directory = self._root / file_name(name)
                try:
                    # An earlier attempt may have failed after its rename.
                    if not self.files.exists(directory):
                        original = self.require(source)
                        self.snapshots.fork(
                            original, name, uid, directory, self._fork_serial(original, name)
                        )
                    # Protects the dataset's name, before any write to it is acknowledged.
                    self.files.sync_path(self._root)
                    self.load(directory)
                except OSError as error:
                    raise storage_error(error, f"create dataset {name!r}") from error
                log.info("forked %r as dataset %r", source.ref.name, name)
            dataset = self.get(name)
        if dataset.manifest.uid != uid:
            raise Conflict(f"there is a dataset {name!r} already: a fork needs a new name")

    def restore(self, call: Call, request: Restore) -> None:
        """Writes must try again meanwhile, so each is in the kept snapshot or comes after."""
        name = call.ref.name
        self.limits.check_name(f"{name}{SEPARATOR}{request.kept}", "a snapshot's full name")
        with self._holding(name):
            dataset = self.writable(call)
            uid = dataset.manifest.uid.partition(RESTORED)[0] + RESTORED + identity_of(request.key)
            # This raises for a late copy of a request that its sender has finished with.
            dataset.catalog.answers.find(call.id)
            if uid == dataset.manifest.uid:
                return
            if not (snapshot := self.snapshots.find(dataset, request.id)):
                raise NotFound(f"dataset {name!r} has no snapshot {brief(request.id)}")
            busy = Unreachable(f"dataset {name!r} is being restored", reloaded=True)
            try:
                dataset.upkeep.refuse_writes(busy)
                self.snapshots.create(dataset, request.kept, request.key)
                dataset.close(busy, None)
                self.snapshots.stage_restore(dataset, snapshot, uid)
            except OSError as error:
                raise storage_error(error, f"restore dataset {name!r}") from error
            finally:
                self._reopen(dataset, busy)
        log.info("restored dataset %r to snapshot %r", name, request.id)

    def _reopen(self, old: OpenDataset, busy: ReplayError) -> None:
        """Writers learn that the episodes which it no longer has have ended, and start others."""
        old.close(busy, None)
        self.snapshots.close_all(old)
        try:
            self.snapshots.finish_restores(old.directory.name)
            new = self._open(old.directory)
        except OSError as error:
            raise storage_error(error, f"reopen dataset {old.name!r}; restart the store") from error
        table = old.catalog.table
        new.catalog.tombstones = old.catalog.tombstones
        for id in table.slots.keys() - new.catalog.table.slots.keys():
            new.catalog.tombstones.add(id, table.stop.item(table.slots[id]))
        new.catalog.answers.merge(old.catalog.answers)
        self._datasets[old.name] = new
        self.notify(old.name)
        with contextlib.suppress(StorageFull):
            new.upkeep.seal()

    def _fork_serial(self, source: OpenDataset, name: str) -> int:
        """Past the serials of a fork's source, of that one's owner, and of any earlier namesake."""
        owner = self.get(source.name.rpartition(SEPARATOR)[0]) if source.is_snapshot else source
        used = max(dataset.catalog.counters.next_serial for dataset in (source, owner))
        return max(used + _SERIALS_LEFT_TO_SOURCE, self._deleted.first_serial(name))

    def drop(self, call: Call) -> None:
        """Delete the dataset that has this name, and fill in its identity."""
        ref, name, deleted = call.ref, call.ref.name, self._deleted
        with self._holding(name):
            dataset = self.find(name)
            if answer := deleted.answer(call.id):
                # The answer is stored first, so the deletion itself may be still to do.
                ref.identity = replay(answer)
                if not dataset or dataset.identity != ref.identity:
                    return
            try:
                dataset = self.writable(call)
                dataset.catalog.answers.find(call.id)
            except NotFound as error:
                if call.id:
                    deleted.note(call.id, error_to_json(error))
                    with contextlib.suppress(OSError):
                        deleted.save()
                raise
            try:
                self._remove(dataset, call.id)
            except OSError as error:
                raise storage_error(error, f"delete dataset {name!r}") from error
        log.info("deleted dataset %r", name)

    def _remove(self, dataset: OpenDataset, request: RequestId | None) -> None:
        name, catalog, deleted = dataset.name, dataset.catalog, self._deleted
        trash = self._root / f"{TEMPORARY}{secrets.token_hex(8)}"
        dataset.close(_gone(name, replaced=False), None)
        self.snapshots.close_all(dataset)
        try:
            answers = catalog.answers, dataset.weights.answers()
            serial = catalog.counters.next_serial if dataset.reader.may_have_given_ids else 0
            deleted.add(name, dataset.identity, serial, *answers)
            if request:
                deleted.note(request, {"result": dataset.identity})
            deleted.save()
            self.files.rename(dataset.directory, trash)
        except OSError:
            del self._datasets[name]
            self.load(dataset.directory)
            raise
        del self._datasets[name]
        self.notify(name)
        # Protects the rename: a half-deleted dataset must never come back.
        self.files.sync_path(self._root)
        self.files.remove_tree(trash)
        if deleted.unsaved:
            deleted.save()

    @contextlib.contextmanager
    def watching(self, name: str, callback: Callable[[], object]) -> Iterator[None]:
        """Have `callback` called, from any thread, after each change to a dataset."""
        self._watchers[callback] = name
        try:
            yield
        finally:
            del self._watchers[callback]

    def notify(self, name: str | None = None) -> None:
        """Note a change to a dataset. Without a name, this wakes every watcher."""
        if name:
            self._maintenance.changed(name)
        for callback, watched in self._watchers.copy().items():
            if name in (None, watched):
                callback()

    def start(self) -> None:
        self.space.keep_reserve()
        self._maintenance.start()

    def close(self, seconds: float = math.inf, then: Callable[[], None] | None = None) -> None:
        """Seal everything. What is not sealed within `seconds` stays safe in the journal.

        `then` is called after that, while the directory is still locked.
        """
        with self._closing:
            if self.closed:
                return
            self.closed, self._deadline = True, time.monotonic() + seconds
        self._maintenance.stop()
        self._naming.wait_for_all()
        self.notify()
        with contextlib.ExitStack() as stack:
            # A closed store may be referred to for long, and should hold no rows meanwhile.
            stack.callback(self._datasets.clear)
            stack.callback(self.snapshots.release_idle, math.inf)
            if self.lock:
                stack.callback(self.lock.release)
            stack.callback(self.space.free_reserve)
            if then:
                stack.callback(then)
            stack.callback(self._maintenance.join)
            # The longest journals are sealed first, since they would slow the next start most.
            for dataset in sorted(self.loaded(), key=lambda d: d.schedule.unsealed_rows):
                stack.callback(dataset.close, self._closed_error(), self._late)

    def check_process(self) -> None:
        if self.pid != os.getpid():
            raise self.wrong_process()

    def wrong_process(self) -> ReplayError:
        """The error for any use of this store in a child process."""
        return ReplayError(
            f"a store opened with replaysvc.open works only in process {self.pid}; to share it, "
            f"run `replaysvc serve --store {self.directory}` and connect to that, or open it "
            "with read_only=True"
        )

    def _holding(self, *names: str) -> contextlib.AbstractContextManager[None]:
        """The locks under which datasets and snapshots of these names are created or dropped."""
        if self.files.read_only:
            raise opened_read_only()
        return self._naming.hold(*{name.partition(SEPARATOR)[0] for name in names})

    def _tick(self) -> None:
        self.snapshots.release_idle(time.monotonic())
        self.space.keep_reserve()

    def _open(self, directory: Path) -> OpenDataset:
        dataset = OpenDataset(self.files, directory, self.limits, self._hooks)
        dataset.cleanup.rescue = self._rescue
        return dataset

    def _check_open(self) -> None:
        self.check_process()
        if self.closed:
            raise self._closed_error()

    def _closed_error(self) -> ReplayError:
        return Unreachable(f"the store in {self.directory} is closed")

    def _late(self) -> bool:
        return time.monotonic() > self._deadline


def _gone(name: str, replaced: bool) -> DatasetGone:
    since = ", and another has its name now" if replaced else ""
    return DatasetGone(
        f"dataset {name!r} has been deleted{since}: call client.dataset again to use that name"
    )


def dataset_directories(files: Files, directory: Path) -> list[Path]:
    root = directory / "datasets"
    paths = [root / name for name in files.names(root) if not name.startswith(".")]
    signs = (*COPIES, "segments")
    return [p for p in paths if files.is_directory(p) and any(files.exists(p / m) for m in signs)]


def open_store(
    directory: Path,
    limits: Limits,
    prepare: Callable[[Path], None] | None = None,
    rescue: Rescue | None = None,
    *,
    serving: bool = False,
) -> OpenStore:
    """`prepare` is given the directory once it is locked, before anything in it is read.

    With `serving`, those who connect to the directory wait for the URL that will be announced.
    """
    files = Files()
    directory = directory.expanduser().resolve()
    with contextlib.ExitStack() as undo:
        try:
            files.ensure_directory(directory)
            lock = DirectoryLock(directory, serving=serving)
            undo.callback(lock.release)
            if prepare:
                prepare(directory)
            store = OpenStore(directory, files, limits, rescue)
        except OSError as error:
            raise storage_error(error, f"open the store in {directory}") from error
        store.lock = lock
        store.start()
        undo.pop_all()
        return store
