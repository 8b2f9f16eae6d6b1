"""Random histories keep one law: what is read is what was acknowledged, less what a user erased.

Every value is a new number and never 0, so that neither a lost nor an invented one goes unseen.
"""

import contextlib
import copy
import dataclasses
import itertools
import random

import numpy as np
import pytest

import replaysvc
from replaysvc.cli import main, stores
from replaysvc.engine.write import runs
from replaysvc_client import Conflict, _dataset
from replaysvc_client._write import copy as copying
from replaysvc_client._write import writer as writing
from replaysvc_core.schema import Schema
from support.effort import thorough
from support.shards import make_unequal, open_shards

FIELDS = {
    "obs": {"dtype": "float32"},
    "action": {"dtype": "float32"},
    "reward": {"dtype": "float32"},
    "hint": {"dtype": "float32", "optional": True},
    "label": {"dtype": "float32", "mutable": True},
    "cloud": {"dtype": "float32", "shape": [None, 2], "optional": True},
    "half": {"dtype": "bfloat16", "shape": [2], "optional": True},
    "goal": {"dtype": "float32", "shape": [8], "per": "episode", "optional": True},
    "latent": {"dtype": "float32", "shape": [300], "derived": True},
}
# How a number is stored in the fields that hold arrays, and how it is found there again.
ARRAYS = {
    "cloud": (lambda n: np.full((int(n) % 3 + 1, 2), n), np.max),
    "half": (lambda n: divmod(n, 256), lambda value: value[0] * 256 + value[1]),
    "goal": (lambda n: np.full(8, n), np.min),
    "latent": (lambda n: np.full(300, n), np.min),
}


def stored(values):
    return {name: ARRAYS[name][0](n) if name in ARRAYS else n for name, n in values.items()}


@dataclasses.dataclass
class Episode:
    # By row number, the values that the row has.
    rows: dict
    tags: dict
    running: bool = False


def read(data):
    found, flags = {}, [f"sample/set/{name}" for name in FIELDS]
    for summary in data.episodes():
        arrays = data.episode(summary.id, fields=[*FIELDS, *flags])
        for name in ("goal", "sample/set/goal"):
            arrays[name] = [arrays[name]] * summary.rows
        assert (arrays["sample/size/cloud"] == arrays["cloud"].any(2).sum(1)).all()
        rows = {
            summary.first_row + at: {
                name: float(ARRAYS.get(name, (None, float))[1](arrays[name][at]))
                for name in FIELDS
                if arrays[f"sample/set/{name}"][at]
            }
            for at in range(summary.rows)
        }
        found[summary.id] = Episode(rows, summary.tags or {}, summary.running)
    return found


def steps(episodes):
    return sum(len(episode.rows) - 1 for episode in episodes.values())


class History:
    """Each method whose name starts with `do_` acts on a store, and on what that should hold."""

    def __init__(self, folder, seed, on_shards=False):
        self.on_shards = on_shards
        self.folder, self.chance, self.numbers = folder, random.Random(seed), itertools.count(1)
        self.expected = {"train": {}, "mirror": {}}
        self.train = self.expected["train"]
        self.open()
        for name in self.expected:
            self.client.dataset(name, fields=FIELDS)

    def open(self):
        self.client = self.opened()
        self.data = self.client.dataset("train")
        self.writers = {aligned: self.data.writer(aligned=aligned) for aligned in ("to", "from")}
        # By alignment: the writer's running episode, and the step that waits for its observation.
        self.playing = {}

    def opened(self, *_, **__):
        if self.on_shards:
            return open_shards(self.folder, self.chance.sample(range(3), 3))
        return replaysvc.open(self.folder / "store")

    def close(self):
        for aligned in list(self.playing):
            self.end(aligned)
        self.client.close()

    def play(self, count, actions=None):
        actions = actions or [name for name in dir(self) if name.startswith("do_")]
        try:
            for action in self.chance.choices([*actions, "do_write", "do_add"], k=count):
                getattr(self, action)()
                for name, episodes in self.expected.items():
                    assert read(self.client.dataset(name)) == episodes, (action, name)
        finally:
            self.client.close()

    def values(self, *names):
        return {name: float(next(self.numbers)) for name in names}

    def observation(self):
        return self.values(
            "obs", *(n for n in ("hint", "cloud", "half") if self.chance.random() < 0.5)
        )

    def pick(self, episodes):
        return self.chance.choice(sorted(episodes, key=lambda id: episodes[id].tags["n"]) or [None])

    def idle(self):
        """The episodes that no writer is in."""
        busy = {id for id, _ in self.playing.values()}
        return {id: episode for id, episode in self.train.items() if id not in busy}

    def do_write(self):
        aligned = self.chance.choice(["to", "from"])
        writer = self.writers[aligned]
        for _ in range(self.chance.randint(2, 4)):
            seen, step = self.observation(), self.values("action", "reward")
            id, waiting = self.playing.get(aligned, (None, {}))
            arrived = step if id and aligned == "to" else waiting
            goal = self.goal_of(id) if id else self.values(*["goal"] * (self.chance.random() < 0.7))
            writer.add(
                stored(seen | (step if id or aligned == "from" else {}) | ({} if id else goal))
            )
            if not id:
                writer.tag(tags := self.values("n"))
                writer.flush()
                self.train[id := writer.episode_id()] = Episode({}, tags, running=True)
            rows = self.train[id].rows
            rows[max(rows, default=-1) + 1] = seen | arrived | goal
            self.playing[aligned] = id, step if aligned == "from" else {}
        writer.tag(tags := self.values("actor"))
        self.train[id].tags |= tags
        writer.flush()
        if self.chance.random() < 0.4:
            self.end(aligned)

    def goal_of(self, id):
        row = next(iter(self.train[id].rows.values()))
        return {name: row[name] for name in row.keys() & {"goal"}}

    def end(self, aligned):
        id, waiting = self.playing.pop(aligned)
        self.writers[aligned].end_episode()
        self.writers[aligned].flush()
        episode = self.train[id]
        episode.running = False
        episode.rows |= {max(episode.rows) + 1: waiting | self.goal_of(id)} if waiting else {}

    def do_add(self):
        id, tags = f"demo-{self.chance.randrange(3)}", self.values("n")
        rows = [self.observation() | self.values("action", "reward") for _ in range(4)]
        del rows[0]["action"], rows[0]["reward"]
        arrays, goal = {}, self.values("goal")
        for name in ("obs", "action", "reward", "hint", "cloud", "half"):
            arrays[name] = [stored({name: row.get(name, 0.0)})[name] for row in rows]
            arrays[f"sample/set/{name}"] = [name in row for row in rows]
        arrays, rows = arrays | stored(goal), [row | goal for row in rows]
        if id in self.train:
            with pytest.raises(Conflict):
                self.data.add_episode(arrays, id, tags)
        else:
            self.data.add_episode(arrays, id, tags)
            self.train[id] = Episode(dict(enumerate(rows)), tags)

    def do_import(self):
        given = [self.values("obs", "action", "reward") for _ in range(3)]
        path = self.folder / f"file-{next(self.numbers)}.npz"
        np.savez(path, **{name: np.float32([row[name] for row in given]) for name in given[0]})
        self.command("import", path, "--dataset", "train", "--aligned", "from")
        seen = [{"obs": row.pop("obs")} for row in given]
        rows = [a | b for a, b in zip([*seen, {}], [{}, *given], strict=True)]
        self.data.add_tags(path.stem, tags := self.values("n"))
        self.train[path.stem] = Episode(dict(enumerate(rows)), tags)

    def do_export(self):
        kind, name = self.chance.choice(["npz", "zarr", "minari"]), f"back-{next(self.numbers)}"
        if not self.train:
            return
        self.command("export", self.folder / name, "--dataset", "train", "--format", kind)
        self.command("import", self.folder / name, "--dataset", name)
        expected = copy.deepcopy(self.train)
        for episode in expected.values():
            # A trimmed episode starts anew, and no step leads to a row 0.
            episode.rows, episode.running = dict(enumerate(episode.rows.values())), False
            for field in ("action", "reward"):
                episode.rows[0].pop(field, None)
        assert read(self.client.dataset(name)) == expected, ("do_export", kind)
        self.client.delete_dataset(name)

    def command(self, *arguments):
        self.close()
        with pytest.MonkeyPatch.context() as patch:
            if self.on_shards:
                patch.setattr(stores, "connect", self.opened)
            store = "http://shards" if self.on_shards else str(self.folder / "store")
            assert main([*map(str, arguments), "--store", store]) == 0
        self.open()

    def do_restart(self):
        self.close()
        self.open()

    def do_label(self):
        if id := self.pick(self.train):
            row = self.chance.choice(list(self.train[id].rows))
            step = self.data.episode(id, row, row + 1, ["sample/step_id"])["sample/step_id"]
            label = self.values("label")
            self.data.update(step, fields={"label": [label["label"]]})
            self.data.flush()
            self.train[id].rows[row] |= label

    def do_derive(self):
        """For one episode or for all. It may be stopped part way."""
        id, most, given = self.pick(self.train), self.chance.choice([2, 1000]), set()
        data = self.data.view(episodes=[id]) if id and self.chance.random() < 0.5 else self.data

        def encode(rows):
            if len(given) >= most:
                raise KeyboardInterrupt
            given.update(rows["obs"].tolist())
            return [stored({"latent": -n})["latent"] for n in rows["obs"]]

        with contextlib.suppress(KeyboardInterrupt):
            assert data.derive("latent", encode, ["obs"], 2, progress=False) == len(given)
            assert data.derive("latent", pytest.fail, ["obs"]) == 0
        for row in (row for episode in self.train.values() for row in episode.rows.values()):
            if row.get("obs") in given:
                assert "latent" not in row
                row["latent"] = -row["obs"]

    def do_drop(self):
        name = self.chance.choice(["latent", "label"])
        for dataset in ("train", "mirror"):
            self.client.dataset(dataset).drop_field(name)
            self.client.dataset(dataset, fields={name: FIELDS[name]})
            for episode in self.expected[dataset].values():
                for row in episode.rows.values():
                    row.pop(name, None)

    def do_view(self):
        name = self.chance.choice(["latent", "label", "cloud"])
        view = self.data.view(where=f"sample/set/{name}", fields=["obs", "sample/set/obs"])
        found = [batch["obs"][batch["sample/set/obs"]] for batch in view.one_pass(64, 1)]
        rows = (row for episode in self.train.values() for row in episode.rows.values())
        wanted = sorted(row["obs"] for row in rows if row.keys() >= {name, "obs"})
        assert sorted(np.concatenate([[], *found])) == wanted, ("do_view", name)

    def do_tag(self):
        if id := self.pick(self.train):
            self.data.add_tags(id, tags := self.values(self.chance.choice(["good", "seen"])))
            self.train[id].tags |= tags

    def do_delete(self):
        name = self.chance.choice(["train", "train", "mirror"])
        if id := self.pick(self.idle() if name == "train" else self.expected[name]):
            self.client.dataset(name).delete_episode(id)
            del self.expected[name][id]

    def do_budget(self):
        budget = self.chance.randint(10, 30)
        self.client.dataset("train", max_steps=budget, shrink=True)
        self.client.dataset("train", max_steps=0)
        held, before = read(self.data), steps(self.train)
        for id, episode in list(self.train.items()) if before > budget else ():
            first = min(held[id].rows) if id in held else None
            episode.rows = {n: r for n, r in episode.rows.items() if id in held and n >= first}
            if not episode.rows:
                del self.train[id]
        assert steps(self.train) <= budget

    def do_copy(self):
        mirror, clashes = self.expected["mirror"], []
        for id, episode in copy.deepcopy(self.train).items():
            old = mirror.get(id)
            if old and (
                old.tags["n"] != episode.tags["n"]
                or max(old.rows) < min(episode.rows)
                or min(old.rows) > min(episode.rows)
            ):
                clashes.append(id)
            elif old:
                episode.rows = old.rows | episode.rows
            mirror[id] = episode
        for id in clashes:
            self.client.dataset("mirror").delete_episode(id)
        self.data.copy_to(self.client.dataset("mirror"))

    def do_snapshot(self):
        if self.expected.pop("train@kept", None) is not None:
            self.data.delete_snapshot("kept")
        self.data.snapshot("kept")
        self.expected["train@kept"] = copy.deepcopy(self.train)

    def do_restore(self):
        kept = self.expected.get("train@kept", {})
        if id := self.pick({id: e for id, e in kept.items() if id not in self.train}):
            self.client.dataset("train@kept").copy_to(self.data, tags={"n": kept[id].tags["n"]})
            self.train[id] = copy.deepcopy(kept[id])
            # The mirror may have later rows of it, which no copy takes back.
            if self.expected["mirror"].pop(id, None):
                self.client.dataset("mirror").delete_episode(id)

    def do_fork(self):
        source = self.chance.choice([name for name in self.expected if name.startswith("train")])
        if self.expected.pop("fork", None) is not None:
            self.client.delete_dataset("fork")
        self.client.dataset(source).fork("fork")
        self.expected["fork"] = {
            id: dataclasses.replace(copy.deepcopy(episode), running=False)
            for id, episode in self.expected[source].items()
        }


@pytest.mark.parametrize("seed", range(100 if thorough() else 6))
def test_nothing_acknowledged_is_lost_and_nothing_is_made_up(tmp_path, seed):
    History(tmp_path, seed).play(60)


@pytest.mark.parametrize("seed", range(50 if thorough() else 2))
def test_the_same_holds_on_three_unequal_shards(tmp_path, seed, monkeypatch):
    make_unequal(monkeypatch)
    History(tmp_path, seed, on_shards=True).play(60)


def absent_values_become_zeros(patch):
    conform = Schema.conform

    def without_flags(*given, **named):
        return {n: c for n, c in conform(*given, **named).items() if n != "sample/set/hint"}

    patch.setattr(Schema, "conform", without_flags)


def an_erased_id_swallows_its_rows(patch):
    add = _dataset.add_episode
    patch.setattr(_dataset, "add_episode", lambda *given, **_: add(*given, can_resume=False))


def a_writer_replaces_tags(patch):
    patch.setattr(runs, "merged_tags", lambda old, new: new)


def a_second_copy_keeps_old_values(patch):
    patch.setattr(copying._Copier, "_refresh", lambda *_: None)


def the_last_step_is_dropped(patch):
    patch.setattr(writing, "last_step", lambda *_: None)


@pytest.mark.parametrize(
    "fault",
    [
        absent_values_become_zeros,
        an_erased_id_swallows_its_rows,
        a_writer_replaces_tags,
        a_second_copy_keeps_old_values,
        the_last_step_is_dropped,
    ],
)
def test_the_histories_catch(fault, tmp_path, monkeypatch):
    fault(monkeypatch)
    # The quick ones, unless there is time.
    actions = None if thorough() else ["do_delete", "do_copy", "do_label", "do_tag"]
    with pytest.raises(AssertionError, match=r"\('do_"):
        for seed in range(6):
            History(tmp_path / str(seed), seed).play(60, actions)
