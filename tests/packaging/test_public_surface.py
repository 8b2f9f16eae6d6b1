"""Whatever a release offered is still there. Never edit a file under surface/: add one."""

import re
from pathlib import Path

import pytest

from replaysvc_client import Dataset
from support.surface import python_names, surface

REQUIRES = re.compile(r"(.*) requires \((.*)\)$")
RELEASES = sorted((Path(__file__).parent / "surface").glob("*.txt"))


def gone(release, lines):
    """The release's lines that no longer hold. An argument may have become optional."""
    kept = {re.sub(r"( takes \w+)=.*", r"\1", line) for line in lines} | set(lines)
    required = {found[1]: found[2] for found in map(REQUIRES.match, lines) if found}
    return sorted(
        line
        for line in set(release.read_text().splitlines()) - kept
        if not ((was := REQUIRES.match(line)) and names(required.get(was[1], "?")) <= names(was[2]))
    )


def names(listed):
    return set(listed.replace(",", " ").split())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_is_gone(release):
    assert gone(release, surface()) == []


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
    assert any("Dataset.delete_episode" in line for line in gone(RELEASES[0], set(python_names())))
