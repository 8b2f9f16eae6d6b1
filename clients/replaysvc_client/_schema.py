"""A dataset's schema: how it is declared and inferred, and how rows are made to fit it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ._arrays import DTYPES, Array, Columns, convert
from ._checks import brief
from ._fields import (
    FLAGS,
    SCALARS,
    Field,
    describe,
    field_to_json,
    guess_role,
    is_large,
    parse_field,
)
from ._upload import Table
from .errors import Conflict, SchemaError

_IS_FIRST = Field(DTYPES["bool"], (), "extra")


@dataclasses.dataclass(frozen=True)
class Schema:
    """Immutable: a method that changes nothing returns the same object."""

    fields: dict[str, Field] = dataclasses.field(default_factory=lambda: {"is_first": _IS_FIRST})
    precision: int | None = None
    # True until some episode has two rows. Until then new fields are inferred.
    provisional: bool = True
    declared: frozenset[str] = frozenset()
    # Inferred from nothing but zeros in row 0, so a later row may still give the real type.
    blank: frozenset[str] = frozenset()

    @cached_property
    def fixed(self) -> dict[str, Field]:
        """The fields that segments hold."""
        return {name: field for name, field in self.fields.items() if not field.mutable}

    @cached_property
    def mutable(self) -> dict[str, Field]:
        return {name: field for name, field in self.fields.items() if field.mutable}

    def to_json(self) -> dict[str, Any]:
        return {
            "fields": {name: field_to_json(field) for name, field in self.fields.items()},
            "precision": self.precision,
            "provisional": self.provisional,
            "declared": sorted(self.declared),
            "blank": sorted(self.blank),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Schema:
        fields = {name: parse_field(name, spec) for name, spec in data["fields"].items()}
        declared, blank = frozenset(data["declared"]), frozenset(data["blank"])
        return cls(fields, data["precision"], data["provisional"], declared, blank)

    def declare(self, specs: Mapping[str, Any], *, empty: bool) -> Schema:
        """Add declared fields. Unless the dataset is `empty`, stored rows must stay valid."""
        fields = dict(self.fields)
        for name, spec in specs.items():
            new, old = parse_field(name, spec), fields.get(name)
            if name == "is_first":
                if new.dtype != _IS_FIRST.dtype:
                    raise SchemaError(f"field 'is_first' is always bool, not {new.dtype}")
                continue
            if old is None and not (new.optional or self.provisional):
                raise Conflict(
                    f"field {brief(name)} is new, and the stored rows lack it: "
                    "declare it with optional=True"
                )
            if old is not None and (old.dtype, old.shape) == (new.dtype, new.shape):
                new = _restate(old, new, spec)
            elif old is not None and not empty:
                raise Conflict(
                    f"field {brief(name)} is stored as {describe(old.dtype, old.shape)} and "
                    f"cannot become {describe(new.dtype, new.shape)}: use another dataset"
                )
            if old is not None and old.mutable != new.mutable and not empty:
                raise Conflict(
                    f"field {brief(name)} is stored as {'' if old.mutable else 'not '}mutable, "
                    "which cannot change: use another name"
                )
            fields[name] = new
        names = frozenset(specs) - {"is_first"}
        return self._with(fields=fields, declared=self.declared | names, blank=self.blank - names)

    def with_precision(self, precision: int | None) -> Schema:
        for name, field in self.fields.items():
            if name not in self.declared and _narrow(field.dtype, precision) != field.dtype:
                raise Conflict(
                    f"precision {precision} cannot apply: field {brief(name)} is already stored "
                    f"as {field.dtype}"
                )
        return self._with(precision=precision)

    def absorb(self, tables: Iterable[tuple[Table, bool]]) -> Schema:
        """The schema after these tables, each paired with whether it has rows past row 0."""
        schema = self
        for table, later in sorted(tables, key=lambda pair: pair[1]):
            if schema.provisional or not table.columns.keys() <= schema.fields.keys():
                schema = schema._absorb(table, later)
        return schema

    def conform(self, table: Table, later: bool) -> Columns:
        """The table's columns in the schema's types. A field left out reads as zeros."""
        columns = {}
        for name, field in self.fields.items():
            column = table.columns.get(name)
            if column is None:
                if later and not field.optional and name != "is_first":
                    raise SchemaError(
                        f"field {brief(name)} is missing: expected "
                        f"{describe(field.dtype, field.shape)}, got only "
                        f"{brief(', '.join(table.columns))}"
                    )
                if name == "discount" and not later and not is_large(field):
                    columns[name] = np.ones((table.rows, *field.shape), field.dtype)
            elif column.shape[1:] == field.shape:
                columns[name] = _check_classes(name, convert(name, column, field.dtype), field)
            elif name in SCALARS and column.shape[1:] == (1,) and not field.shape:
                columns[name] = convert(name, column[:, 0], field.dtype)
            elif later or field.role != "action" or column.ndim > 1 or column.any():
                # A lone 0 is a fair way to write row 0's action, whatever its shape.
                raise SchemaError(
                    f"field {brief(name)} has the wrong shape: expected "
                    f"{describe(field.dtype, field.shape)} per row, got "
                    f"{describe(column.dtype, column.shape[1:])}"
                )
        return columns

    def conform_mutable(self, columns: Columns) -> Columns:
        """New values for mutable fields, in the schema's types."""
        for name in columns:
            if name not in self.mutable:
                known = ", ".join(map(repr, self.mutable)) or "none"
                raise SchemaError(
                    f"field {brief(name)} is not declared with mutable=True; those are: {known}"
                )
        return Schema(self.mutable).conform(Table(0, columns), later=True) if columns else {}

    def _absorb(self, table: Table, later: bool) -> Schema:
        fields, blank = dict(self.fields), set(self.blank)
        for name, column in table.columns.items():
            old = fields.get(name)
            if old is None:
                self._check_new(name)
                fields[name] = self._infer(name, table)
                if self.provisional and not is_large(fields[name]) and not column.any():
                    blank.add(name)
            elif name in blank:
                new = self._infer(name, table)
                if (later or column.any()) and _replaces(old, new):
                    fields[name] = new
                if column.any():
                    blank.remove(name)
        provisional = self.provisional and not later
        return self._with(
            fields=fields, provisional=provisional, blank=frozenset(blank if provisional else ())
        )

    def _check_new(self, name: str) -> None:
        role = guess_role(name)
        # Whoever declares an observation has listed the observations.
        listed = any(
            self.fields[other].role == "observation" and not self.fields[other].optional
            for other in self.declared
        )
        if name.split("/")[0] == "next_obs":
            raise SchemaError(
                f"field {brief(name)} suggests transitions, not rows: post them to "
                "/transitions, which aligns them, or declare the field if you mean to store it"
            )
        if role != "log" and (not self.provisional or (listed and role == "observation")):
            raise SchemaError(
                f"field {brief(name)} is unknown: expected only {brief(', '.join(self.fields))}. "
                "To add it, declare it with optional=True"
            )

    def _infer(self, name: str, table: Table) -> Field:
        column = table.columns[name]
        dtype = column.dtype
        if name in table.untyped:
            dtype = DTYPES["bool" if name in FLAGS else table.untyped[name]]
        if name in ("reward", "discount") and dtype.kind != "f":
            dtype = DTYPES["float32"]
        spec = {"dtype": _narrow(dtype, self.precision), "shape": column.shape[1:]}
        return parse_field(name, spec)

    def _with(self, **changes: Any) -> Schema:
        changed = dataclasses.replace(self, **changes)
        return self if changed == self else changed


def _restate(old: Field, new: Field, spec: Any) -> Field:
    """A repeated declaration keeps what it does not mention."""
    if isinstance(spec, Field):
        return new
    keys = [key for key in ("role", "optional", "classes", "mutable") if key not in spec]
    field = dataclasses.replace(new, **{key: getattr(old, key) for key in keys})
    if field.mutable and field.role == "log":
        raise SchemaError("a log field cannot be mutable, since it is summed as it arrives")
    optional = field.optional or field.mutable or field.role == "log"
    return dataclasses.replace(field, optional=optional)


def _narrow(dtype: np.dtype[Any], precision: int | None) -> np.dtype[Any]:
    if precision is None or dtype.itemsize * 8 <= precision:
        return dtype
    return np.dtype(f"{dtype.kind}{precision // 8}")


def _replaces(old: Field, new: Field) -> bool:
    """Whether a type seen only as zeros in row 0 gives way to the one that came after it."""
    if old.role == "action":
        return old.shape in ((), new.shape)
    return old.shape == new.shape and old.dtype.kind != "f" and new.dtype.kind == "f"


def _check_classes(name: str, column: Array, field: Field) -> Array:
    if field.classes is None or field.dtype.kind not in "iu":
        return column
    limit = np.asarray(field.classes)
    if limit.shape in ((), field.shape):
        outside = (column < 0) | (column >= limit)
        if outside.any():
            raise SchemaError(
                f"field {brief(name)} has {field.classes} classes, counted from 0, "
                f"got {column[outside].flat[0]}"
            )
    return column
