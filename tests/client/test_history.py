"""Writers, updaters and learners behind a faulty proxy, with kills, against a model."""

import concurrent.futures
import contextlib
import itertools
import random
import threading

import numpy as np
import pytest

from replaysvc_client import NotFound, _http, connect
from support.cells import assert_batch, assert_episode, one_row, rows
from support.effort import thorough
from support.proxy import Chaos, Cut, Proxy
from support.server import Server

NOTE = {"note": {"dtype": "int64", "mutable": True}}
LIMITER = {"ratio": 1, "tolerance": 10**9}
# For each kind of change, how its request begins and what else its first line holds.
REQUESTS = {
    "update": (b"POST", b"/update_steps"),
    "put_weights": (b"POST", b"/put_weights"),
    "configure": (b"POST", b"/train/configure"),
    "sample": (b"POST", b"/draw_batches"),
    "add_or_delete_episode": (b"DELETE", b"/delete_episode"),
    "make_or_delete_snapshot": (b"", b"_snapshot"),
    "make_or_delete_dataset": (b"", b"/side"),
}


class History:
    """Each change goes through the proxy and into the model. `check` asks the server itself."""

    def __init__(self, proxied, direct, seed):
        self.proxied, self.direct, self.random = proxied, direct, random.Random(seed)
        self.data = proxied.dataset("train", fields=NOTE, limiter=LIMITER, idle_timeout=1000)
        self.data.add_episode(rows(0, 8), id="0")
        self.data.add_episode(rows(1, 2), id="gone")
        self.steps, erased = (
            self.data.episode(id, fields=["sample/step_id"])["sample/step_id"]
            for id in ("0", "gone")
        )
        self.data.delete_episode("gone")
        self.erased = erased[:1]
        self.count = itertools.count(1)
        self.notes, self.skipped, self.weights, self.timeout = np.zeros(8, int), 0, None, 1000
        self.sampled, self.episodes, self.snapshot, self.side = 0, {"0": 0}, None, None

    def update(self):
        which, version = self.random.sample(range(8), 4), next(self.count)
        steps = np.concatenate([self.steps[which], self.erased])
        self.data.update(steps, priority=version, fields={"note": np.full(5, version)})
        self.data.flush()
        self.notes[which], self.skipped = version, self.skipped + 1

    def put_weights(self):
        value, expected = next(self.count), self.weights[0] + 1 if self.weights else 1
        assert self.data.put_weights({"w": np.array(value)}) == expected
        self.weights = expected, value

    def configure(self):
        # Often the value that is in force, since a copy of that must do nothing later too.
        self.timeout = self.random.choice([1000, 2000])
        self.proxied.dataset("train", idle_timeout=self.timeout)

    def sample(self):
        assert_batch(self.data.sample(2, 3))
        self.sampled += 6

    def add_or_delete_episode(self):
        number = next(self.count)
        # Refused now, so its copy must not take the episode that comes next.
        with contextlib.suppress(NotFound):
            self.data.delete_episode(str(number))
        self.episodes[self.data.add_episode(rows(number, 8), id=str(number))] = number
        if len(self.episodes) > 3:
            victim = self.random.choice([id for id in self.episodes if id != "0"])
            self.data.delete_episode(victim)
            del self.episodes[victim]

    def make_or_delete_snapshot(self):
        if self.snapshot is None:
            self.data.snapshot("s")
            self.snapshot = self.notes.tolist()
        else:
            self.data.delete_snapshot("s")
            self.snapshot = None

    def make_or_delete_dataset(self):
        if self.side is None:
            self.side = str(next(self.count))
            self.proxied.dataset("side").add_episode({"x": [0, 1]}, id=self.side)
        else:
            self.proxied.delete_dataset("side")
            self.side = None

    def check(self):
        data = self.direct.dataset("train")
        info, first = data.info(), data.episode("0", fields=["note", "sample/priority"])
        assert first["note"].tolist() == self.notes.tolist()
        assert first["sample/priority"].tolist() == np.maximum(self.notes, 1).tolist()
        assert (info.skipped_updates, info.idle_timeout) == (self.skipped, self.timeout)
        assert info.limiter["sampled_rows"] == self.sampled
        weights = data.get_weights()
        assert (weights and (weights[0], weights[1]["w"].item())) == self.weights
        assert {episode.id for episode in data.episodes()} == self.episodes.keys()
        past = [self.direct.dataset(f"train@{s.name}").episode("0") for s in data.snapshots()]
        assert [own["note"].tolist() for own in past] == [self.snapshot] * bool(self.snapshot)
        sides = [self.direct.dataset(d.name) for d in self.direct.datasets() if d.name == "side"]
        assert [[e.id for e in side.episodes()] for side in sides] == [[self.side]] * bool(
            self.side
        )


def write(data, number, stop):
    """Episodes of 20 rows, until told to stop. Returns how many."""
    with data.writer() as writer:
        for count in itertools.count(1):
            for row in range(20):
                writer.add(one_row(2 * count + number, row))
            writer.end_episode()
            writer.flush()
            if stop.wait(0.05):
                return count


def learn(data, stop):
    with data.stream(4, 8) as stream:
        while not stop.wait(0.02):
            assert_batch(next(stream))


def play(directory, seed, changes, kills):
    chance, stop = random.Random(seed), threading.Event()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(directory))
        proxy = stack.enter_context(Proxy(server.address_file))
        proxied, direct = (stack.enter_context(connect(end.url)) for end in (proxy, server))
        chaos, doomed = Chaos(proxy, seed, share=0.4), []

        def rule(request):
            line = request[: request.index(b"\r")]
            if (
                doomed
                and line.startswith(doomed[0][0])
                and doomed[0][1] in line
                and b"/live" not in line
            ):
                # The worst moment: the change is stored, and its client does not know.
                doomed.clear()
                proxy.forward(request)
                server.kill()
                server.start()
                return Cut()
            return chaos(request)

        history, live = History(proxied, direct, seed), proxied.dataset("live", max_steps=0)
        proxy.rule = rule
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
        stack.callback(stop.set)
        writers = [pool.submit(write, live, number, stop) for number in range(2)]
        learner = pool.submit(learn, live, stop)
        fatal = dict(zip(chance.sample(range(changes), kills), itertools.cycle(REQUESTS)))
        for number in range(changes):
            change = fatal.get(number) or chance.choice(list(REQUESTS))
            doomed[:] = [REQUESTS[change]] * (number in fatal)
            getattr(history, change)()
            if number % 10 == 9:
                chaos.deliver()
            history.check()
        stop.set()
        learner.result()
        counts = [writer.result() for writer in writers]
        chaos.deliver()
        history.check()
        stored = direct.dataset("live")
        episodes = [stored.episode(summary.id) for summary in stored.episodes()]
        expected = [2 * (n + 1) + own for own, count in enumerate(counts) for n in range(count)]
        assert sorted(int(arrays["episode"][0]) for arrays in episodes) == sorted(expected)
        for arrays in episodes:
            assert_episode(arrays, int(arrays["episode"][0]), 20)
        assert chaos.faults > changes / 3


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 6))]
)
def test_every_change_happens_once_and_in_order(tmp_path, seed):
    play(tmp_path, seed, *((500, 21) if thorough() else (80, 4)))


def test_the_history_shows_requests_that_have_no_id(tmp_path, monkeypatch):
    monkeypatch.setattr(_http, "REQUEST_HEADER", "ignored")
    with pytest.raises((AssertionError, NotFound)):
        play(tmp_path, 0, 200, 0)
