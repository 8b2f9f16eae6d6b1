"""The folders of Crafter's recorder: one .npz file for each episode."""

import re
from collections.abc import Iterator
from pathlib import Path

from .columns import filled, join, require
from .containers.npz import open_npz
from .dreamer_npz import episode_of
from .episode import Episode, extras
from .job import Job

NAME = re.compile(r"\d{8}T\d{6}-ach\d+-len\d+")


def read(files: list[Path], job: Job) -> Iterator[Episode]:
    for path in job.each(files):
        with job.skipping(path.name):
            table = open_npz(path).columns
            require(table, "image", "action", "discount")
            # It is true at a death and at the time limit alike, which is what `is_last` says.
            table.pop("done", None)
            # The recorder fills row 0 with zeros, and a learner would take that discount for death.
            table["discount"] = join([filled(table["discount"], 1, 1), table["discount"].cut(1)])
            episode = episode_of(path, table, job)
            # The map, the inventory and the achievements are not what the player saw.
            episode.specs |= extras(table.keys() - {"image"})
            yield episode
