"""OGBench's files: whole trajectories end to end, in one .npz file."""

from collections.abc import Iterator
from pathlib import Path

from .alignment import Transitions, name_observations, spans
from .columns import count_rows, cut_table, require
from .d4rl import open_flat
from .episode import Episode, extras, source_tags
from .job import Job


def read(files: list[Path], job: Job) -> Iterator[Episode]:
    for path in job.each(files):
        with job.skipping(path.name):
            table = open_flat(path)
            require(table, "observations", "actions", "terminals")
            rows = count_rows(table)
            # They mark the row of the final observation, whatever ended the trajectory.
            ends = table.pop("terminals").true_rows()
            observations = name_observations({"": table.pop("observations")})
            outcomes = {
                name[:-1]: table.pop(name) for name in ("actions", "rewards") if name in table
            }
            for number, start, stop in spans(ends, rows, job):
                # The action beside the final observation was never taken.
                steps = Transitions(
                    cut_table(observations | table, start, stop),
                    cut_table(outcomes, start, stop - 1),
                )
                yield Episode(
                    f"episode_{number}",
                    f"episode {number} of {path.name}",
                    steps.align(job),
                    tags=source_tags(path.name),
                    specs=extras(table),
                )
