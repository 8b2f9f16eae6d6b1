"""The journal's records: each kind of change to a dataset, and the message that stores it.

To add a kind, subclass `Record`, give it a `feature`, list it in `RECORDS`, and handle it in
`Catalog.apply`. The manifest names the feature before the first such record is written, so that a
release which does not know the kind refuses the dataset instead of misreading it.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, TypedDict

import numpy as np

from replaysvc_core.arrays import Array, Columns
from replaysvc_core.codecs import PackedChunks
from replaysvc_core.errors import StorageError
from replaysvc_core.identity import RequestId
from replaysvc_core.info import Lifetime, StoredSettings
from replaysvc_core.messages import Json, Message
from replaysvc_core.ranges import matrix_row
from replaysvc_core.schema import Schema
from replaysvc_core.sharing import Sharing
from replaysvc_core.tags import Tags

# Arrays of references to a mutable field's values are named by this and the field.
REFERENCES = "values/"
_REPLACED = "was/"
LOGS = "logs/"
_LISTED_IDS = 100
# In place of a reference, for a value of a cache that has been overwritten where it was.
UNCHANGED = -1
ENDS_UNDRAWN = 2
# The feature of a dataset that has held one shard's part of a limiter.
SHARD_LIMITER = "shard-limiter"


class DamageReport(TypedDict):
    """A damaged file, by its path in the dataset's directory, and some episodes that it cost."""

    file: str
    problem: str
    episodes: list[str]


def damage_report(file: str, problem: str, episodes: Sequence[str] = ()) -> DamageReport:
    return DamageReport(file=file, problem=problem, episodes=list(episodes[:_LISTED_IDS]))


class Record(abc.ABC):
    """One change to a dataset. Its message's header keys tell which kind it is."""

    required_keys: ClassVar[set[str]]
    optional_keys: ClassVar[set[str]] = set()
    # What a manifest must list before this kind is written.
    feature: ClassVar[str | None] = None

    @property
    def features(self) -> frozenset[str]:
        """All that a release must support to replay this record."""
        return frozenset([self.feature] if self.feature else ())

    @abc.abstractmethod
    def to_message(self) -> Message: ...

    @classmethod
    @abc.abstractmethod
    def from_message(cls, message: Message) -> Record: ...


@dataclasses.dataclass
class Entries:
    """The stretches of new rows in one record, as columns.

    Entry i is `rows[i]` rows of one episode, from row `start[i]` of table number `table[i]`.
    Entries are in the order of their serials, and those of one episode follow each other.
    """

    # Its rows are the columns of whole numbers, which the properties name.
    matrix: Array
    # The sums of their rewards, and of each log field.
    score: Array
    logs: Columns
    # The ids of the episodes that start here, in order.
    ids: list[str]
    # By serial.
    tags: dict[int, Tags]
    # For each of `ids`, the step id after its predecessor's last row, or 0. None if all are 0.
    follows: Array | None = None
    # The serial of each of `ids`, if any of them starts past row 0.
    starts: Array | None = None

    serial = matrix_row(0)
    # The number, in the episode, of the first of the rows.
    offset = matrix_row(1)
    table = matrix_row(2)
    start = matrix_row(3)
    rows = matrix_row(4)
    # 1 if the episode ends with them; ENDS_UNDRAWN if its last row is never to be drawn.
    end = matrix_row(5)
    # Where the first and the last of them stood among the record's rows, as they were produced.
    first_tick = matrix_row(6)
    last_tick = matrix_row(7)

    def take(self, which: Array) -> Entries:
        """Some of the entries. The ids, tags and links stay as they are."""
        logs = {name: sums[which] for name, sums in self.logs.items()}
        matrix, score = self.matrix[:, which], self.score[which]
        return Entries(matrix, score, logs, self.ids, self.tags, self.follows, self.starts)

    @classmethod
    def ending(cls, serials: Array, rows: Array) -> Entries:
        """Entries that end episodes which have had this many rows."""
        entries = cls(np.zeros((8, len(rows)), np.int64), np.zeros(len(rows)), {}, [], {})
        entries.serial[:], entries.offset[:], entries.end[:] = serials, rows, 1
        return entries


@dataclasses.dataclass
class StoredTable:
    """Rows in the schema's types: small fields as arrays, and large ones as chunks."""

    rows: int
    columns: dict[str, Array | PackedChunks]
    # For each large field, the rows in one chunk.
    chunk_rows: dict[str, int]
    # For each mutable field that the rows came with, a reference to each one's value.
    references: Columns = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Append(Record):
    """New rows for any number of episodes, and the ends of episodes."""

    required_keys: ClassVar = {"time", "tables"}
    optional_keys: ClassVar = {"ids", "tags", "limited", "schema"}

    time: float
    tables: list[StoredTable]
    entries: Entries
    # Whether the steps earn credit with the limiter.
    limited: bool = True
    # The new schema, if the rows changed it.
    schema: Schema | None = None

    def to_message(self) -> Message:
        entries = self.entries
        message = Message(
            {"time": self.time, "tables": [], "ids": entries.ids},
            {"entries": entries.matrix, "scores": entries.score} | _prefixed(LOGS, entries.logs),
        )
        if entries.tags:
            message.header["tags"] = list(entries.tags.items())
        if entries.follows is not None:
            message.arrays["follows"] = entries.follows
        if entries.starts is not None:
            message.arrays["starts"] = entries.starts
        for number, table in enumerate(self.tables):
            small = [name for name in table.columns if name not in table.chunk_rows]
            about = {"rows": table.rows, "small": small, "chunk_rows": table.chunk_rows}
            message.header["tables"].append(about)
            for name, column in table.columns.items():
                if isinstance(column, PackedChunks):
                    message.arrays[f"{number}/chunks/{name}"] = column.data
                    message.arrays[f"{number}/sizes/{name}"] = column.sizes
                else:
                    message.arrays[f"{number}/rows/{name}"] = column
        for number, table in enumerate(self.tables):
            message.arrays |= _prefixed(f"{number}/{REFERENCES}", table.references)
        if not self.limited:
            message.header["limited"] = False
        if self.schema:
            message.header["schema"] = self.schema.to_json()
        return message

    @classmethod
    def from_message(cls, message: Message) -> Append:
        header, arrays, tables = message.header, message.arrays, []
        for number, about in enumerate(header["tables"]):
            references = _under(f"{number}/{REFERENCES}", arrays)
            table = StoredTable(about["rows"], {}, about["chunk_rows"], references)
            for name in about["small"]:
                table.columns[name] = arrays[f"{number}/rows/{name}"]
            for name in table.chunk_rows:
                table.columns[name] = PackedChunks(
                    arrays[f"{number}/chunks/{name}"], arrays[f"{number}/sizes/{name}"]
                )
            tables.append(table)
        sums, tags = (arrays["scores"], _under(LOGS, arrays)), dict(header.get("tags", ()))
        new = arrays.get("follows"), arrays.get("starts")
        entries = Entries(arrays["entries"], *sums, header["ids"], tags, *new)
        schema = Schema.from_json(header["schema"]) if "schema" in header else None
        return cls(header["time"], tables, entries, header.get("limited", True), schema)


def limiter_features(limiter: Json | None) -> frozenset[str]:
    return frozenset([SHARD_LIMITER] if limiter and "shards" in limiter else ())


@dataclasses.dataclass
class Configure(Record):
    """All of a dataset's settings after a change to some. `limiter` is None if there is none."""

    required_keys: ClassVar = {"settings", "schema"}
    optional_keys: ClassVar = {"limiter", "sharing", "lifetime"}

    settings: StoredSettings
    schema: Schema
    limiter: Json | None
    sharing: Sharing | None = None
    lifetime: Lifetime | None = None

    @property
    def features(self) -> frozenset[str]:
        return self.schema.features | limiter_features(self.limiter)

    def to_message(self) -> Message:
        settings, schema = dict(vars(self.settings)), self.schema.to_json()
        header = {"settings": settings, "schema": schema, "limiter": self.limiter}
        rest = {"sharing": self.sharing and self.sharing.to_json(), "lifetime": self.lifetime}
        return Message(header | {key: value for key, value in rest.items() if value})

    @classmethod
    def from_message(cls, message: Message) -> Configure:
        header = message.header
        return cls(
            StoredSettings(**header["settings"]),
            Schema.from_json(header["schema"]),
            header.get("limiter"),
            Sharing.from_json(header.get("sharing")),
            header.get("lifetime"),
        )


@dataclasses.dataclass
class UpdateSteps(Record):
    """A learner's new priorities, or references to its new values, one for each step id."""

    required_keys: ClassVar = {"update", "skipped"}

    step_id: Array
    priority: Array | None
    references: Columns
    # How many more steps the update named, which had been erased.
    skipped: int

    def to_message(self) -> Message:
        arrays = {"step_id": self.step_id}
        if self.priority is not None:
            arrays["priority"] = self.priority
        arrays |= _prefixed(REFERENCES, self.references)
        return Message({"update": True, "skipped": self.skipped}, arrays)

    @classmethod
    def from_message(cls, message: Message) -> UpdateSteps:
        arrays, skipped = message.arrays, message.header["skipped"]
        return cls(arrays["step_id"], arrays.get("priority"), _under(REFERENCES, arrays), skipped)


@dataclasses.dataclass
class MoveValues(Record):
    """A mutable field's values have moved to another file or, with `damage`, are lost.

    It applies only to steps that still have the old reference, so a newer value always wins.
    """

    required_keys: ClassVar = {"update"}
    optional_keys: ClassVar = {"damage"}

    field: str
    step_id: Array
    old: Array
    new: Array
    damage: DamageReport | None = None

    def to_message(self) -> Message:
        header = {"update": True, "damage": self.damage} if self.damage else {"update": True}
        references = {REFERENCES + self.field: self.new, _REPLACED + self.field: self.old}
        return Message(dict(header), {"step_id": self.step_id} | references)

    @classmethod
    def from_message(cls, message: Message) -> MoveValues:
        arrays = message.arrays
        ((field, old),) = _under(_REPLACED, arrays).items()
        return cls(
            field, arrays["step_id"], old, arrays[REFERENCES + field], message.header.get("damage")
        )


@dataclasses.dataclass
class Sampled(Record):
    """Rows that the limiter has let learners sample."""

    required_keys: ClassVar = {"sampled"}

    rows: int

    def to_message(self) -> Message:
        return Message({"sampled": self.rows})

    @classmethod
    def from_message(cls, message: Message) -> Sampled:
        return cls(message.header["sampled"])


@dataclasses.dataclass
class DeleteEpisodes(Record):
    """Episodes that a user has erased, by id."""

    required_keys: ClassVar = {"delete"}

    ids: list[str]

    def to_message(self) -> Message:
        return Message({"delete": self.ids})

    @classmethod
    def from_message(cls, message: Message) -> DeleteEpisodes:
        return cls(message.header["delete"])


@dataclasses.dataclass
class Trim(Record):
    """What the other shards mean for this one: rows to erase, and their greatest priority."""

    required_keys: ClassVar = {"trim"}

    # For each episode that loses rows, the step id that they stop before.
    stops: Array
    elsewhere: float

    def to_message(self) -> Message:
        return Message({"trim": self.elsewhere}, {"stops": self.stops})

    @classmethod
    def from_message(cls, message: Message) -> Trim:
        return cls(message.arrays["stops"], message.header["trim"])


@dataclasses.dataclass
class SetTags(Record):
    """New tags for episodes that are stored, by serial."""

    required_keys: ClassVar = {"set_tags"}

    tags: dict[int, Tags]

    def to_message(self) -> Message:
        return Message({"set_tags": list(self.tags.items())})

    @classmethod
    def from_message(cls, message: Message) -> SetTags:
        return cls(dict(message.header["set_tags"]))


@dataclasses.dataclass
class SetAside(Record):
    """Rows that leave the dataset because they, or rows beside them, are damaged."""

    required_keys: ClassVar = {"set_aside", "damage"}

    # Each episode's id, its serial, and its first row that stays.
    episodes: list[tuple[str, int, int]]
    damage: DamageReport

    def to_message(self) -> Message:
        return Message({"set_aside": self.episodes, "damage": self.damage})

    @classmethod
    def from_message(cls, message: Message) -> SetAside:
        return cls(message.header["set_aside"], message.header["damage"])


@dataclasses.dataclass
class ClearDamage(Record):
    """The damage that was reported has been repaired."""

    required_keys: ClassVar = {"clear_damage"}

    def to_message(self) -> Message:
        return Message({"clear_damage": True})

    @classmethod
    def from_message(cls, message: Message) -> ClearDamage:
        return cls()


@dataclasses.dataclass
class Answered(Record):
    """A request's answer, which shares a write to the journal with what the request changed."""

    required_keys: ClassVar = {"request", "answer"}

    request: RequestId
    answer: Json

    def to_message(self) -> Message:
        return Message({"request": self.request.to_text(), "answer": self.answer})

    @classmethod
    def from_message(cls, message: Message) -> Answered:
        return cls(RequestId.from_text(message.header["request"]), message.header["answer"])


RECORDS: list[type[Record]] = [
    Append,
    Configure,
    UpdateSteps,
    MoveValues,
    Sampled,
    DeleteEpisodes,
    Trim,
    SetTags,
    SetAside,
    ClearDamage,
    Answered,
]


def record_from_message(message: Message, journal: Path) -> Record:
    """Raises StorageError for a kind that this release does not know."""
    for kind in RECORDS:
        if kind.required_keys <= message.header.keys() <= kind.required_keys | kind.optional_keys:
            return kind.from_message(message)
    raise StorageError(
        f"{journal} holds a record with the keys {sorted(message.header)}, of a kind that this "
        "release does not know. Upgrade replaysvc"
    )


def _prefixed(prefix: str, arrays: Columns) -> Columns:
    return {prefix + name: array for name, array in arrays.items()}


def _under(prefix: str, arrays: Columns) -> Columns:
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}
