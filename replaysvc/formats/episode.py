"""An episode on its way in or out, aligned as the store's rows are."""

import dataclasses
import enum
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc.formats.columns import Column, Table, cut_table, filled, flag, join
from replaysvc.formats.job import Job, blame
from replaysvc_core.arrays import Columns
from replaysvc_core.checks import check_name
from replaysvc_core.fields.names import SET, SIZE, guess_role, is_reward
from replaysvc_core.fields.video import VIDEO, to_packed
from replaysvc_core.tags import MAX_TAG_LENGTH, Tags, check_tags

# What is read, sent or written at one time. A longer episode goes in parts.
PART_BYTES = 16 << 20
# The name under which an export keeps what its format has no place for.
MARK = "replaysvc"
# In LeRobot, this and a feature's key name the flags that say which frames have a value for it.
SET_KEY = "is_set."


class Naming(enum.Enum):
    """How far an episode's name tells it from those of other sources."""

    UNIQUE = "it holds a random part"
    CHOSEN = "it serves as the id unless other rows have taken that"
    NUMBERED = "every source has the same names, so the id needs a digest"


@dataclasses.dataclass
class Episode:
    """An episode's columns, with its name, its tags, and where it came from for messages."""

    name: str
    # Where it is, for messages.
    origin: str
    # Always with `is_first`.
    columns: Table
    naming: Naming = Naming.NUMBERED
    tags: Tags | None = None
    # What inference would get wrong about a field: its role, classes or that it is optional.
    specs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    # Fields that are imported only when asked for.
    spare: frozenset[str] = frozenset()
    # Its chain, and a number that is one more than that of the episode which it follows there.
    place: tuple[object, int] | None = None
    # Whether its last row was added to hold the source's last step, and so lacks observations.
    repeats_last: bool = False
    # Its id is made from these in place of its columns of the same names. They do not depend on
    # the flags, so that a source which is read again in another way is refused and not doubled.
    former: Table = dataclasses.field(default_factory=dict)
    # The pictures that are read as the JPEG files or the clips which the source has.
    as_files: frozenset[str] = frozenset()
    # Which rows have a value, for the fields that some lack. Until the fields are picked, these
    # are among the columns, as `sample/set/FIELD`.
    present: Table = dataclasses.field(default_factory=dict)
    # Likewise, as `sample/size/FIELD`, the lengths of the rows of fields that come padded.
    sizes: Table = dataclasses.field(default_factory=dict)
    # Fields that a dataset goes without if it has rows that lack them, unless they are asked for.
    incidental: frozenset[str] = frozenset()
    # The rows at which it goes on in another file, with the name that it has without those before.
    seams: dict[int, str] = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.columns["is_first"].rows

    @property
    def row_bytes(self) -> int:
        return sum(self.to_read(name).row_bytes for name in self.columns)

    def read(self, start: int, stop: int) -> Columns:
        with blame(self.origin):
            columns = {name: self.to_read(name) for name in self.columns}
            columns |= {SET + name: flags for name, flags in self.present.items()}
            columns |= {SIZE + name: sizes for name, sizes in self.sizes.items()}
            rows = {name: column.read(start, stop) for name, column in columns.items()}
        clips = (name for name in self.as_files if self.columns[name].codec == VIDEO)
        return rows | {name: to_packed(rows[name]) for name in clips}

    def lacking_within(self) -> set[str]:
        """The fields that a row other than the first and the last lacks."""
        with blame(self.origin):
            inner = {name: flags.read(0, self.rows)[1:-1] for name, flags in self.present.items()}
        return {name for name, flags in inner.items() if not flags.all()}

    def holding(self, rows: int) -> "Episode":
        """The same with its first rows in memory, so that reading those twice costs nothing."""
        with blame(self.origin):
            held = {name: self.to_read(name).holding(rows) for name in self.columns}
            present, sizes = (
                {n: c.holding(rows) for n, c in t.items()} for t in (self.present, self.sizes)
            )
        held |= {n: dataclasses.replace(self.columns[n], files=held[n]) for n in self.as_files}
        return dataclasses.replace(self, columns=held, present=present, sizes=sizes)

    def starting_at(self, row: int) -> "Episode":
        """The rows from `row` on, as an episode whose first observation nothing led to."""
        columns = cut_table(self.columns, row)
        for name, column in columns.items():
            if self.role_of(name) == "action" or is_reward(name):
                columns[name] = join([filled(column, 1), column.cut(1)])
        columns["is_first"] = flag(self.rows - row, 0)
        return dataclasses.replace(
            self,
            columns=columns,
            former={},
            present=cut_table(self.present, row),
            sizes=cut_table(self.sizes, row),
            seams={at - row: name for at, name in self.seams.items() if at > row},
        )

    def piece(self, name: str, start: int, stop: int) -> "Episode":
        """As some of its rows are read where the files of the others are missing."""
        rest = self.starting_at(start) if start else self
        columns = cut_table(rest.columns, 0, stop - start)
        return dataclasses.replace(rest, name=name, columns=columns, former={})

    def role_of(self, name: str) -> str:
        return self.specs.get(name, {}).get("role") or guess_role(name)

    def to_read(self, name: str) -> Column:
        column = self.columns[name]
        return column.files if column.files and name in self.as_files else column


def extras(names: Mapping[str, Column] | set[str], **more: Any) -> dict[str, dict[str, Any]]:
    """Specs for fields that a world model should not take for observations."""
    return {name: {"role": "extra", **more} for name in names if guess_role(name) == "observation"}


def source_tags(source: str, job: Job, /, **more: object) -> dict[str, Any]:
    """Tags from a file's own words and numbers, cut to what the store takes."""
    tags: dict[str, Any] = {}
    for key, value in {"source": source, **more}.items():
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, str):
            text = " ".join("".join(c if c.isprintable() else " " for c in value).split())
            tags[key] = text[:MAX_TAG_LENGTH]
            if len(text) > MAX_TAG_LENGTH:
                job.note(
                    f"the tag {key!r} has only the first {MAX_TAG_LENGTH} characters", "episode"
                )
        elif isinstance(value, (int, float)) and math.isfinite(value):
            tags[key] = value
    return tags


def label(episode: Episode) -> str:
    """An exported episode's id and tags, as `restore` takes them."""
    return json.dumps({"id": episode.name, "tags": episode.tags or []}, ensure_ascii=False)


def restore(text: str, origin: str, columns: Table, specs: Mapping[str, Any]) -> Episode:
    """An episode that `replaysvc export` wrote, with nothing guessed and nothing added."""
    about = json.loads(text)
    name, tags = check_name(about["id"], "an episode's id"), check_tags(about["tags"])
    rows = next(iter(columns.values())).rows
    columns = columns | {"is_first": flag(rows, 0)}
    return Episode(name, origin, columns, Naming.CHOSEN, tags or None, dict(specs))
