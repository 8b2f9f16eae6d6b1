"""What a dataset should hold, worked out the slow and obvious way."""

import dataclasses

import numpy as np

from replaysvc.engine.call import Call
from replaysvc.engine.service import Service
from replaysvc_client import NotFound
from replaysvc_core.identity import DatasetRef
from replaysvc_core.requests import Append, Fork, MakeSnapshot, UpdateSteps
from replaysvc_core.update import make_update
from replaysvc_core.upload import Run, Runs, Upload, compressed, table_from_columns

from .cells import assert_episode, rows

LATENT = {"latent": {"dtype": "int32", "shape": [40], "mutable": True}}
MARKS = ["sample/priority", "latent", "sample/set/latent"]


@dataclasses.dataclass
class Episode:
    born: int
    last: int = 0
    first: int = 0
    stop: int = 0
    running: bool = True
    serial: int = 0
    # By row number. A latent is one number repeated, and is 0 where it is not set.
    priority: dict = dataclasses.field(default_factory=dict)
    latent: dict = dataclasses.field(default_factory=dict)

    def held(self):
        return range(self.first, self.stop)

    def age(self):
        return self.born + (self.last - self.born) / max(1, self.stop - 1) * self.first


@dataclasses.dataclass
class Model:
    exists: bool = False
    max_steps: int = 0
    episodes: dict = dataclasses.field(default_factory=dict)
    # Rows given to each episode, erased or not.
    written: dict = dataclasses.field(default_factory=dict)
    clock: int = 0
    has_latent: bool = False
    skipped: int = 0
    # The states of the snapshots and forks, by their names as datasets.
    copies: dict = dataclasses.field(default_factory=dict)

    def post(self, number, offset, stop, end):
        self.exists = True
        if self._store(number, stop, end, self.clock, self.clock + stop - offset - 1, self._top()):
            self.clock += stop - offset
            self._enforce()

    def step(self, runs):
        """One upload, in which each (number, offset, stop, end) gains rows side by side."""
        self.exists, top = True, self._top()
        for (number, _, stop, end), (first, last) in zip(runs, ticks(runs), strict=True):
            assert self._store(number, stop, end, self.clock + first, self.clock + last, top)
        self.clock += sum(stop - offset for _, offset, stop, _ in runs)
        self._enforce()

    def _top(self):
        return max((e.priority[r] for e in self.episodes.values() for r in e.held()), default=0)

    def _store(self, number, stop, end, first_tick, last_tick, top):
        have = self.written.get(number, 0)
        if not have:
            self.episodes[number] = Episode(first_tick, serial=len(self.written))
        episode = self.episodes.get(number)
        if not (episode and episode.running and (stop > have or end)):
            return False
        if stop > have:
            episode.last = last_tick
        for row in range(have, stop):
            episode.priority[row] = top or 1
            episode.latent[row] = (row + 1) * (self.has_latent and number % 2)
        self.written[number] = episode.stop = stop
        episode.running = not end
        return True

    def delete(self, number):
        self.episodes.pop(number, None)

    def resize(self, max_steps):
        self.exists, self.max_steps = True, max_steps
        self._enforce()

    def declare(self):
        self.exists = self.has_latent = True

    def update(self, steps, priority, latent):
        by_serial = {episode.serial: episode for episode in self.episodes.values()}
        for serial, row in set(steps):
            episode = by_serial.get(serial)
            if episode is None or row not in episode.held():
                self.skipped += 1
                continue
            if priority is not None:
                episode.priority[row] = priority * (row % 3)
            if latent is not None:
                episode.latent[row] = latent + row

    def snapshot(self, name):
        self.copies[f"train@{name}"] = self.state()[:-1]

    def fork(self, snapshot, name):
        held, *rest = self.copies[f"train@{snapshot}"]
        self.copies[name] = [(*episode[:3], False) for episode in held], *rest

    def delete_snapshot(self, name):
        del self.copies[f"train@{name}"]

    def drop(self):
        self.__init__()

    def steps(self):
        return sum(episode.stop - episode.first - 1 for episode in self.episodes.values())

    def _enforce(self):
        while 0 < self.max_steps < self.steps():
            able = {n: e for n, e in self.episodes.items() if not e.running or e.stop - e.first > 1}
            number = min(able, key=lambda n: able[n].age())
            episode = able[number]
            whole = episode.first == 0 and episode.stop - 1 <= self.max_steps
            episode.first += 1
            if not episode.running and (whole or episode.first >= episode.stop - 1):
                del self.episodes[number]

    def state(self):
        if not self.exists:
            return None
        held = [(n, e.first, e.stop, e.running) for n, e in self.episodes.items()]
        totals = sum(self.written.values()) - len(self.written), len(self.written)
        mutable = [[(e.priority[r], e.latent[r]) for r in e.held()] for e in self.episodes.values()]
        numbers = sum(n * (n - 1) // 2 for n in self.written.values())
        statistics = sum(self.written.values()), numbers
        more = mutable, self.skipped, statistics, dict(self.copies)
        return held, self.steps(), self.max_steps, totals, *more


def ticks(runs):
    """Where each run's first and last row come, if all runs take turns at adding one."""
    turns = sorted(
        (row, at) for at, (_, low, high, _) in enumerate(runs) for row in range(high - low)
    )
    places = {turn: place for place, turn in enumerate(turns)}
    return [(at, places[high - low - 1, at]) for at, (_, low, high, _) in enumerate(runs)]


def train():
    return Call(DatasetRef("train"))


class Real:
    """A store's dataset behind the model's methods."""

    def __init__(self, store, client):
        self.store, self.client = store, client

    @property
    def data(self):
        return self.client.dataset("train")

    def post(self, number, offset, stop, end):
        columns, service = rows(number, stop, offset), Service(self.store)
        if number % 2 and service.current_schema(train()).mutable:
            columns["latent"] = np.repeat(columns["row"][:, None] + 1, 40, axis=1)
        runs = Runs.of([Run(str(number), offset, 0, stop - offset, end)])
        tables = [table_from_columns(columns)] if stop > offset else []
        service.serve(train(), Append(Upload(tables, runs, unique_ids=True)))

    def step(self, runs):
        service, columns = Service(self.store), {0: [], 1: []}
        has_latent, listed = bool(service.current_schema(train()).mutable), []
        for (number, offset, stop, end), own in zip(runs, ticks(runs), strict=True):
            columns[number % 2].append(part := rows(number, stop, offset))
            if number % 2 and has_latent:
                part["latent"] = np.repeat(part["row"][:, None] + 1, 40, axis=1)
            table = number % 2 * any(run[0] % 2 == 0 for run in runs)
            listed.append(Run(str(number), offset, table, stop - offset, end, own))
        tables = [
            table_from_columns(
                {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}
            )
            for parts in columns.values()
            if parts
        ]
        service.serve(train(), Append(compressed(Upload(tables, Runs.of(listed), unique_ids=True))))

    def declare(self):
        self.client.dataset("train", fields=LATENT)

    def update(self, steps, priority, latent):
        """Not through the client's thread, from which a crash would not reach the test."""
        serials, numbers = np.array(steps).T
        priorities = None if priority is None else priority * (numbers % 3)
        fields = latent and {"latent": np.repeat(numbers[:, None] + latent, 40, axis=1)}
        update = make_update(serials << 32 | numbers, priorities, fields)
        Service(self.store).serve(train(), UpdateSteps(update))

    def snapshot(self, name):
        Service(self.store).serve(train(), MakeSnapshot(name, key=name))

    def fork(self, snapshot, name):
        Service(self.store).serve(Call(DatasetRef(f"train@{snapshot}")), Fork(name, key=name))

    def delete_snapshot(self, name):
        self.data.delete_snapshot(name)

    def clean(self):
        self.store.get("train").upkeep.clean()

    def delete(self, number):
        self.data.delete_episode(str(number))

    def resize(self, max_steps):
        self.client.dataset("train", max_steps=max_steps, shrink=True)

    def drop(self):
        self.client.delete_dataset("train")

    def state(self):
        """As the model's, having checked every cell and that no damage is reported."""
        assert not self.store.broken
        try:
            names = [f"train@{snapshot.name}" for snapshot in self.data.snapshots()]
        except NotFound:
            return None
        names += [info.name for info in self.client.datasets() if info.name != "train"]
        copies = {name: _state(self.client.dataset(name)) for name in names}
        return *_state(self.data), copies


def _state(data):
    info, held, mutable = data.info(), [], []
    assert not info.damage
    for summary in data.episodes():
        number, stop = int(summary.id), summary.first_row + summary.rows
        has_latent = "latent" in info.fields
        arrays = data.episode(summary.id, fields=[*info.fields, *MARKS[: 3 if has_latent else 1]])
        priority, latent, is_set = (arrays.pop(name, np.zeros((1, 1))) for name in MARKS)
        assert (latent == latent[:, :1]).all() and (is_set == (latent[:, 0] != 0)).all()
        mutable.append(list(zip(*np.broadcast_arrays(priority, latent[:, 0]), strict=True)))
        assert_episode(arrays, number, stop, summary.first_row)
        assert summary.score == rows(number, stop, image=None)["reward"].sum()
        held.append((number, summary.first_row, stop, summary.running))
    row = data.statistics(lifetime=True).get("row")
    statistics = (row.count, round(float(row.mean) * row.count)) if row else (0, 0)
    totals = info.total_steps, info.total_episodes
    return held, info.steps, info.max_steps, totals, mutable, info.skipped_updates, statistics
