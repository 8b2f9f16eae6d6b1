"""Training on one split, and reporting the loss on the other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import replaysvc
from replaysvc.cli import main
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._model.inputs import Inputs
from replaysvc_dreamer._model.world_model import WorldModel
from replaysvc_dreamer._train.distributed import Ranks
from replaysvc_dreamer._train.replay import Feed, validate

BRIEF = ["--device=cpu", "--batch-size=4", "--length=4", "--set=replay.valid_fraction=0.5"]


def episode(reward, rows=9):
    return {"state": np.ones((rows, 2), "f4"), "reward": np.full(rows, reward, "f4")}


@pytest.fixture
def ids(tmp_path):
    """An episode id in each split."""
    with replaysvc.open(tmp_path / "probe") as client:
        data = client.dataset("probe")
        for number in range(8):
            data.add_episode(episode(number), id=str(number))
        return {
            split: str(int(data.sample(1, 1, split=split, valid_fraction=0.5)["reward"].item()))
            for split in ("train", "valid")
        }


@pytest.fixture
def train(tmp_path, ids):
    def train(log, *options, **rewards):
        with replaysvc.open(tmp_path / "store") as client:
            data = client.dataset("train", limiter={"ratio": 1, "tolerance": 10_000})
            for split, reward in rewards.items():
                data.add_episode(episode(reward), id=ids[split])
        store = f"--store={tmp_path / 'store'}"
        return main(["train", store, f"--logdir={log.path}", *BRIEF, *options])

    return train


def test_held_out_episodes_are_scored_for_free_and_never_trained_on(train, logs, tmp_path):
    log, options = logs(), ["--deterministic", "--set=world_optimizer.rate=3e-2", "--log-every=10"]
    assert train(log, *options, "--set=loss.reward_scale=1", "--updates=2", train=1) == 0
    assert log.metrics() and not log.metrics("valid/loss")

    assert train(log, "--updates=20", valid=-100) == 0
    last = log.metrics()[-1]
    assert last["loss/reward"] < 2 and last["valid/loss/reward"] > 5
    terms = [last[f"valid/loss/{name}"] for name in ("state", "reward", "kl")]
    assert last["valid/loss"] == pytest.approx(sum(terms))
    scalar = EventAccumulator(str(log.path)).Reload().Scalars("valid/loss")[-1]
    assert (scalar.step, scalar.value) == (20, pytest.approx(last["valid/loss"]))
    with replaysvc.open(tmp_path / "store") as client:
        assert client.dataset("train").info().limiter["sampled_rows"] == 20 * 4 * 4


def test_a_bad_held_out_row_stops_nothing(train, logs, capsys):
    assert train(logs(), "--updates=1", "--precision=bfloat16", train=1, valid=np.nan) == 0
    (line,) = logs().metrics("valid/loss/state")
    assert "valid/loss" not in line and "not logged: valid/loss/reward" in capsys.readouterr().out


def test_paced_actors_go_on_while_all_of_the_prefill_is_held_out(embedded, ids):
    changes = {"replay.valid_fraction": 0.5, "replay.prefill": 8, "replay.tolerance_updates": 1}
    config = settings.resolve(None, "cpu", [changes])
    feed, done = (
        Feed(embedded, "train", config, Ranks(torch.device("cpu")), True),
        threading.Event(),
    )
    feed.set_limiter(True)
    feed.data.add_episode(episode(0, rows=100), id=ids["valid"])

    def act():
        with feed.data.writer(pace=True) as writer:
            while not done.is_set():
                for is_first in (True, False):
                    writer.add({"state": np.ones(2, "f4"), "reward": 1.0, "is_first": is_first})

    # Actors are far ahead already, so only a learner that lacks data can let them go.
    assert feed.data.info().limiter["lead"] > feed.data.info().limiter["tolerance"]
    with ThreadPoolExecutor(2) as pool:
        actor = pool.submit(act)
        try:
            (batch,) = pool.submit(feed.take, 0, ["reward"]).result(30)
        finally:
            done.set()
            feed.set_limiter(False)
            feed.data.add_episode(episode(1), id=ids["train"])
        actor.result()
    feed.close()
    assert (batch["reward"] == 1).all()


def test_with_stored_states_the_rows_before_a_sequence_warm_it_up_unscored(embedded, ids):
    data = embedded.dataset("train")
    data.add_episode(episode(0) | {"reward": np.arange(9, dtype="f4")}, id=ids["valid"])
    changes = {"replay.valid_fraction": 0.5, "replay.latents": True, "length": 3}
    config = settings.resolve(None, "cpu", [changes])
    world, seen = WorldModel(Inputs.from_fields(data.info().fields), config), []
    world.register_forward_hook(lambda _, given, output: seen.append((*given, output.terms)))
    random_state = torch.get_rng_state()
    metrics = validate(data, world, config)

    assert torch.equal(torch.get_rng_state(), random_state)
    rewards = torch.cat([batch["reward"] for batch, _ in seen])
    assert torch.equal(rewards[:, :3], (rewards[:, 3:4] - torch.tensor([3, 2, 1])).clamp(min=0))
    scored = torch.cat([terms["state"][:, 3:] for _, terms in seen])
    assert metrics["valid/loss/state"] == pytest.approx(scored.mean().item())
