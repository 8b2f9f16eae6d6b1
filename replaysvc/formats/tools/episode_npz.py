"""Folders with one .npz file for each episode: Dreamer's, Crafter's, DrQ-v2's and our export."""

import hashlib
import json
import re
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

from replaysvc.formats.alignment import as_flags, name_observations, with_flags, zero_discounts
from replaysvc.formats.columns import Table, channels_last, count_rows, filled, join, require
from replaysvc.formats.containers.npz import open_npz, write_member
from replaysvc.formats.episode import MARK, Episode, Naming, extras, label, restore
from replaysvc.formats.exporting import Outgoing
from replaysvc.formats.job import Job
from replaysvc_client._core.schema import guess_role
from replaysvc_client.errors import InvalidInput

_PREFIX = f"{MARK} ".encode()
_MAX_COMMENT_BYTES = 0xFFFF
_RANDOM_NAME = re.compile(r"\d{8}T\d{6}-[0-9a-f]{32}-\d+")
CRAFTER_NAME = re.compile(r"\d{8}T\d{6}-ach\d+-len\d+")
# ExORL's published files have the word in place of the time.
DRQV2_NAME = re.compile(r"(\d{8}T\d{6}|episode)_\d+_\d+")


def read_dreamer(files: list[Path], job: Job) -> Iterator[Episode]:
    """The folders of dreamerv3-torch and DreamerV2: one .npz file for each episode."""
    for path in job.each(files):
        with job.skipping(path.name):
            archive = open_npz(path)
            if archive.comment.startswith(_PREFIX):
                specs = {name: json.loads(text) for name, text in archive.comments.items() if text}
                columns = {name: archive.columns[name] for name in specs}
                count_rows(columns)
                text = archive.comment.removeprefix(_PREFIX).decode()
                yield restore(text, path.name, columns, specs)
            else:
                yield episode_of(path, archive.columns, job)


def episode_of(path: Path, table: Table, job: Job) -> Episode:
    """A file that has the rows of one episode as they are stored, but perhaps not its flags."""
    # The number in a file's name counts rows in one tool and steps in another, so it is not used.
    counted = {
        name: column
        for name, column in table.items()
        if column.dtype.kind in "biuf"
        and guess_role(name) != "log"
        and (job.options.picks(name) or guess_role(name) != "observation")
    }
    rows = count_rows(counted or table)
    if not rows:
        raise InvalidInput("it holds no rows")
    if "is_first" in table and (starts := table["is_first"].cut(1).true_rows()).size:
        raise InvalidInput(f"field 'is_first' is true at row {starts[0] + 1}, inside the episode")
    columns = {}
    for name, column in table.items():
        if column.rows != rows and guess_role(name) == "log":
            job.note(f"{name!r} was left out where only some steps logged it", "episode")
        else:
            columns[name] = channels_last(column)
    columns.setdefault("is_terminal", zero_discounts(table, rows))
    columns = with_flags(columns, rows)
    if "is_last" in table:
        columns["is_last"] = as_flags(table["is_last"])
    naming = Naming.UNIQUE if _RANDOM_NAME.fullmatch(path.stem) else Naming.CHOSEN
    # It is written for some episodes and not for others.
    return Episode(path.stem, path.name, columns, naming, specs={"logprob": {"optional": True}})


def write(outgoing: Outgoing, folder: Path) -> None:
    """Ids, tags and the schema go in zip comments: to loaders, every array is a field."""
    started = 0.0
    for number, (summary, episode) in enumerate(outgoing):
        # Loaders order the files by name, and take the last part for the number of rows.
        started = max(started, summary.started)
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(started))
        digest = hashlib.sha256(episode.name.encode()).hexdigest()[:12]
        comment = _PREFIX + label(episode).encode()
        if len(comment) > _MAX_COMMENT_BYTES:
            outgoing.job.note("tags that take over 64 kB were left out", "episode")
            episode.tags = None
            comment = _PREFIX + label(episode).encode()
        path = folder / f"{stamp}-{number:09d}_{digest}-{episode.rows}.npz"
        with zipfile.ZipFile(path, "x") as file:
            file.comment = comment
            for name, column in episode.columns.items():
                write_member(file, name, column, json.dumps(outgoing.specs[name]).encode())
            if "is_terminal" not in episode.columns:
                # dreamerv3-torch needs it. With no comment, it is not imported again.
                write_member(
                    file, "is_terminal", zero_discounts(episode.columns, episode.rows), b""
                )


def read_crafter(files: list[Path], job: Job) -> Iterator[Episode]:
    """The folders of Crafter's recorder: one .npz file for each episode."""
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


def read_drqv2(files: list[Path], job: Job) -> Iterator[Episode]:
    """DrQ-v2's and ExORL's folders: one .npz file for each episode, with dm_env's time steps."""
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
