"""Chains: the law of `mode="chain"`, what links episodes, and what breaks a link."""

import itertools
import random

import numpy as np
import pytest

from replaysvc.engine.upkeep.compaction import Effort
from replaysvc_client import Conflict, InvalidInput, NotFound, SampleTimeout
from support import laws
from support.cells import assert_cells, one_row, rows
from support.disk import Disk, open_on
from support.effort import thorough

pytestmark = pytest.mark.laws


def play(writer, plays):
    """Step the environments together. `plays` has the lengths of each one's episodes."""
    numbers = itertools.count()
    tapes = [[(e, r) for n in own for e in [next(numbers)] for r in range(n)] for own in plays]
    for step in itertools.zip_longest(*tapes):
        for env, cell in enumerate(step):
            if cell:
                writer.add(one_row(*cell, None) | {"is_first": cell[1] == 0, "is_last": False}, env)
    return tapes


def windows(data, width, count=3000, **options):
    return laws.count_sequences(data.sample(count, width, mode="chain", timeout=0, **options))


def links(data):
    ids = {e.id: int(data.episode(e.id)["episode"][0]) for e in data.episodes()}
    return {ids[e.id]: ids[e.follows] for e in data.episodes() if e.follows}


@pytest.mark.parametrize(("context", "length"), [(0, 1), (0, 4), (1, 3), (5, 2)])
def test_every_window_of_a_chain_is_equally_likely(data, context, length):
    with data.writer() as writer:
        tapes = play(writer, [(3, 1, 1, 6, 2), (1, 2), (9,), (1, 1, 1, 1, 1, 1, 1)])
    batch = data.sample(30_000, length, mode="chain", context=context, seed=0)
    assert laws.follows(laws.count_sequences(batch), laws.chain_law(tapes, context + length))
    assert_cells(batch)
    starts = batch["row"] == 0
    assert np.array_equal(batch["is_last"][:, :-1], starts[:, 1:])
    starts[:, 0] |= not context
    assert np.array_equal(batch["is_first"], starts)


def test_chains_outlast_restarts_snapshots_and_forks(store):
    data = store.client.dataset("train")
    with data.writer() as writer:
        law = laws.chain_law(play(writer, [(3, 1, 2), (2, 4)]), 4)
    data.snapshot("then")
    data.fork("fork")
    client = store.restart()
    for name in ("train", "train@then", "fork"):
        assert links(client.dataset(name)) == {1: 0, 2: 1, 4: 3}
        assert windows(client.dataset(name), 4).keys() == law.keys()


def test_add_batch_links_each_environment_and_a_new_writer_none(data):
    for first in (0, 10):
        with data.writer() as writer:
            for episodes, numbers in [((0, 1), (0, 0)), ((2, 1), (0, 1)), ((2, 3), (1, 0))]:
                cells = {"episode": first + np.array(episodes), "row": np.array(numbers)}
                writer.add_batch(cells | {"is_first": cells["row"] == 0})
    assert links(data) == {2: 0, 3: 1, 12: 10, 13: 11}


def test_episodes_are_linked_by_hand(data):
    data.add_episode(rows(0, 3, image=None), id="a")
    for _ in range(2):
        data.add_episode(rows(1, 2, image=None), id="b", follows="a")
    assert [episode.follows for episode in data.episodes()] == [None, "a"]
    assert list(windows(data, 5)) == [((0, 0), (0, 1), (0, 2), (1, 0), (1, 1))]
    with pytest.raises(Conflict, match="'a'"):
        data.add_episode(rows(2, 2, image=None), follows="a")
    with pytest.raises(NotFound, match="'nope'"):
        data.add_episode(rows(2, 2, image=None), follows="nope")
    with data.writer() as writer:
        writer.add(one_row(3, 0, None))
        writer.flush()
        with pytest.raises(Conflict, match="running"):
            data.add_episode(rows(2, 2, image=None), follows=list(data.episodes())[-1].id)
    assert data.info().episodes == 3
    with pytest.raises(SampleTimeout, match="chain"):
        windows(data, 6)


def test_a_filter_makes_a_gap(data):
    previous = None
    for number in range(4):
        tags = [] if number == 1 else ["good"]
        previous = data.add_episode(rows(number, 2, image=None), tags=tags, follows=previous)
    law = laws.chain_law([[(2, 0), (2, 1), (3, 0), (3, 1)]], 3)
    assert windows(data, 3, tags="good").keys() == law.keys()


@pytest.mark.parametrize("erase", ["episodes", "rows"])
@pytest.mark.parametrize("seed", range(40 if thorough() else 2))
def test_the_windows_are_right_after_every_change(seed, erase):
    chance, disk = random.Random(seed), Disk()
    store, client = open_on(disk)
    data = client.dataset("train", max_steps=30, erase=erase)
    writer, tapes, numbers = data.writer(), [[], [], []], itertools.count()
    for _ in range(120):
        for env in chance.choices(range(3), k=chance.randint(1, 4)):
            tape = tapes[env]
            starts = not tape or chance.random() < 0.3
            tape.append((next(numbers), 0) if starts else (tape[-1][0], tape[-1][1] + 1))
            writer.add(one_row(*tape[-1], None) | {"is_first": starts}, env)
        writer.flush()
        if chance.random() < 0.1 and (ended := [e for e in data.episodes() if not e.running]):
            data.delete_episode(chance.choice(ended).id)
        if chance.random() < 0.1:
            store.get("train").upkeep.seal(Effort.CLOSING)
        held = {cell for batch in data.one_pass(99, 1) for (cell,) in laws.count_sequences(batch)}
        chains = [
            list(cells)
            for tape in tapes
            for is_held, cells in itertools.groupby(tape, held.__contains__)
            if is_held
        ]
        for context, length, select in [(0, 4, None), (2, 3, "priority"), (1, 1, "recent")]:
            options = {
                "context": context,
                "select": select,
                "fields": ["episode", "row"],
                "seed": 0,
            }
            options["recent_half_life"] = 1e6 if select == "recent" else None
            if law := laws.chain_law(chains, context + length):
                assert windows(data, length, 1000, **options).keys() == law.keys()
            else:
                with pytest.raises(SampleTimeout):
                    windows(data, length, **options)
    writer.close()
    assert links(data) == links(open_on(disk.after_power_loss())[1].dataset("train"))


def test_priorities_weigh_windows_by_their_start(data):
    with data.writer() as writer:
        (tape,) = play(writer, [(2, 1, 3)])
    steps = [e.step_id + row for e in data.episodes() for row in range(e.rows)]
    data.update(steps, priority=[9, 1, 2, 3, 4, 9])
    data.flush()
    law = {tuple(tape[at : at + 3]): (at + 1) / 10 for at in range(4)}
    assert laws.follows(windows(data, 2, 20_000, context=1, select="priority", seed=0), law)
    with pytest.raises(InvalidInput, match="by its start"):
        data.sample(1, 2, mode="chain", select="priority", priority_anchor="any")


def test_the_online_queue_cuts_each_chain_into_windows(data):
    options = {"mode": "chain", "context": 1, "online": True, "prefetch": 0}
    served, tapes, numbers = [], [[], []], itertools.count()
    with data.stream(4, 3, **options) as stream, data.writer() as writer:
        for step in range(40):
            for env, tape in enumerate(tapes):
                starts = step == 0 or step % (5, 7)[env] in (1, 2)
                tape.append((next(numbers), 0) if starts else (tape[-1][0], tape[-1][1] + 1))
                writer.add(one_row(*tape[-1], None) | {"is_first": starts}, env)
            if step % 4 == 3:
                writer.flush()
                batch = next(stream)
                fresh = np.stack([batch["episode"], batch["row"]], -1)[batch["sample/online"]]
                served += [list(map(tuple, window)) for window in fresh.tolist()]
    assert sorted(served) == sorted(tape[at : at + 4] for tape in tapes for at in range(0, 37, 3))
