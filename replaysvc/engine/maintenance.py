"""Shares a few threads among all datasets' upkeep, so that none waits long for another's."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Mapping

from replaysvc.engine.dataset import OpenDataset
from replaysvc.engine.upkeep.arrays import OutOfTime
from replaysvc.engine.upkeep.schedule import Urgency
from replaysvc_core.errors import NotFound, ReplayError, Unreachable

log = logging.getLogger("replaysvc")
_TICK_SECONDS = 0.2
# Each urgency has threads of its own, so a queue of quiet datasets never delays a busy one.
_THREADS = {Urgency.NOBODY: 1, Urgency.USERS: 2, Urgency.WRITERS: 4}
# Past this many datasets with open files, those that are quiet close theirs.
_OPEN_DATASETS = 64


class Maintenance:
    """Looks at the datasets that have changed, and queues each one's upkeep by its urgency.

    A dataset that has settled costs nothing here until `changed` names it again.
    """

    def __init__(
        self,
        datasets: Mapping[str, OpenDataset],
        late: Callable[[], bool],
        on_tick: Callable[[], None],
    ) -> None:
        self._datasets = datasets
        self._late = late
        self._on_tick = on_tick
        self._unsettled: set[str] = set()
        self._wake = threading.Event()
        # Protects the queues and `_running`. A dataset may be in several queues.
        self._queued = threading.Condition()
        self._queues: dict[Urgency, dict[str, None]] = {urgency: {} for urgency in Urgency}
        self._running: set[str] = set()
        self._reported: dict[str, str] = {}
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()

    def changed(self, name: str) -> None:
        self._unsettled.add(name)

    def hurry(self) -> None:
        """Look now, since some dataset's journal is full."""
        self._wake.set()

    def start(self) -> None:
        lanes = [urgency for urgency, count in _THREADS.items() for _ in range(count)]
        works: list[Callable[[], None]] = [functools.partial(self._work, lane) for lane in lanes]
        for work in (self._watch, *works):
            self._threads.append(threading.Thread(target=work, name="replaysvc-store", daemon=True))
            self._threads[-1].start()

    def stop(self) -> None:
        """Begin nothing more. `join` waits for what has begun."""
        self._stopped.set()
        self._wake.set()
        with self._queued:
            self._queued.notify_all()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _watch(self) -> None:
        ticked = 0.0
        while not self._stopped.is_set():
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
            self._look()
            if time.monotonic() - ticked >= _TICK_SECONDS:
                ticked = time.monotonic()
                self._guarded("", self._on_tick)
            # Each write to a full journal calls `hurry`.
            self._stopped.wait(0.01)

    def _look(self) -> None:
        with_files = []
        for name in self._unsettled.copy():
            # Taken out first, so that a change during this look puts it back.
            self._unsettled.discard(name)
            if (dataset := self._datasets.get(name)) is None or dataset.upkeep.is_settled:
                self._reported.pop(name, None)
                continue
            self._unsettled.add(name)
            self._guarded(name, functools.partial(self._queue, dataset))
            if dataset.upkeep.has_open_files:
                with_files.append(dataset)
        for dataset in with_files[_OPEN_DATASETS:]:
            if dataset.name not in self._running and dataset.schedule.is_quiet(time.monotonic()):
                self._guarded(dataset.name, dataset.upkeep.close_files)

    def _queue(self, dataset: OpenDataset) -> None:
        if dataset.name in self._running:
            return
        urgency = dataset.upkeep.urgency(time.monotonic())
        if urgency is not None and dataset.name not in self._queues[urgency]:
            with self._queued:
                self._queues[urgency][dataset.name] = None
                self._queued.notify_all()

    def _work(self, lane: Urgency) -> None:
        queue = self._queues[lane]
        while True:
            with self._queued:
                self._queued.wait_for(lambda: queue or self._stopped.is_set())
                if self._stopped.is_set():
                    return
                name = next(iter(queue))
                del queue[name]
                if name in self._running:
                    continue
                self._running.add(name)
            started = time.monotonic()
            self._guarded(name, functools.partial(self._maintain, name))
            with self._queued:
                self._running.discard(name)
            if lane == Urgency.WRITERS:
                self._wake.set()
            elif queue:
                # A long queue leaves the disk and the interpreter to requests half of the time.
                self._stopped.wait(min(time.monotonic() - started, _TICK_SECONDS))

    def _maintain(self, name: str) -> None:
        if dataset := self._datasets.get(name):
            dataset.upkeep.maintain(time.monotonic(), self._late)
            self.changed(name)

    def _guarded(self, name: str, call: Callable[[], None]) -> None:
        try:
            call()
        except (OutOfTime, NotFound, Unreachable):
            pass  # The dataset is closing.
        except Exception as error:
            # The threads must outlive a full disk, and say so once rather than every tick.
            if self._reported.get(name) != repr(error):
                self._reported[name] = repr(error)
                log.error("%s", error, exc_info=not isinstance(error, ReplayError))
