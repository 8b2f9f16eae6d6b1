"""Stored states and priorities, between a real store and a learner in this process."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch

from replaysvc_client import InvalidInput
from replaysvc_dreamer._acting.collector import Collector
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.schema import CuriousConfig
from replaysvc_dreamer._model import rssm
from replaysvc_dreamer._model.distributions import draw_one_hot
from replaysvc_dreamer._model.inputs import Inputs
from replaysvc_dreamer._model.latents import DETERMINISTIC, FIELDS, LATENTS, declare_state, pack
from replaysvc_dreamer._train.distributed import Ranks
from replaysvc_dreamer._train.learner import Learner
from replaysvc_dreamer._train.replay import Feed
from replaysvc_dreamer._train.write_back import VISITS, Visits, WriteBack, priority
from support.configs import TINY_SETTINGS

ALONE = Ranks(torch.device("cpu"))
BRIEF = {"batch_size": 8, "length": 4, "behavior.horizon": 2, "deterministic": True}
# float16 keeps a state in [-1, 1] to 2.5e-4.
CLOSE = {"atol": 2e-3, "rtol": 0}


def configure(changes):
    return settings.resolve(None, "cpu", [TINY_SETTINGS, BRIEF | {"replay.ratio": 0.0} | changes])


@pytest.fixture
def likeliest(monkeypatch):
    """Latents take their mode, so that a state depends on its rows and on nothing else."""
    monkeypatch.setattr(rssm, "draw_one_hot", lambda probs, mode: draw_one_hot(probs, True))


@pytest.fixture
def data(embedded):
    data, random = embedded.dataset("train"), np.random.default_rng(0)
    for name in ("a", "b"):
        columns = {"state": (12, 3), "action": (12, 2), "reward": 12}
        data.add_episode({k: random.normal(size=s).astype("f4") for k, s in columns.items()}, name)
    return data


@pytest.fixture
def start(embedded):
    with ExitStack() as cleanup:

        def start(config):
            write_back = WriteBack(embedded, "train", config, ALONE)
            feed = cleanup.enter_context(closing(Feed(embedded, "train", config, ALONE, False)))
            inputs = Inputs.from_fields(feed.wait_for_fields())
            learner = Learner(inputs, config, ALONE, acts=False)
            return learner, lambda: feed.take(learner.updates, inputs.names), write_back

        yield start


def filter_whole(world, data, episode):
    """An episode's step ids, and the states that running it from its first row gives."""
    rows = data.episode(episode, fields=[*world.inputs.names, "sample/step_id"])
    with torch.no_grad():
        states = world({name: torch.tensor(array)[None] for name, array in rows.items()}).states
    return rows["sample/step_id"], rssm.State(*(part[0] for part in states))


@pytest.mark.usefixtures("likeliest")
def test_a_restored_state_goes_on_as_the_whole_episode_does(data, start):
    frozen = {"replay.latents": True, "accumulate": 2, "world_optimizer.rate": 0.0}
    config = configure(frozen)
    learner, take, write_back = start(config)
    whole = {name: filter_whole(learner.agent.world, data, name) for name in ("a", "b")}
    expected = {}
    for ids, states in whole.values():
        data.update(ids, fields=pack(states, config.model))
        expected |= dict(zip(ids.tolist(), states.features(), strict=True))
    data.flush()

    starts, joins = set(), 0
    for _ in range(5):
        batches = take()
        _, outcomes = learner.update(batches)
        write_back.send(write_back.copy(batches, outcomes))
        for batch, outcome in zip(batches, outcomes, strict=True):
            ids = batch["sample/step_id"]
            assert ids.shape == (8, 4)
            wanted = torch.stack([expected[step] for step in ids.flatten().tolist()])
            torch.testing.assert_close(outcome.states.features().flatten(0, 1), wanted, **CLOSE)
            starts |= set((ids[:, 0] % 2**32).tolist())
            joins += batch["is_first"][:, 1:].sum()
    assert starts == set(range(11)) and joins
    for name, (_, states) in whole.items():
        stored = torch.tensor(data.episode(name)[DETERMINISTIC]).float()
        torch.testing.assert_close(stored, states.deterministic, **CLOSE)


@pytest.mark.usefixtures("likeliest")
def test_with_nothing_stored_a_sequence_starts_cold_and_leaves_its_states(data, start):
    plain, take_plain, _ = start(configure({}))
    learner, take, write_back = start(configure({"replay.latents": True, "batch_size": 2}))
    (batch,) = take()
    _, (outcome,) = learner.update([batch])
    cold = plain.agent.world({name: values[:2] for name, values in take_plain()[0].items()})
    torch.testing.assert_close(outcome.states.features(), cold.states.features())

    write_back.send(write_back.copy([batch], [outcome]))
    ids = batch["sample/step_id"].flatten().tolist()
    written = dict(zip(ids, outcome.states.deterministic.flatten(0, 1).half(), strict=True))
    found = {}
    for name in ("a", "b"):
        rows = data.episode(name, fields=["sample/step_id", *FIELDS, f"sample/set/{LATENTS}"])
        known = rows[f"sample/set/{LATENTS}"]
        found |= zip(rows["sample/step_id"][known], rows[DETERMINISTIC][known], strict=True)
    assert {k: v.tolist() for k, v in found.items()} == {k: v.tolist() for k, v in written.items()}


@pytest.mark.usefixtures("likeliest")
def test_an_actor_gives_each_row_the_state_after_its_observation(embedded, echo):
    changes = {"task": echo, "envs": 2, "env.image_size": 8, "replay.latents": True}
    config, data = configure(changes), embedded.dataset("train")
    with ExitStack() as cleanup:
        collector = Collector(embedded, "train", config, 0, cleanup)
        for _ in range(5):
            collector.step(None)
        collector.writer.flush()
        agent = Learner(Inputs.from_fields(data.info().fields), config, ALONE, acts=True).agent
        for _ in range(13):
            collector.step(agent.policy())

    known = []
    for episode in data.episodes():
        rows = data.episode(episode.id, fields=[*FIELDS, f"sample/set/{DETERMINISTIC}"])
        known.append(given := rows[f"sample/set/{DETERMINISTIC}"].tolist())
        states = pack(filter_whole(agent.world, data, episode.id)[1], config.model)
        for name, values in states.items():
            np.testing.assert_allclose(rows[name][given], values.numpy()[given], **CLOSE)
    # Two environments: an episode each at random, two under the policy, and one unfinished.
    assert known == [[False] * 6] * 2 + [[True] * 5 + [False]] * 4 + [[True] * 4] * 2


def test_what_is_written_back_is_no_input(data, start):
    before = Inputs.from_fields(data.info().fields)
    start(configure({"replay.latents": True, "replay.curious": 1.0}))
    assert {*FIELDS, VISITS} < data.info().fields.keys()
    assert Inputs.from_fields(data.info().fields) == before
    assert start(configure({}))[1]()[0].keys() == {"state", "action", "reward", "is_first"}


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.deterministic", r"is float16 \[64\], and this model needs float16 \[4\]"),
        ("model.latents", r"is uint8 \[8\] of 8 classes, and this model needs uint8 \[4\]"),
        ("model.classes", r"needs uint8 \[8\] of 4 classes"),
    ],
)
def test_states_of_another_size_are_refused(embedded, data, key, message):
    declare_state(embedded, "train", configure({}))
    fields = data.info().fields
    with pytest.raises(InvalidInput, match=f"another model.*{message}.*replay.latents=false"):
        declare_state(embedded, "train", configure({key: 4}))
    assert data.info().fields == fields


def test_the_law_of_priorities():
    values = priority(
        np.array([0, 1, 3]), np.array([0.99, -3.99, 8.99]), CuriousConfig(10, 0.5, 0.5)
    )
    assert 10 * values == pytest.approx([10 + 1, 5 + 2, 1.25 + 3])


def test_visits_count_repeats_and_outrun_a_stale_batch():
    visits = Visits(remembered=2)
    assert visits.count(np.array([7, 5, 7]), np.array([3, 0, 3])).tolist() == [5, 1, 5]
    assert visits.count(np.array([9, 7, 5, 1]), np.array([0, 3, 4, 0])).tolist() == [1, 6, 5, 1]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_rows_get_their_visits_and_the_priority_of_their_last_loss(data, start, precision):
    changes = {"replay.curious": 1.0, "curious.visit_scale": 5.0, "replay.latents": True}
    changes |= {"batch_size": 2, "accumulate": 2, "precision": precision}
    learner, take, write_back = start(configure(changes))
    visits, losses = {}, {}
    for _ in range(2):
        batches = take()
        metrics, outcomes = learner.update(batches)
        write_back.send(write_back.copy(batches, outcomes))
        loss = torch.cat([outcome.model_loss for outcome in outcomes]).flatten()
        assert loss.mean().item() == pytest.approx(metrics["loss"], rel=1e-2)
        ids = torch.cat([batch["sample/step_id"] for batch in batches]).flatten()
        for step, value in zip(ids.tolist(), loss.tolist(), strict=True):
            visits[step], losses[step] = visits.get(step, 0) + 1, value
    assert max(visits.values()) > 1 and len(visits) < 24

    for name in ("a", "b"):
        rows = data.episode(name, fields=["sample/step_id", "sample/priority", VISITS])
        ids = rows["sample/step_id"].tolist()
        assert rows[VISITS].tolist() == [visits.get(step, 0) for step in ids]
        assert rows["sample/priority"].tolist() == pytest.approx(
            [0.7 ** visits[s] + (losses[s] + 0.01) ** 0.7 / 5 if s in visits else 1 for s in ids]
        )


def test_the_shares_decide_which_rows_are_drawn(data, start):
    ids = {name: data.episode(name, fields=["sample/step_id"])["sample/step_id"] for name in "ab"}
    data.update(ids["b"], priority=0.0)
    data.flush()

    def share_of_older(changes):
        (batch,) = start(configure({"replay.latents": True, "batch_size": 400} | changes))[1]()
        return np.isin(batch["sample/step_id"][:, 0], ids["a"]).mean()

    assert share_of_older({"replay.curious": 1.0}) == 1
    assert share_of_older({"replay.curious": 0.5}) == pytest.approx(0.75, abs=0.08)
    assert share_of_older({"replay.recent": 1.0}) < 0.1


def test_the_online_queue_keeps_its_place_across_a_resume(embedded, data):
    config = configure({"replay.online": True, "batch_size": 2})
    with closing(Feed(embedded, "train", config, ALONE, False)) as feed:
        assert not feed.take(0, ["reward"])[0]["sample/online"].any()
        fresh = {name: rows.copy() for name, rows in data.episode("a").items()}
        data.add_episode(fresh | {"reward": np.arange(12, dtype="f4")})
        assert feed.take(1, ["reward"])[0]["reward"].flatten().tolist() == list(range(8))
    with closing(Feed(embedded, "train", config, ALONE, False)) as resumed:
        resumed.position = feed.position
        (batch,) = resumed.take(2, ["reward"])
    assert batch["sample/online"].tolist() == [True, False]
    assert batch["reward"][0].tolist() == [8, 9, 10, 11]
