"""DrQ-v2's and ExORL's folders: one .npz file for each episode, with dm_env's time steps."""

import re
from collections.abc import Iterator
from pathlib import Path

from .alignment import name_observations
from .columns import Table, require
from .containers.npz import open_npz
from .dreamer_npz import episode_of
from .episode import Episode, Naming, extras
from .job import Job
from .pixels import channels_last

# ExORL's published files have the word in place of the time.
NAME = re.compile(r"(\d{8}T\d{6}|episode)_\d+_\d+")


def read(files: list[Path], job: Job) -> Iterator[Episode]:
    for path in job.each(files):
        with job.skipping(path.name):
            observation, rest = split_observation(open_npz(path).columns)
            episode = episode_of(path, observation | rest, job)
            episode.specs |= extras(rest)
            if path.stem.startswith("episode_"):
                episode.naming = Naming.NUMBERED
            if not episode.columns["is_terminal"].true_rows().size:
                job.note(
                    "no discount is 0, so no row is terminal; DrQ-v2's wrapper erases terminals",
                    "episode",
                )
            yield episode


def split_observation(table: Table) -> tuple[Table, Table]:
    """The observation under its stored name, and the other arrays."""
    require(table, "observation", "action")
    rest = dict(table)
    observation = channels_last(rest.pop("observation"), usually_first=True)
    (name,) = name_observations({"": observation})
    return {name: observation}, rest
