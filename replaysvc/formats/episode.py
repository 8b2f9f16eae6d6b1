"""An episode on its way in or out, aligned as the store's rows are."""

import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

from replaysvc.formats.columns import Column, Table, cut_table, filled, flag, in_memory, join
from replaysvc.formats.job import blame
from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.checks import check_name
from replaysvc_client._core.schema import guess_role
from replaysvc_client._core.tags import Tags, check_tags

# What is read, sent or written at one time. A longer episode goes in parts.
PART_BYTES = 16 << 20
# The name under which an export keeps what its format has no place for.
MARK = "replaysvc"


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

    @property
    def rows(self) -> int:
        return self.columns["is_first"].rows

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.columns.values())

    def read(self, start: int, stop: int) -> Columns:
        with blame(self.origin):
            return {name: column.read(start, stop) for name, column in self.columns.items()}

    def holding(self, rows: int) -> "Episode":
        """The same with its first rows in memory, so that reading those twice costs nothing."""
        columns = {name: in_memory(array) for name, array in self.read(0, rows).items()}
        if rows < self.rows:
            columns = {name: join([columns[name], c.cut(rows)]) for name, c in self.columns.items()}
        return dataclasses.replace(self, columns=columns)

    def starting_at(self, row: int) -> "Episode":
        """The rows from `row` on, as an episode whose first observation nothing led to."""
        columns = cut_table(self.columns, row)
        for name, column in columns.items():
            role = self.specs.get(name, {}).get("role") or guess_role(name)
            if role == "action" or name == "reward":
                columns[name] = join([filled(column, 1), column.cut(1)])
        columns["is_first"] = flag(self.rows - row, 0)
        return dataclasses.replace(self, columns=columns)


def extras(names: Mapping[str, Column] | set[str], **more: Any) -> dict[str, dict[str, Any]]:
    """Specs for fields that a world model should not take for observations."""
    return {name: {"role": "extra", **more} for name in names if guess_role(name) == "observation"}


def source_tags(source: str, **more: object) -> dict[str, Any]:
    """Tags from a file's own words, cut to what the store takes."""
    tags = {"source": source} | {key: value for key, value in more.items() if value is not None}
    return {
        key: " ".join("".join(c if c.isprintable() else " " for c in value).split())[:256]
        if isinstance(value, str)
        else value
        for key, value in tags.items()
    }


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
