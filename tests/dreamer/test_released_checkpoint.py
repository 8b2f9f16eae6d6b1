"""A run that a release saved goes on as that release would have."""

import json

import pytest

from replaysvc.cli import main
from support.released import unpack


@pytest.mark.parametrize("name", ["checkpoint-1.tar.gz", "checkpoint-2.tar.gz"])
def test_it_resumes_with_the_same_losses(tmp_path, logs, name):
    """Each has pictures, vectors and stored states after 20 updates.

    The first has a dense GRU and Adam's moments, and the second a block GRU and LaProp's.
    """
    unpack(name, tmp_path)
    log = logs()
    options = [f"--store={tmp_path / 'store'}", f"--logdir={log.path}", "--device=cpu"]
    assert main(["train", *options, "--role=learner", "--updates=23"]) == 0
    expected = json.loads((tmp_path / "next-updates.json").read_text())
    assert [line["update"] for line in log.metrics()] == list(range(1, 24))
    for line, wanted in zip(log.metrics()[-3:], expected, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
