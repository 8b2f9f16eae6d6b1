"""A dataset's fields: how they are added and inferred, and how rows are made to fit them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from replaysvc_core.arrays import DTYPES, Array, Columns
from replaysvc_core.checks import brief
from replaysvc_core.codecs import PackedChunks, codec_features
from replaysvc_core.errors import Conflict, SchemaError
from replaysvc_core.fields import (
    Field,
    awaits_value,
    checked_declaration,
    describe,
    field_to_json,
    parse_field,
    restated,
    unexpected_bytes,
)
from replaysvc_core.fields.names import (
    FLAGS,
    SET,
    SIZE,
    guess_role,
    is_named,
    is_outcome,
    is_reward,
)
from replaysvc_core.fields.numbers import not_rectangular
from replaysvc_core.strings import TEXT, is_arrays, is_bytes, size_of

# Fields that some sources have and others lack. Any row may be the first to bring one.
_ADDED_ANY_TIME = ("is_last", "is_terminal", "reward", "logprob")
_TIME = re.compile(r"(^|[\W_])(time|(time)?stamps?)($|[\W_])", re.IGNORECASE)
# From here on float32 lacks some whole numbers.
_FLOAT32_WHOLE = 2**24
_FLOAT32_ERROR = 1e-3
# The type of `is_first`, and of the flags under `sample/set/`.
FLAG = Field(DTYPES["bool"], (), "extra")


@dataclasses.dataclass
class Table:
    """Rows that have the same fields, as columns.

    A field that is not here is absent in all rows, and `sample/set/FIELD` marks it absent in some.
    """

    rows: int
    columns: Columns
    # For columns made from plain numbers: the dtype to infer, if the schema has none yet.
    untyped: dict[str, str] = dataclasses.field(default_factory=dict)
    # Large columns as they arrived, compressed, so that the store need not compress them again.
    chunks: dict[str, PackedChunks] = dataclasses.field(default_factory=dict)

    def take(self, rows: Array) -> Table:
        """A copy of the rows with these numbers."""
        columns = {name: column.take(rows, axis=0) for name, column in self.columns.items()}
        return Table(len(rows), columns, self.untyped)

    @property
    def nbytes(self) -> int:
        return sum(map(size_of, self.columns.values()))

    @property
    def layout(self) -> Hashable:
        """The same for tables that `joined` can take."""
        columns = [(name, c.dtype, c.shape[1:]) for name, c in self.columns.items()]
        return *columns, *self.untyped.items()

    @classmethod
    def joined(cls, tables: Sequence[Table]) -> Table:
        if len(tables) == 1:
            return tables[0]
        columns = {
            name: np.concatenate([t.columns[name] for t in tables]) for name in tables[0].columns
        }
        return cls(sum(table.rows for table in tables), columns, tables[0].untyped)

    def only(self, names: Collection[str]) -> Table:
        """The same rows, with those of their fields that are named."""
        columns = {name: column for name, column in self.columns.items() if name in names}
        return Table(self.rows, columns, {n: t for n, t in self.untyped.items() if n in names})

    def with_columns(self, columns: Columns) -> Table:
        """The same rows, with these columns in place of those of their names."""
        chunks = {name: sent for name, sent in self.chunks.items() if name not in columns}
        return Table(self.rows, self.columns | columns, self.untyped, chunks) if columns else self

    def beside(self, other: Table) -> Table:
        """The same rows, with another table's fields as well."""
        return Table(self.rows, self.columns | other.columns, self.untyped | other.untyped)


@dataclasses.dataclass(frozen=True)
class Schema:
    """A dataset's fields, and the rules by which rows add to them and are converted to them.

    Immutable: a method that changes nothing returns the same object.
    """

    fields: dict[str, Field] = dataclasses.field(default_factory=lambda: {"is_first": FLAG})
    precision: int | None = None
    # True until some episode has two rows. Until then new fields are inferred.
    provisional: bool = True
    declared: frozenset[str] = frozenset()
    # Inferred from nothing but zeros in row 0, so a later row may still give the real type.
    blank: frozenset[str] = frozenset()
    # The names of all fields that have ever been dropped. A shard loses no other to a new schema.
    dropped: frozenset[str] = frozenset()
    # Declarations that become fields with their first values, which give the dtype or the shape.
    awaited: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @cached_property
    def fixed(self) -> dict[str, Field]:
        """The fields that segments hold."""
        return {name: field for name, field in self.fields.items() if not field.mutable}

    @cached_property
    def mutable(self) -> dict[str, Field]:
        return {name: field for name, field in self.fields.items() if field.mutable}

    @cached_property
    def set_flags(self) -> dict[str, Field]:
        """`sample/set/FIELD` for each fixed field. `is_last` and its like are never absent."""
        return {SET + name: FLAG for name in self.fixed if name not in FLAGS}

    @cached_property
    def flagged(self) -> frozenset[str]:
        """The fields whose `sample/set/` flags come with them unasked."""
        return frozenset(
            name
            for name, field in self.fields.items()
            if field.mutable
            or field.derived
            or (field.optional and name in self.declared - {*FLAGS} and field.role != "log")
        )

    @property
    def implied(self) -> list[str]:
        """The optional fields that no user has declared. A copy of the schema keeps them so."""
        return [name for name, f in self.fields.items() if f.optional and name not in self.declared]

    def expanded(self, names: Iterable[str]) -> list[str]:
        """A name that is no field's stands for the fields under it, if there are any."""
        found: list[str] = []
        for given in names:
            # A field's sizes come with it.
            name = base if (base := given.removeprefix(SIZE)) in self.ragged else given
            under = [] if name in self.fields else [n for n in self.fields if is_named(n, [name])]
            found += under or [name]
        return list(dict.fromkeys(found))

    def with_set_flags(self, names: Iterable[str]) -> list[str]:
        """These names, and then the flags that come with them."""
        given = self.expanded(names)
        return list(dict.fromkeys([*given, *(SET + n for n in given if n in self.flagged)]))

    @cached_property
    def packed(self) -> dict[str, Field]:
        """The fields whose values are packed on their way in, such as pictures into JPEG."""
        return {name: field for name, field in self.fields.items() if field.kind.is_packed}

    @cached_property
    def per_episode(self) -> dict[str, Field]:
        return {name: field for name, field in self.fields.items() if field.per == "episode"}

    @cached_property
    def episode_declarations(self) -> dict[str, dict[str, Any]]:
        """Of the fields that are per episode, and of the awaited ones that will be."""
        awaited = {n: spec for n, spec in self.awaited.items() if spec.get("per") == "episode"}
        return awaited | {name: field_to_json(field) for name, field in self.per_episode.items()}

    @cached_property
    def ragged(self) -> frozenset[str]:
        return frozenset(name for name, field in self.fields.items() if field.is_ragged)

    @cached_property
    def rewards(self) -> list[str]:
        """The fields whose sum is an episode's score: `reward`, or else its parts."""
        if "reward" in self.fields:
            return ["reward"]
        fixed = self.fixed.items()
        return [n for n, f in fixed if is_reward(n) and f.role == "extra" and not f.derived]

    @cached_property
    def features(self) -> frozenset[str]:
        """What a release must support to read rows of this schema."""
        return codec_features(field.codec for field in self.fields.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "fields": {name: field_to_json(field) for name, field in self.fields.items()},
            "precision": self.precision,
            "provisional": self.provisional,
            "declared": sorted(self.declared),
            "blank": sorted(self.blank),
            **({"dropped": sorted(self.dropped)} if self.dropped else {}),
            **({"awaited": self.awaited} if self.awaited else {}),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Schema:
        fields = {name: parse_field(name, spec) for name, spec in data["fields"].items()}
        declared, blank = frozenset(data["declared"]), frozenset(data["blank"])
        dropped = frozenset(data.get("dropped", ()))
        awaited = {n: checked_declaration(n, spec) for n, spec in data.get("awaited", {}).items()}
        precision, provisional = data["precision"], data["provisional"]
        return cls(fields, precision, provisional, declared, blank, dropped, awaited)

    def declare(
        self, specs: Mapping[str, Any], *, empty: bool, implied: Collection[str] = ()
    ) -> Schema:
        """Add declared fields. Unless the dataset is `empty`, stored rows must stay valid.

        Those in `implied` count as inferred, since a tool has declared them and no user has.
        """
        fields, awaited = dict(self.fields), dict(self.awaited)
        for name, given in specs.items():
            spec, old = awaited.pop(name, {}) | checked_declaration(name, given), fields.get(name)
            if awaits_value(spec) and old is not None:
                spec = {"dtype": old.dtype_name, "shape": old.shape} | spec
            new = parse_field(name, {"dtype": "float32"} | spec)
            if name == "is_first":
                if new.dtype != FLAG.dtype:
                    raise SchemaError(f"field 'is_first' is always bool, not {new.dtype}")
                continue
            if old is None and not (new.optional or self.provisional):
                raise Conflict(
                    f"field {brief(name)} is new, and the stored rows lack it: "
                    "declare it with optional=True"
                )
            if awaits_value(spec):
                awaited[name] = spec
                continue
            if old is not None and old.lacks_shape:
                old = dataclasses.replace(old, shape=new.shape)
            elif old is not None and new.lacks_shape:
                new = dataclasses.replace(new, shape=old.shape)
            if old is not None and (old.dtype, old.shape) == (new.dtype, new.shape):
                new = new if isinstance(given, Field) else restated(name, old, spec)
            elif old is not None and not empty:
                raise Conflict(
                    f"field {brief(name)} is stored as {describe(old.dtype, old.shape)} and "
                    f"cannot become {describe(new.dtype, new.shape)}: use another dataset"
                )
            for key in ("mutable", "durable") if old is not None and not empty else ():
                if (was := getattr(old, key)) != getattr(new, key):
                    raise Conflict(
                        f"field {brief(name)} is stored as {'' if was else 'not '}{key}, "
                        "which cannot change: use another name"
                    )
            if old is not None and not empty and old.optional and not new.optional:
                # Stored rows may lack it.
                new = dataclasses.replace(new, optional=True)
            for key in ("codec", "quality", "per") if old is not None and not empty else ():
                if (was := getattr(old, key)) != getattr(new, key):
                    raise Conflict(
                        f"field {brief(name)} is stored with the {key} {was!r}, which cannot "
                        "change: use another name"
                    )
            fields[name] = new
        names = frozenset(specs) - {"is_first", *awaited}
        declared, blank = self.declared | names.difference(implied), self.blank - names
        return self._with(fields=fields, declared=declared, blank=blank, awaited=awaited)

    def without(self, names: Collection[str]) -> Schema:
        """Names that it lacks are passed over."""
        for name in {"is_first", *self.rewards} & {*names}:
            raise SchemaError(
                f"field {brief(name)} cannot be dropped, as episodes and their scores rest on it: "
                "copy_to can leave it out or replace it"
            )
        fields = {name: field for name, field in self.fields.items() if name not in names}
        declared, blank = self.declared.difference(names), self.blank.difference(names)
        dropped = self.dropped | (self.fields.keys() - fields.keys())
        awaited = {name: spec for name, spec in self.awaited.items() if name not in names}
        return self._with(
            fields=fields, declared=declared, blank=blank, dropped=dropped, awaited=awaited
        )

    def with_precision(self, precision: int | None) -> Schema:
        for name, field in self.fields.items():
            if name not in self.declared and narrowed(field.dtype, precision) != field.dtype:
                raise Conflict(
                    f"precision {precision} cannot apply: field {brief(name)} is already stored "
                    f"as {field.dtype}"
                )
        return self._with(precision=precision)

    def absorb(self, tables: Iterable[tuple[Table, bool]]) -> Schema:
        """The schema after these tables, each paired with whether it has rows past row 0."""
        schema = self
        for table, past_first_row in sorted(tables, key=lambda pair: pair[1]):
            known = table.columns.keys() <= schema.fields.keys()
            if (
                schema.provisional
                or not known
                or any(f.lacks_shape for f in schema.packed.values())
            ):
                schema = schema._absorb(table, past_first_row)
        return schema

    def conform(self, table: Table, past_first_row: bool) -> Columns:
        """The table's columns in the schema's types, with the flags of those that some rows lack.

        Values that came packed stay packed, and the others are not packed yet.
        """
        columns = {}
        for name, field in self.fields.items():
            column = table.columns.get(name)
            if column is None:
                if name == "discount" and field.storage == "memory" and not past_first_row:
                    columns[name] = np.ones((table.rows, *field.shape), field.dtype)
                elif name in ("is_first", "is_last", *self.per_episode):
                    continue
                elif past_first_row and not field.optional:
                    columns[name] = _derived(name, field, table)
                continue
            try:
                columns[name] = field.kind.conform(name, field, column)
            except SchemaError:
                if past_first_row or not _is_no_action(column, field):
                    raise
        for name in [name for name in table.columns if name.startswith(SET)]:
            flags = FLAG.kind.conform(name, FLAG, table.columns[name])
            if name.removeprefix(SET) in columns.keys() - {*FLAGS} and not flags.all():
                columns[name] = flags
        return columns

    def to_pack(self, table: Table) -> dict[str, Field]:
        """The fields whose columns can be packed. Any that do not fit stay as they are."""
        return {
            name: field
            for name, field in self.packed.items()
            if (column := table.columns.get(name)) is not None
            and (column.dtype, column.shape[1:]) == (field.dtype, field.shape)
            and field.kind.can_pack(column)
        }

    def pack(self, table: Table) -> Table:
        """Rows of one episode, with the values packed that can be."""
        fields = self.to_pack(table).items()
        return table.with_columns({n: f.kind.packer(f)(table.columns[n]) for n, f in fields})

    def cut(self, table: Table, start: int, stop: int) -> Table:
        """Some of a table's rows, with packed values that stand without the others."""
        columns = {name: column[start:stop] for name, column in table.columns.items()}
        for name in filter(lambda name: is_bytes(columns[name]), self.packed.keys() & columns):
            columns[name] = self.packed[name].kind.take(table.columns[name], np.arange(start, stop))
        return Table(stop - start, columns, table.untyped)

    def without_filler(self, table: Table, firsts: Array | slice) -> Table:
        """The table with no NaN for the action, reward or logs of these rows, which are rows 0.

        Some trainers mark in that way that no step led there. They become what a field that is
        left out reads as.
        """
        cleared = {}
        for name, column in table.columns.items():
            if column.dtype.kind == "f" and np.isnan(fillers := column[firsts]).any():
                role = self.role_of(name)
                if role == "log" or is_outcome(name, role):
                    cleared[name] = column.copy()
                    cleared[name][firsts] = np.where(np.isnan(fillers), name == "discount", fillers)
        return table.with_columns(cleared)

    def role_of(self, name: str) -> str:
        """A field's role, or the one that it would get."""
        if name in self.fields:
            return self.fields[name].role
        return self.awaited.get(name, {}).get("role") or guess_role(name)

    def conform_mutable(self, columns: Columns) -> Columns:
        """New values for mutable fields, in the schema's types."""
        for name in columns:
            if name not in self.mutable:
                known = ", ".join(map(repr, self.mutable)) or "none"
                raise SchemaError(
                    f"field {brief(name)} is not declared with mutable=True; those are: {known}"
                )
        return (
            Schema(self.mutable).conform(Table(0, columns), past_first_row=True) if columns else {}
        )

    def _check_awaited(self, table: Table, past_first_row: bool) -> None:
        for name in self.awaited.keys() - table.columns.keys():
            field = parse_field(name, {"dtype": "float32"} | self.awaited[name])
            if not field.optional and (past_first_row or field.per == "episode"):
                raise SchemaError(
                    f"field {brief(name)} is declared but missing: got only "
                    f"{brief(', '.join(table.columns))}"
                )

    def _absorb(self, table: Table, past_first_row: bool) -> Schema:
        self._check_awaited(table, past_first_row)
        fields, blank = dict(self.fields), set(self.blank)
        for name, column in table.columns.items():
            old = fields.get(name)
            if name.startswith(SET):
                if not {name.removeprefix(SET)} <= table.columns.keys() | fields.keys():
                    raise SchemaError(f"{brief(name)} names no field")
            elif name in self.awaited:
                fields[name] = self._infer(name, table)
            elif old is None:
                self._check_new(name)
                fields[name] = self._infer(name, table)
                small = fields[name].storage == "memory" and not column.dtype.hasobject
                if self.provisional and small and not column.any():
                    blank.add(name)
            elif old.lacks_shape:
                shaped = dataclasses.replace(old, shape=old.kind.shape_of(name, column))
                fields[name] = parse_field(name, shaped)
            elif name in blank:
                new = self._infer(name, table)
                if (past_first_row or column.any()) and _replaces(old, new, name in table.untyped):
                    fields[name] = new
                if column.any():
                    blank.remove(name)
        provisional = self.provisional and not past_first_row
        return self._with(
            fields=fields,
            provisional=provisional,
            blank=frozenset(blank if provisional else ()),
            declared=self.declared | (self.awaited.keys() & fields.keys()),
            awaited={name: spec for name, spec in self.awaited.items() if name not in fields},
        )

    def _check_new(self, name: str) -> None:
        role = guess_role(name)
        # Whoever declares an observation has listed the observations, unless it is only to make
        # give one another kind, such as JPEG.
        listed = any(
            field.role == "observation" and field.kind.is_plain and not field.optional
            for field in map(self.fields.__getitem__, self.declared - self.per_episode.keys())
        )
        # A reward beside those of each agent would change what the score means.
        welcome = name in _ADDED_ANY_TIME and not (name == "reward" and self.rewards)
        if name.split("/")[0] == "next_obs":
            raise SchemaError(
                f"field {brief(name)} suggests transitions, not rows: post them to "
                "/transitions, which aligns them, or declare the field if you mean to store it"
            )
        if (
            role != "log"
            and not welcome
            and (not self.provisional or (listed and role == "observation"))
        ):
            raise SchemaError(
                f"field {brief(name)} is unknown: expected only {brief(', '.join(self.fields))}. "
                "To add it, declare it with optional=True"
            )

    def _infer(self, name: str, table: Table) -> Field:
        """The field that a column makes, with what has been declared of it."""
        column, declared = table.columns[name], self.awaited.get(name, {})
        if declared and is_arrays(column):
            column = max(column, key=len)[None]
        dtype = TEXT if column.dtype.hasobject else column.dtype
        if is_bytes(column):
            raise unexpected_bytes(name)
        if is_arrays(column):
            raise not_rectangular(name)
        if name in table.untyped:
            dtype = DTYPES["bool" if name in FLAGS else table.untyped[name]]
        if is_reward(name) or name.partition("/")[0] == "discount":
            dtype = DTYPES["float32"] if dtype.kind in "biu" else dtype
        elif name in table.untyped and dtype == np.float32 and _needs_float64(name, column):
            dtype = DTYPES["float64"]
        spec = {"dtype": narrowed(dtype, self.precision), "shape": column.shape[1:]}
        return parse_field(name, spec | {"optional": not self.provisional} | declared)

    def _with(self, **changes: Any) -> Schema:
        changed = dataclasses.replace(self, **changes)
        return self if changed == self else changed


def model_fields(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Those that a trainer takes unasked. Deriving a field beside it must not change its inputs."""
    if any(field.role == "observation" and not field.derived for field in fields.values()):
        return {name: field for name, field in fields.items() if not field.derived}
    return dict(fields)


def narrowed(dtype: np.dtype[Any], precision: int | None) -> np.dtype[Any]:
    if precision is None or dtype.itemsize * 8 <= precision:
        return dtype
    return np.dtype(f"{dtype.kind}{precision // 8}")


def _replaces(old: Field, new: Field, widens: bool) -> bool:
    """Whether a type seen only as zeros in row 0 gives way to the one that came after it.

    With `widens`, a float gives way to a wider one too.
    """
    if old.role == "action":
        return old.shape in ((), new.shape)
    wider = old.dtype.kind != "f" or (widens and old.dtype.itemsize < new.dtype.itemsize)
    return old.shape == new.shape and new.dtype.kind == "f" and wider


def _needs_float64(name: str, column: Array) -> bool:
    """Whether plain numbers are times, or so large that float32 would make near ones equal."""
    values = column[np.isfinite(column)]
    if _TIME.search(name) or (np.abs(values) >= _FLOAT32_WHOLE).any():
        return True
    return bool((np.abs(values.astype(np.float32) - values) > _FLOAT32_ERROR).any())


def _derived(name: str, field: Field, table: Table) -> Array:
    """A required field that rows past row 0 lack. Only a discount follows from the others."""
    terminal = table.columns.get("is_terminal")
    if (
        name == "discount"
        and terminal is not None
        and terminal.size == table.rows
        and not field.shape
    ):
        return np.asarray(terminal.reshape(-1) == 0, field.dtype)
    raise SchemaError(
        f"field {brief(name)} is missing: expected {describe(field.dtype, field.shape)}, got only "
        f"{brief(', '.join(table.columns))}"
    )


def _is_no_action(column: Array, field: Field) -> bool:
    """A lone 0 is a fair way to write row 0's action, whatever its type."""
    return (
        field.role == "action" and column.ndim == 1 and not (column.dtype.hasobject or column.any())
    )
