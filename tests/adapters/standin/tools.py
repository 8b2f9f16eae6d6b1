"""A stand-in for dreamerv3-torch's `tools`: the same calls in the same order, and no learning.

Every row says where it belongs: `where` is (episode number, row number), and the rest follows.
"""

import collections
import itertools
import pathlib

import numpy as np


def row(number, t, side=4):
    """The transition that episode `number` has at row `t`. As in DM Control, no `is_last`."""
    values = {
        "where": np.array([number, t]),
        "image": np.random.default_rng([number, t]).integers(256, size=(side, side, 3), dtype="u1"),
        "is_first": t == 0,
        "is_terminal": False,
        "reward": t / 3,
        "discount": np.array(1.0),
        "log_hits": 0.5 if t > 1 else 1,
        "envlog_level": 2,
    }
    if t:
        values["action"] = np.array([number, -t], np.float32)
        if number % 2:
            values["logprob"] = np.float32(-t)
    return values


class Env:
    def __init__(self, numbers, steps, side=4):
        self._numbers, self._steps, self._side = numbers, steps, side
        self.done = True

    def advance(self):
        if self.done:
            self._number, self._t = next(self._numbers), -1
            self.id = f"20260101T{self._number:06}-{self._number:032x}"
        self._t += 1
        self.done = self._t == self._steps
        return row(self._number, self._t, self._side)


def simulate(envs, cache, directory, *, steps, limit=None, is_eval=False, each_step=lambda: None):
    """Take `steps` steps, each environment in turn, and return a report of each ended episode."""
    reports = []
    for env in itertools.islice(itertools.cycle(envs), steps):
        for _ in range(1 + env.done):
            transition = env.advance()
            add_to_cache(cache, env.id, transition)
        each_step()
        if env.done:
            reports.append(_report(cache, env.id, directory))
            if not is_eval:
                reports[-1].update(size=erase_over_episodes(cache, limit), episodes=len(cache))
    if is_eval:
        for env in envs:
            env.done = True
        while len(cache) > 1:
            cache.popitem(last=False)
    return reports


def _report(cache, id, directory):
    save_episodes(directory, {id: cache[id]})
    report = {"score": float(sum(cache[id]["reward"])), "frames": len(cache[id]["image"])}
    logs = [key for key in cache[id] if "log_" in key]
    return report | {key: float(sum(cache[id].pop(key))) for key in logs}


def add_to_cache(cache, id, transition):
    episode = cache.setdefault(id, {})
    rows = len(episode.get("reward", ()))
    for key, value in transition.items():
        value = np.array(value)
        value = value.astype({"f": "f4", "i": "i4"}.get(value.dtype.kind, value.dtype))
        episode.setdefault(key, [np.zeros_like(value)] * rows).append(value)


def save_episodes(directory, episodes):
    for id, episode in episodes.items():
        np.savez_compressed(pathlib.Path(directory, f"{id}-{len(episode['reward'])}"), **episode)


def erase_over_episodes(cache, dataset_size):
    """Left simple: the tests that run without the drop-in only need its files."""
    return sum(len(episode["reward"]) - 1 for episode in cache.values())


def load_episodes(directory, limit=None, reverse=True):
    return collections.OrderedDict()


def sample_episodes(episodes, length, seed=0):
    for episode in itertools.cycle(episodes.values()):
        yield {"reward": episode["reward"][:length]}


def from_generator(generator, batch_size):
    while True:
        yield {"reward": np.array([next(generator)["reward"] for _ in range(batch_size)])}
