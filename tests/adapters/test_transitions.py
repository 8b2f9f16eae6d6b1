import collections

import numpy as np
import pytest

from replaysvc_client import InvalidInput, Mixture
from replaysvc_client.transitions import stream_transitions
from support.cells import rows, values
from support.laws import fill, follows

LENGTHS = [2, 3, 12, 1, 7]


@pytest.fixture
def data(client, unused_name):
    return client.dataset(unused_name)


def episode(number, with_flags):
    count = LENGTHS[number]
    arrays = rows(number, count) | {"action": 10 * number + np.arange(count)}
    if with_flags:
        arrays["is_terminal"] = (np.arange(count) == count - 1) & (number % 2 == 0)
        arrays["discount"] = np.where(np.arange(count) == 4, 0.5, 1)
    return arrays


def by_hand(arrays, row, n_step, gamma, stack):
    total, discount, last = 0.0, 1.0, min(row + n_step, len(arrays["row"]) - 1)
    for later in range(row + 1, last + 1):
        total += discount * arrays["reward"][later]
        discount *= gamma
        if "discount" in arrays:
            discount *= arrays["discount"][later] * (not arrays["is_terminal"][later])

    def frames(at):
        stacked = [arrays["image"][max(0, r)] for r in range(at - stack + 1, at + 1)]
        return np.stack(stacked) if stack > 1 else stacked[0]

    return frames(row), arrays["action"][row + 1], total, discount, frames(last)


@pytest.mark.parametrize("n_step, stack, with_flags", [(1, 1, False), (3, 4, True), (20, 2, True)])
def test_each_transition_equals_one_made_by_hand(data, n_step, stack, with_flags):
    episodes = [episode(number, with_flags) for number in range(len(LENGTHS))]
    for arrays in episodes:
        data.add_episode(arrays)
    options = {"n_step": n_step, "gamma": 0.9, "stack": stack, "seed": 0}
    batch = next(stream_transitions(data, 200, obs="image", **options))
    assert len(set(batch["sample/step_id"])) == sum(LENGTHS) - len(LENGTHS)
    for place, step in enumerate(batch["sample/step_id"].tolist()):
        expected = by_hand(episodes[step >> 32], step % 2**32, n_step, 0.9, stack)
        for name, value in zip(
            ("obs", "action", "return", "discount", "next_obs"), expected, strict=True
        ):
            np.testing.assert_allclose(batch[name][place], value, rtol=1e-6, err_msg=name)


def test_steps_are_equally_likely_unless_prioritised(data):
    for number in range(len(LENGTHS)):
        data.add_episode(episode(number, False))
    batch = next(stream_transitions(data, 20_000, n_step=3, seed=0))
    steps = [e * 2**32 + row for e, n in enumerate(LENGTHS) for row in range(n - 1)]
    law = dict.fromkeys(steps, 1 / len(steps))
    assert follows(collections.Counter(batch["sample/step_id"].tolist()), law)
    assert "sample/weight" not in batch
    data.update(steps[1:], priority=0)
    data.flush()
    batch = next(stream_transitions(Mixture({data: 1}), 4, obs=["row", "obs"], select="priority"))
    assert batch["next_obs"]["row"].tolist() == [1] * 4
    np.testing.assert_allclose(batch["sample/weight"], 1 / len(steps))
    with pytest.raises(InvalidInput, match="take no mode"):
        stream_transitions(data, 4, mode="stitch")
    with pytest.raises(InvalidInput, match="no effect unless"):
        stream_transitions(data, 4, priority_exponent=0.6)


def test_a_mixture_must_agree_on_discounts(client):
    demos, online = client.dataset("demos"), client.dataset("online")
    demos.add_episode(episode(2, True))
    online.add_episode({key: value for key, value in episode(2, True).items() if key != "discount"})
    mixture = Mixture({demos: 1, online: 1})
    with pytest.raises(InvalidInput, match="pass use_discount=False"):
        next(stream_transitions(mixture, 200))
    batch = next(stream_transitions(mixture, 200, gamma=0.75, use_discount=False, seed=0))
    assert set(batch["discount"]) == {0, 0.75}


def geometric(row, last):
    law = {later: 0.5 ** (later - row) for later in range(row + 1, last)}
    return law | {last: 1 - sum(law.values())}


GOALS = {
    "current": lambda row, last: {row: 1},
    "future": lambda row, last: dict.fromkeys(range(row + 1, last + 1), 1 / (last - row)),
    "final": lambda row, last: {last: 1},
    "episode": lambda row, last: dict.fromkeys(range(1, last + 1), 1 / last),
}


@pytest.mark.parametrize(
    "goals, discount, n_step",
    [
        *(({name: 1}, None, 1) for name in (*GOALS, "random")),
        ({"future": 0.5, "current": 0.2, "random": 0.3}, 0.5, 3),
    ],
)
def test_goals_follow_their_exact_laws(data, goals, discount, n_step):
    lengths, law = (2, 1, 5), collections.Counter()
    fill(data, lengths)
    every = [e << 32 | row for e, n in enumerate(lengths) for row in range(n)]
    for e, row in [(e, row) for e, n in enumerate(lengths) for row in range(n - 1)]:
        for name, weight in goals.items():
            own = dict.fromkeys(every, 1 / len(every))
            if name != "random":
                ahead = geometric if name == "future" and discount else GOALS[name]
                own = {e << 32 | goal: p for goal, p in ahead(row, lengths[e] - 1).items()}
            for goal, chance in own.items():
                law[e << 32 | row, goal] += weight * chance / 5
    options = {"goals": goals, "goal_discount": discount, "n_step": n_step, "stack": n_step}
    batch = next(stream_transitions(data, 20_000, action="row", goal="obs", seed=0, **options))
    ids = batch["sample/goal_id"]
    pairs = zip(batch["sample/step_id"].tolist(), ids.tolist(), strict=True)
    assert follows(collections.Counter(pairs), law)
    assert np.array_equal(batch["goal"], values(ids >> 32, ids % 2**32)["obs"])


def test_a_goal_in_a_mixture_is_of_the_same_dataset(client):
    sources = [client.dataset(name) for name in "ab"]
    for number, source in enumerate(sources):
        source.add_episode(episode(number + 1, False))
    mixture = Mixture(dict.fromkeys(sources, 1))
    batch = next(stream_transitions(mixture, 300, goal=["episode", "row", "image"]))
    assert np.array_equal(batch["goal"]["episode"], batch["sample/source"] + 1)
    assert np.array_equal(batch["goal"]["row"], batch["sample/goal_id"] % 2**32)
    expected = values(batch["goal"]["episode"], batch["goal"]["row"])
    assert np.array_equal(batch["goal"]["image"], expected["image"])
    with pytest.raises(InvalidInput, match="no effect unless goal names"):
        stream_transitions(mixture, 4, goals={"final": 1})
    with pytest.raises(InvalidInput, match="'last'"):
        stream_transitions(mixture, 4, goal="obs", goals={"last": 1})


def test_another_field_can_be_the_reward(data):
    data.add_episode(episode(2, False))
    options = {"reward": "row", "map_reward": lambda rewards: rewards.clip(0, 5), "gamma": 1}
    batch = next(stream_transitions(data, 100, n_step=2, **options))
    row = batch["sample/step_id"]
    assert np.array_equal(batch["return"], (row + 1).clip(0, 5) + (row + 2).clip(0, 5) * (row < 10))
