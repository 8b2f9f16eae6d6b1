"""The programs in examples/ run, and print what they set out to show."""

import json
import re
import runpy

import pytest

from support.pages import ROOT


@pytest.fixture
def output(request, capsys):
    """What the example that the test is named after prints."""
    name = request.node.originalname.removeprefix("test_")
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


def numbers(pattern, text):
    return [int(number) for number in re.search(pattern, text).groups()]


def test_write_and_sample(output):
    assert output.splitlines() == [
        "1500 steps written, 1000 kept in 20 episodes",
        "action float32 (16, 64, 2)",
        "is_first bool (16, 64)",
        "position float32 (16, 64, 2)",
        "reward float32 (16, 64)",
    ]


def test_record_gymnasium(output):
    assert "fields: action is_first is_last is_terminal obs reward" in output
    episodes, score = numbers(r"(\d+) episodes; the best scored (\d+)", output)
    assert episodes > 4
    # CartPole pays 1 for each step, and an episode has one more row than steps.
    assert f"its observations: ({score + 1}, 4)" in output


def test_n_step_q_learning(output):
    assert output == "greedy policy: right right right right right\n"


def test_dqn_vector(output):
    first, last = numbers(r"(\d+) at first, (\d+) at last", output)
    assert last > 2 * first


def test_crafter_latents(output):
    frames, steps = numbers(r"(?s)encoded (\d+) frames.* (\d+) steps in 1 episode", output)
    assert frames == steps + 1 > 50
    losses = json.loads(output.splitlines()[-1])
    assert any("latent" in key for key in losses) and not any("image" in key for key in losses)


def test_prioritised_replay(output):
    uniform, priority = numbers(r"uniform: (\d+)%.*\npriority: (\d+)%", output)
    assert uniform < 15
    assert priority > 80
    rewarded, most = numbers(r"visits: (\d+) to a rewarded row, (\d+) to most", output)
    assert rewarded > 10 * most > 0


def test_every_example_has_a_test_and_is_in_the_index():
    index = (ROOT / "docs/index.md").read_text()
    examples = list((ROOT / "examples").glob("*.py"))
    assert examples
    for path in examples:
        assert f"test_{path.stem}" in globals()
        assert f"`{path.name}`" in index
