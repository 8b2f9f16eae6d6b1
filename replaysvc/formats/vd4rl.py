"""V-D4RL's 84-pixel files: dm_env's time steps end to end, cut into HDF5 shards."""

import re
from collections.abc import Iterator
from pathlib import Path

from .alignment import with_flags, zero_discounts
from .chains import Chain, Stretch
from .columns import require
from .containers.hdf5 import columns_of, open_hdf5
from .drqv2 import split_observation
from .episode import Episode, extras, source_tags
from .job import Job

_FIRST, _LAST = 0, 2


def read(files: list[Path], job: Job) -> Iterator[Episode]:
    for stretch in _stretches(files, job):
        origin = f"{stretch.file} from row {stretch.row}"
        with job.skipping(origin):
            observation, rest = split_observation(stretch.table(job))
            rows = rest.pop("step_type").rows
            columns = observation | rest | {"is_terminal": zero_discounts(rest, rows)}
            episode = Episode(
                f"row_{stretch.row}",
                origin,
                with_flags(columns, rows),
                tags=source_tags(stretch.file),
                specs=extras(rest),
            )
            yield episode if stretch.has_start else episode.starting_at(0)


def _stretches(files: list[Path], job: Job) -> Iterator[Stretch]:
    chain, previous = Chain(), None
    for path in job.each(files):
        if previous is None or not _follows(previous, path):
            yield from chain.finish()
        previous = None
        with job.skipping(path.name):
            table = columns_of(open_hdf5(path))
            require(table, "step_type", "observation", "action")
            firsts = table["step_type"].map(lambda kinds: kinds == _FIRST).true_rows()
            lasts = table["step_type"].map(lambda kinds: kinds == _LAST).true_rows()
            yield from job.each(list(chain.add(path.name, table, firsts, lasts)))
            previous = path
    yield from chain.finish()


def _follows(previous: Path, path: Path) -> bool:
    """False if the shards' numbers show that one between them is missing."""
    before, after = (re.findall(r"\d+", file.stem) for file in (previous, path))
    steps = (int(b) - int(a) for a, b in zip(before, after, strict=False) if int(a) != int(b))
    return next(steps, 1) == 1
