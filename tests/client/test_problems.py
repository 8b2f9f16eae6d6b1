"""Finding bad episodes."""

import itertools
import json
import threading

import numpy as np
import pytest

import replaysvc
from replaysvc.engine.read import reader, survey
from support.faults import PLANTED, plant, sound
from support.server import run_cli


def found(data):
    return sorted((p.episode, p.step, p.kind, p.field) for p in data.problems())


@pytest.mark.laws
def test_each_kind_of_fault_is_found_at_its_step_and_nothing_else(data):
    plant(data)
    assert found(data) == sorted((id, *finding[:3]) for id, finding in PLANTED.items())
    assert {p.episode: p.text for p in data.problems()}.items() >= {
        (id, finding[3]) for id, finding in PLANTED.items() if finding[3]
    }
    data.delete_episode("nan")
    assert "nan" not in {problem.episode for problem in data.problems()}


@pytest.mark.parametrize("codec", ["blosc", "jpeg", "video"])
def test_a_fault_that_arrives_in_pieces_is_found_whole_and_no_row_is_read_twice(
    tmp_path, monkeypatch, codec
):
    episodes, read, with_rows = [sound(seed, 80) for seed in range(2)], [], survey._with_rows
    episodes[0]["image"][16:64] = episodes[0]["image"][16]
    episodes[1]["state"][[41, 70], 2] = np.inf

    def counting(figures, field, values, is_set, rows, counts):
        read.append((rows >= figures["stop"].repeat(counts)).sum() * (len(field.shape) == 3))
        return with_rows(figures, field, values, is_set, rows, counts)

    monkeypatch.setattr(survey, "_with_rows", counting)
    with replaysvc.open(tmp_path) as client:
        fields = {"image": {"codec": codec, "dtype": "uint8"}} if codec != "blosc" else None
        data = client.dataset("d", fields=fields)
        with data.writer() as writer:
            for row in range(80):
                for env, episode in enumerate(episodes):
                    writer.add({name: column[row] for name, column in episode.items()}, env=env)
                if row % 11 == 0:
                    writer.flush()
                    data.problems()
                if row == 40:
                    # This seals the rows so far.
                    data.snapshot("half")
        texts = sorted((problem.step, problem.text) for problem in data.problems())
    steps = range(16, 25 if codec == "video" else 17)
    assert texts[0] in [(step, f"image froze for {64 - step} frames") for step in steps]
    assert texts[1:] == [(41, "state has NaN or infinity in 2 rows")]
    assert sum(read) == 160


def test_what_is_absent_or_meant_to_stay_raises_no_alarm(client):
    fields = {"wrist": {"dtype": "uint8", "shape": [16, 16, 3], "optional": True}}
    data = client.dataset("train", fields=fields)
    for seed in range(8):
        rows = sound(seed, 40)
        rows |= {"goal_image": rows["image"][[0] * 40], "task": np.full((40, 3), seed + 0.5)}
        rows |= {"wrist": rows["image"]} if seed % 2 else {}
        rows["reward"] = np.eye(40)[39] * 100 * (seed == 3) - 0.01
        rows["height"] = 1000 + rows["state"][:, 0]
        data.add_episode(rows, aligned="from")
    assert data.problems() == []


def test_a_finding_goes_with_its_row_and_a_later_one_takes_its_place(client):
    data, rows = client.dataset("train"), sound(0, 100)
    rows["state"][[10, 60]] = np.nan
    data.add_episode(rows, id="e")
    for budget, steps in ((100, [10]), (70, [60]), (20, [])):
        client.dataset("train", max_steps=budget, shrink=True)
        assert [problem.step for problem in data.problems()] == steps


@pytest.mark.laws
def test_an_answer_comes_though_rows_are_written_and_trimmed_at_each_request(client, monkeypatch):
    data, find = client.dataset("train", max_steps=30, erase="rows"), reader.find_problems
    row, calls = {"image": np.zeros((16, 16, 3), np.uint8)}, itertools.count()
    with data.writer() as writer:

        def beside_a_writer(*arguments):
            assert next(calls) < 30
            with turn:
                writer.add(row)
                writer.flush()
            return find(*arguments)

        turn = threading.Lock()
        for _ in range(40):
            writer.add(row)
        writer.flush()
        monkeypatch.setattr(reader, "find_problems", beside_a_writer)
        for _ in range(2):
            assert [problem.text for problem in data.problems()] == ["image is black throughout"]


def test_the_command_prints_them(tmp_path):
    with replaysvc.open(tmp_path) as client:
        plant(client.dataset("d"))
    show = "show", "--store", tmp_path, "--dataset", "d", "--problems"
    lines = [" ".join(line.split()) for line in run_cli(*show).stdout.splitlines()]
    assert lines[1] == "nan 7 state has NaN or infinity"
    assert lines[-1] == f"Found problems in {len(PLANTED)} of {len(PLANTED) + 12} episodes."
    (one,) = json.loads(run_cli(*show, "black", "--json").stdout)
    assert (one["episode"], one["step"], one["kind"]) == ("black", 12, "black")


@pytest.mark.parametrize("name", ["atari", "crafter", "dmc", "proprio"])
def test_real_recordings_raise_no_alarm_until_a_fault_is_planted(tmp_path, reference, name):
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("d")
        for path in sorted((reference / "recordings" / name).glob("*.npz")):
            data.add_episode(rows := dict(np.load(path)))
        assert data.problems() == []
        rows["action"][:] = rows["action"][5]
        data.add_episode(rows, id="stuck")
        assert found(data) == [("stuck", 1, "constant", "action")]
