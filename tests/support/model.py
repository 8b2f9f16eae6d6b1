"""What a dataset should hold, worked out the slow and obvious way."""

import dataclasses

from replaysvc.engine.posts import post_rows
from replaysvc.engine.service import Service
from replaysvc_client import NotFound
from replaysvc_client._upload import table_from_columns

from .cells import assert_episode, rows


@dataclasses.dataclass
class Episode:
    born: int
    last: int = 0
    first: int = 0
    stop: int = 0
    running: bool = True

    def age(self):
        return self.born + (self.last - self.born) / max(1, self.stop - 1) * self.first


@dataclasses.dataclass
class Model:
    exists: bool = False
    max_steps: int = 1_000_000
    episodes: dict = dataclasses.field(default_factory=dict)
    # Rows given to each episode, erased or not.
    written: dict = dataclasses.field(default_factory=dict)
    clock: int = 0

    def post(self, number, offset, stop, end):
        self.exists = True
        have = self.written.get(number, 0)
        if not have:
            self.episodes[number] = Episode(self.clock)
        episode = self.episodes.get(number)
        if episode and episode.running and (stop > have or end):
            if stop > have:
                episode.last = self.clock + stop - offset - 1
            self.written[number] = episode.stop = stop
            episode.running = not end
            self.clock += stop - offset
            self._enforce()

    def delete(self, number):
        self.episodes.pop(number, None)

    def resize(self, max_steps):
        self.exists, self.max_steps = True, max_steps
        self._enforce()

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
        return held, self.steps(), self.max_steps, totals


class Real:
    """A store's dataset behind the model's methods."""

    def __init__(self, store, client):
        self.store, self.client, self.data = store, client, client.dataset("train")

    def post(self, number, offset, stop, end):
        tables = [table_from_columns(rows(number, stop, offset))]
        post_rows(Service(self.store), "train", str(number), tables, offset, end, None)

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
            info = self.data.info()
        except NotFound:
            return None
        assert not info.damage
        held = []
        for summary in self.data.episodes():
            number, stop = int(summary.id), summary.first_row + summary.rows
            assert_episode(self.data.episode(summary.id), number, stop, summary.first_row)
            assert summary.score == rows(number, stop, image=None)["reward"].sum()
            held.append((number, summary.first_row, stop, summary.running))
        return held, info.steps, info.max_steps, (info.total_steps, info.total_episodes)
