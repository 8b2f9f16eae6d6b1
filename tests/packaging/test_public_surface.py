"""Whatever a release offered is still there. Never edit a file under surface/: add one."""

from pathlib import Path

import pytest

from replaysvc_client import Dataset
from support.surface import python_names, surface

RELEASES = sorted((Path(__file__).parent / "surface").glob("*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_is_gone(release):
    assert sorted(set(release.read_text().splitlines()) - surface()) == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda self, episode: None,
        lambda self, episode_id, force: None,
        lambda self, *, episode_id: None,
    ],
    ids=["renamed argument", "new required argument", "no longer positional"],
)
def test_a_broken_signature_is_noticed(monkeypatch, changed):
    monkeypatch.setattr(Dataset, "delete_episode", changed)
    gone = set(RELEASES[0].read_text().splitlines()) - set(python_names())
    assert any("Dataset.delete_episode" in line for line in gone)
