"""Random histories against the plain model."""

import random

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from replaysvc.engine.upkeep import checkpoint, compaction, schedule
from replaysvc.engine.write import updates
from replaysvc_client import Conflict, NotFound, SampleTimeout
from support.cells import assert_batch, assert_same
from support.disk import Crash, Disk, open_on
from support.effort import thorough
from support.model import Model, Real

BUDGETS = st.sampled_from([0, 1, 7, 30, 100])
PICKS = st.integers(0, 1000)


class Machine(RuleBasedStateMachine):
    @initialize(budget=BUDGETS)
    def start(self, budget):
        self.disk, self.model, self.posts = Disk(), Model(), []
        self.real = Real(*open_on(self.disk))
        self.both("resize", budget)
        self.both("declare")

    def both(self, action, *arguments):
        getattr(self.real, action)(*arguments)
        getattr(self.model, action)(*arguments)

    def post(self, *arguments):
        self.posts.append(arguments)
        self.both("post", *arguments)

    def running(self):
        return [number for number, episode in self.model.episodes.items() if episode.running]

    @rule(rows=st.integers(1, 45), end=st.booleans())
    def begin(self, rows, end):
        self.post(len(self.model.written), 0, rows, end)

    @precondition(running)
    @rule(pick=PICKS, overlap=st.integers(0, 2), rows=st.integers(0, 25), end=st.booleans())
    def go_on(self, pick, overlap, rows, end):
        number = self.running()[pick % len(self.running())]
        have = self.model.written[number]
        self.post(number, max(0, have - overlap), have + rows, end or not rows + overlap)

    @rule(seed=PICKS, envs=st.integers(1, 40 if thorough() else 8), uploads=st.integers(1, 4))
    def step_side_by_side(self, seed, envs, uploads):
        chance = random.Random(seed)
        for _ in range(uploads):
            numbers, new = self.running()[:envs], len(self.model.written)
            runs = []
            for number in (*numbers, *range(new, new + envs - len(numbers))):
                have = self.model.written.get(number, 0)
                runs.append((number, have, have + chance.randint(1, 2), chance.random() < 0.1))
            self.posts += runs
            self.both("step", runs)

    @precondition(lambda self: self.posts)
    @rule(pick=PICKS)
    def retry(self, pick):
        self.real.post(*self.posts[pick % len(self.posts)])

    @precondition(lambda self: self.posts)
    @rule(pick=PICKS)
    def write_past_the_end(self, pick):
        number = pick % len(self.model.written)
        offset = self.model.written[number] + (number in self.running())
        with pytest.raises(Conflict):
            self.real.post(number, offset, offset + 2, False)

    @precondition(lambda self: self.posts)
    @rule(pick=PICKS)
    def delete(self, pick):
        number = pick % len(self.model.written)
        if number in self.model.episodes:
            self.both("delete", number)
        else:
            with pytest.raises(NotFound):
                self.real.delete(number)

    @rule(budget=BUDGETS)
    def resize(self, budget):
        self.both("resize", budget)

    @precondition(lambda self: self.posts)
    @rule(
        pick=PICKS,
        count=st.integers(1, 60),
        priority=st.none() | st.integers(0, 9),
        latent=st.none() | st.integers(1, 1000),
    )
    def update(self, pick, count, priority, latent):
        # Here an episode's number is its serial. Some of these rows are erased, and some repeated.
        cells = [(n, row) for n, rows in self.model.written.items() for row in range(rows)]
        steps = random.Random(pick).choices(cells[-150:], k=count)
        self.both("update", steps, 1 if (priority, latent) == (None, None) else priority, latent)

    @rule()
    def clean(self):
        self.unchanged_by(self.real.clean)

    @rule(fork=st.booleans())
    def snapshot(self, fork):
        """Makes one, or deletes the one that there is."""
        if "train@a" not in self.model.copies:
            self.unchanged_by(lambda: self.both("snapshot", "a"))
            return
        if fork and "fork" not in self.model.copies:
            self.both("fork", "a", "fork")
        self.both("delete_snapshot", "a")

    @rule(effort=st.sampled_from(compaction.Effort))
    def seal(self, effort):
        self.unchanged_by(lambda: self.real.store.get("train").upkeep.seal(effort))

    @rule(rows=st.integers(1, 45), pick=PICKS)
    def write_during_a_seal(self, rows, pick):
        original = checkpoint.Checkpoint.stage_manifest

        def interleaved(*arguments):
            if self.running():
                self.go_on(pick, 0, rows, pick % 2 == 0)
            self.begin(rows, True)
            self.update(pick, rows, pick % 5, pick + 1)
            self.delete(pick)
            return original(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoint.Checkpoint, "stage_manifest", interleaved)
            self.real.store.get("train").upkeep.seal()

    @rule(how=st.sampled_from(["stop", "kill", "power"]), seed=PICKS, calls=st.integers(0, 400))
    def reopen(self, how, seed, calls):
        def restart():
            at = len(self.disk.calls) + calls
            self.disk.fault = lambda number, call: (
                "crash" if how != "stop" and number == at else None
            )
            try:
                self.real.client.close()
            except Crash:
                assert how != "stop"
            self.disk = (
                self.disk.after_kill() if how == "kill" else self.disk.after_power_loss(seed)
            )
            self.real = Real(*open_on(self.disk))

        self.unchanged_by(restart)

    def unchanged_by(self, event):
        def look():
            selected = self.batch(0, select={"priority": 2, "recent": 1}, ids=True, context=2)
            weight = selected.pop("sample/weight", 0)
            return self.batch(0) | {f"selected {k}": v for k, v in selected.items()}, weight

        before, weight = look()
        event()
        after, weight_after = look()
        assert_same(after, before)
        np.testing.assert_allclose(weight_after, weight, rtol=1e-6)

    def batch(self, seed, **options):
        try:
            return self.real.data.sample(12, 9, seed=seed, timeout=0, **options)
        except SampleTimeout:
            assert not (sum(self.priorities().values()) if options else self.model.steps())
            return {}

    def priorities(self):
        episodes = self.model.episodes.items()
        return {(n, row): e.priority[row] for n, e in episodes for row in e.held()[:-1]}

    @invariant()
    def the_sums_of_priorities_are_right(self):
        if batch := self.batch(
            1, select="priority", priority_exponent=2, fields=["episode", "row"]
        ):
            law = {cell: priority**2 for cell, priority in self.priorities().items()}
            cells = zip(batch["episode"][:, 0].tolist(), batch["row"][:, 0].tolist(), strict=True)
            expected = [sum(law.values()) / len(law) / law[cell] for cell in cells]
            np.testing.assert_allclose(batch["sample/weight"], expected, rtol=1e-5)

    @rule(seed=PICKS)
    def sample(self, seed):
        if batch := self.batch(seed):
            assert_batch(batch)
            for number, row in zip(batch["episode"].flat, batch["row"].flat, strict=True):
                episode = self.model.episodes[number]
                assert episode.first <= row < episode.stop > episode.first + 1
            joins = batch["is_first"][:, 1:]
            firsts = [self.model.episodes[n].first for n in batch["episode"][:, 1:][joins]]
            assert np.array_equal(batch["row"][:, 1:][joins], firsts)

    @invariant()
    def agrees(self):
        assert self.real.state() == self.model.state()


def test_the_store_agrees_with_the_model(monkeypatch):
    # Segments of a dozen rows bring pieces, merging and rewriting into short histories.
    monkeypatch.setattr(compaction, "_SEGMENT_RAW_BYTES", 15_000)
    # And with this, some small fields are compressed and others are raw.
    monkeypatch.setattr(compaction, "_DECODED_BYTES", 600)
    monkeypatch.setattr(schedule, "_BACKLOG", 10**6)
    monkeypatch.setattr(updates, "_SLACK_BYTES", 0)
    histories = settings(stateful_step_count=40, max_examples=1000 if thorough() else 25)
    run_state_machine_as_test(Machine, settings=histories)
