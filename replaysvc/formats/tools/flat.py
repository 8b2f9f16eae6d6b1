"""Files with all their episodes end to end: D4RL, OGBench and V-D4RL."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaysvc.formats.alignment import (
    Chain,
    Stretch,
    TransitionTable,
    name_observations,
    spans,
    subtree,
    under,
    with_final_row,
    with_flags,
    zero_discounts,
)
from replaysvc.formats.columns import (
    BLOCK_BYTES,
    Table,
    count_rows,
    cut_table,
    flag,
    join,
    require,
    rows_in,
)
from replaysvc.formats.containers.hdf5 import columns_of, open_hdf5
from replaysvc.formats.containers.npz import open_npz
from replaysvc.formats.episode import Episode, extras, source_tags
from replaysvc.formats.job import Job, mentions_action
from replaysvc.formats.tools.episode_npz import split_observation
from replaysvc_client._core.arrays import Array
from replaysvc_client.errors import InvalidInput

_OWN = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
# No task of D4RL has a longer time limit.
_LONGEST_LIMIT = 1000
# So many terminals in a row are no one-step episodes. AntMaze sets the flag while at the goal.
_SUSPECT_RUN = 5
_FIRST, _LAST = 0, 2


def read_d4rl(files: list[Path], job: Job) -> Iterator[Episode]:
    """D4RL's files: transitions end to end, in HDF5 or in an .npz file with the same arrays."""
    for path in job.each(files):
        with job.skipping(path.name):
            table = open_flat(path)
            require({name.split("/")[0]: None for name in table}, "observations", "actions")
            require(table, "terminals")
            rows = count_rows({n: c for n, c in table.items() if n.split("/")[0] in _OWN})
            # The policy's weights are saved here too, under `metadata`.
            table = {
                name: column
                for name, column in table.items()
                if column.rows == rows and not name.startswith("metadata/")
            }
            terminals = _terminals(table, job)
            for number, start, stop in spans(_ends(table, terminals, job), rows, job):
                at = np.searchsorted(terminals, stop - 1)
                terminal = at < len(terminals) and terminals[at] == stop - 1
                yield _episode(path, number, cut_table(table, start, stop), bool(terminal), job)


def open_flat(path: Path) -> Table:
    return open_npz(path).columns if path.suffix == ".npz" else columns_of(open_hdf5(path))


def _terminals(table: Table, job: Job) -> Array:
    rows = table["terminals"].true_rows()
    if job.options.done == "ignore":
        return rows[:0]
    gap = _SUSPECT_RUN - 1
    if job.options.done is None and (rows[gap:] - rows[:-gap] == gap).any():
        raise InvalidInput(
            "its terminals come in runs, so they may mean that a goal is reached, as in AntMaze: "
            "pass --done ignore if episodes go on through them, or --done terminal if not"
        )
    return rows


def _ends(table: Table, terminals: Array, job: Job) -> Array:
    """The numbers of the transitions that are their episodes' last."""
    ends, limit = terminals, job.options.time_limit
    if "timeouts" in table:
        ends = np.union1d(ends, table["timeouts"].true_rows())
    if subtree(table, "next_observations"):
        jumps = np.setdiff1d(_jumps(table), ends)
        job.note("observations jump where no flag is set, so an episode ends", "place", len(jumps))
        ends = np.union1d(ends, jumps)
    elif limit is None and "timeouts" not in table:
        if np.diff(ends, prepend=-1, append=table["terminals"].rows - 1).max() > _LONGEST_LIMIT:
            raise InvalidInput(
                "it has no timeouts, so nothing shows where a time limit ended an episode: "
                "pass --time-limit N with the task's limit in steps, or 0 if it had none"
            )
        job.note("there are no timeouts, so only terminals end episodes; see --time-limit")
    if limit:
        bounds = np.concatenate([[-1], ends, [table["terminals"].rows - 1]])
        long = np.flatnonzero(np.diff(bounds) > limit)
        cuts = [np.arange(bounds[n] + limit, bounds[n + 1], limit) for n in long]
        ends = np.unique(np.concatenate([ends, *cuts]))
    return ends


def _jumps(table: Table) -> Array:
    """The transitions whose next observation is not the one that the next transition starts at."""
    found = [np.zeros(0, np.int64)]
    observations = subtree(table, "observations")
    for name, reached in subtree(table, "next_observations").items():
        following, step = observations[name].cut(1), rows_in(BLOCK_BYTES, reached.row_bytes)
        for start in range(0, following.rows, step):
            seen = following.read(start, start + step)
            expected = reached.read(start, start + len(seen))
            differs = seen != expected
            if seen.dtype.kind == "f":
                differs = ~np.isclose(seen, expected, rtol=1e-6, atol=0, equal_nan=True)
            found.append(np.flatnonzero(differs.reshape(len(seen), -1).any(1)) + start)
    return np.concatenate(found)


def _episode(path: Path, number: int, table: Table, terminal: bool, job: Job) -> Episode:
    steps = table["terminals"].rows
    observations, reached = subtree(table, "observations"), subtree(table, "next_observations")
    others = {name: column for name, column in table.items() if name.split("/")[0] not in _OWN}
    outcomes = under("action", subtree(table, "actions")) | under(
        "reward", subtree(table, "rewards")
    )
    outcomes |= {
        name: column
        for name, column in others.items()
        if mentions_action(name) or job.options.is_action(name) or job.options.is_reward(name)
    }
    states = {name: column for name, column in others.items() if name not in outcomes}
    if reached:
        require(reached, *observations)
        observations = {n: join([c, reached[n].cut(steps - 1)]) for n, c in observations.items()}
        states = with_final_row(states)
    terminals = flag(steps, steps - 1 if terminal else -1)
    return Episode(
        f"episode_{number}",
        f"episode {number} of {path.name}",
        TransitionTable(name_observations(observations) | states, outcomes, terminals).align(job),
        tags=source_tags(path.name),
        specs=extras(others),
        spare=frozenset(others),
    )


def read_ogbench(files: list[Path], job: Job) -> Iterator[Episode]:
    """OGBench's files: whole trajectories end to end, in one .npz file."""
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
                steps = TransitionTable(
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


def read_vd4rl(files: list[Path], job: Job) -> Iterator[Episode]:
    """V-D4RL's 84-pixel files: dm_env's time steps end to end, cut into HDF5 shards."""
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
