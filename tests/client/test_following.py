"""A stream that plans for itself gives the server's own batches."""

import collections
import itertools
import random

import numpy as np
import pytest

from replaysvc_client import Mixture, NotFound, _http, connect
from replaysvc_client._read import following, frames, tables
from replaysvc_client.transitions import stream_transitions
from replaysvc_core.requests import DrawBatches
from support.cells import assert_same, one_row, rows
from support.effort import thorough
from support.server import Server, flush_after_an_outage, wait_until

OPTIONS = [
    {},
    {"mode": "chain", "context": 2, "ids": True},
    {"mode": "pad", "context": 3, "offsets": {"image": [-3, 2], "hint": [1]}, "fill": "edge"},
    {"mode": "within", "tags": "good", "select": {"recent": 1, "uniform": 1}},
    {"ended": True, "min_score": 3, "split": "train", "fields": ["row", "sample/set/obs"]},
    {"where": "sample/set/reward", "balance": "task", "select": {"recent": 1, "uniform": 1}},
]
FIELDS = {"hint": {"dtype": "float32", "optional": True}}


@pytest.fixture
def asked(monkeypatch):
    """By seed, how many requests for batches streams have sent."""
    counts, send = collections.Counter(), _http.HttpStore.send

    def counting(store, ref, request, *more):
        if isinstance(request, DrawBatches) and request.used is not None:
            counts[request.options.seed] += 1
        return send(store, ref, request, *more)

    monkeypatch.setattr(_http.HttpStore, "send", counting)
    return counts


def planned_by_itself(stream, asked):
    """The index of a batch that was planned after this call began and with no request, and it."""
    seed = stream.state_dict()["seed"]
    for _ in range(500):
        before = asked[seed]
        index, batch = stream.state_dict()["index"] + 3, [next(stream) for _ in range(4)][-1]
        if asked[seed] == before:
            return index, batch
    raise AssertionError("the stream goes on asking the server")


@pytest.mark.parametrize("seed", range(20 if thorough() else 2))
def test_through_writes_erasure_compaction_a_restart_and_deletion(
    tmp_path, asked, monkeypatch, seed
):
    monkeypatch.setattr(tables, "_FIRST_BYTES", 0)
    chance, numbers, places = random.Random(seed), itertools.count(), {}
    counts = itertools.cycle([1, 40])

    def play():
        for env in chance.choices(range(5), k=chance.randint(1, 120)):
            starts = env not in places or chance.random() < 0.15
            number, row = places[env] = (
                (next(numbers), 0) if starts else (places[env][0], places[env][1] + 1)
            )
            writer.add(
                one_row(number, row) | {"is_first": starts} | [{}, {"hint": 1}][row % 2], env
            )
        flush_after_an_outage(writer)

    def add():
        for _ in range(next(counts)):
            data.add_episode(
                rows(next(numbers), chance.randint(1, 20)), tags=["good"] * (chance.random() < 0.5)
            )

    def curate():
        ended = list(data.episodes(running=False))
        data.set_tags(chance.choice(ended).id, chance.choice([["good"], ["bad"]]))
        data.delete_episode(chance.choice(ended).id)

    def seal():
        data.snapshot("sealed")
        data.delete_snapshot("sealed")

    def restart():
        server.kill()
        server.start()
        # Another process might have restarted it, so only the clock would tell the mirrors.
        following.OWN_CHANGES["train"] += 1

    def declare():
        client.dataset("train", fields={f"late{next(numbers)}": FIELDS["hint"]})

    # With this limit, a mirror is loaded in several deltas.
    with Server(tmp_path, "--max-batch-bytes", "40000") as server, connect(server.url) as client:
        data = client.dataset(
            "train", max_steps=900, erase=["episodes", "rows"][seed % 2], fields=FIELDS
        )
        for number in range(60):
            data.add_episode(
                rows(next(numbers), 15), tags=["good", f"task={number % 3}"][number % 2 :]
            )
        # With this tag, no stream is left waiting once the first episodes have been erased.
        writer = data.writer(tags=["good", "task=7"])
        streams = [data.stream(3, 5, seed=n, prefetch=1, **o) for n, o in enumerate(OPTIONS)]
        events = [play] * 14 + [add] * 6 + [curate, seal] * 4 + [restart, declare]
        for event in (play, *chance.sample(events, len(events))):
            event()
            for number, (stream, options) in enumerate(zip(streams, OPTIONS, strict=True)):
                index, batch = planned_by_itself(stream, asked)
                assert_same(batch, data.sample(3, 5, seed=number, index=index, **options))
        assert data.info().total_steps > 1800
        writer.close()
        client.delete_dataset("train")
        client.dataset("train").add_episode(rows(0, 9))
        for stream in streams:
            with pytest.raises(NotFound):
                list(itertools.islice(stream, 3))


@pytest.fixture
def data(server):
    with connect(server.url) as client:
        data = client.dataset("train")
        data.add_episode(rows(0, 30))
        yield data


def test_another_process_is_seen_within_the_lag(data, server, asked):
    with data.stream(8, 2, seed=0) as stream:
        planned_by_itself(stream, asked)
        columns = {name: column.tolist() for name, column in rows(1, 30).items()}
        listed = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        server.request("POST", "/v1/datasets/train/episodes/other/rows", {"rows": listed})
        wait_until(lambda: any(next(stream)["episode"].any() for _ in range(300)))


def test_the_online_queue_serves_each_window_once(data, asked):
    with data.stream(4, 3, seed=0, online=True, ids=True) as stream, data.writer() as writer:
        planned_by_itself(stream, asked)
        before, served = asked[0], []
        for row in range(30):
            writer.add(one_row(1, row))
            writer.flush()
            for batch in itertools.islice(stream, 4):
                served += batch["row"][batch["sample/online"]].ravel().tolist()
    assert (served, asked[0]) == (list(range(30)), before)


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize(
    "options",
    [{}, {"n_step": 3}, {"n_step": 2, "stack": 2}, {"goal": "obs"}, {"fields": ["row"]}],
    ids=str,
)
def test_transitions_are_the_servers_and_share_no_memory(data, asked, size, options):
    def arrays(batch):
        parts = {k: v if isinstance(v, dict) else {"": v} for k, v in batch.items()}
        return {(key, name): array for key, part in parts.items() for name, array in part.items()}

    data.add_episode(rows(1, 3))
    options = options | {"obs": ["obs", "row", "image"], "action": "reward", "seed": 0}
    with stream_transitions(data, size, prefetch=2, **options) as stream:
        index, batch = planned_by_itself(stream, asked)
    with stream_transitions(data, size, index=index, prefetch=0, **options) as stream:
        assert_same(arrays(batch), arrays(next(stream)))
    assert all(array.flags.c_contiguous for array in arrays(batch).values())
    pairs = itertools.combinations(arrays(batch).values(), 2)
    assert not any(itertools.starmap(np.shares_memory, pairs))


def test_a_mixture_follows_each_dataset(data, server, asked):
    with connect(server.url) as client:
        client.dataset("other").add_episode(rows(1, 9))
        mixture = Mixture({data: 1, client.dataset("other"): 2})
        with mixture.stream(6, 4, seed=0, prefetch=1) as stream:
            index, batch = planned_by_itself(stream, asked)
        assert_same(batch, mixture.sample(6, 4, seed=0, index=index))


@pytest.mark.parametrize(
    "settings, options",
    [
        ({}, {"cache_bytes": 1000}),
        ({}, {"select": "priority"}),
        ({"fields": {"latent": {"dtype": "float32", "mutable": True}}}, {}),
        ({"fields": {"task": {"dtype": "str", "optional": True}}}, {}),
    ],
)
def test_what_cannot_be_followed_is_asked_of_the_server(data, server, asked, settings, options):
    with connect(server.url) as client:
        client.dataset("train", **settings)
    with data.stream(2, 3, seed=0, prefetch=1, **options) as stream:
        assert len(list(itertools.islice(stream, 40))) <= asked[0]


def test_a_limiter_that_comes_later_holds_the_stream_back(data, server, asked):
    with data.stream(2, 3, seed=0, prefetch=1) as stream, connect(server.url) as client:
        planned_by_itself(stream, asked)
        client.dataset("train", limiter={"ratio": 1, "tolerance": 600})
        assert np.shape([batch["row"] for batch in itertools.islice(stream, 50)]) == (50, 2, 3)
        assert data.info().limiter["sampled_rows"] >= 48 * 6


@pytest.mark.parametrize("losses", [1, 2])
@pytest.mark.parametrize("limiter", [None, {"ratio": 1, "tolerance": 10**7}])
def test_a_retry_carries_all_its_chunks_only_after_two_lost_races(
    data, server, monkeypatch, limiter, losses
):
    lost, retries = [], []
    gathers, send = frames.Frames.gathers, _http.HttpStore.send

    def losing(self, reply):
        if len(lost) < losses and (lost or reply.count > 1):
            lost.append(reply.count)
            raise NotFound("compaction has moved these chunks")
        return gathers(self, reply)

    def noting(store, ref, request, *more):
        if isinstance(request, DrawBatches) and not request.options.limited:
            retries.append((request.chunks, request.count))
        return send(store, ref, request, *more)

    with connect(server.url) as client:
        client.dataset("train", limiter=limiter)
    expected = [data.sample(2, 3, seed=0, index=index) for index in range(100)]
    monkeypatch.setattr(frames.Frames, "gathers", losing)
    monkeypatch.setattr(_http.HttpStore, "send", noting)
    with data.stream(2, 3, seed=0, prefetch=16) as stream:
        for batch in expected:
            assert_same(next(stream), batch)
    # Only batches that the limiter has been paid for are all planned again at once.
    count = lost[0] if limiter else 1
    assert retries == [("none", count), ("all", count)][:losses]
