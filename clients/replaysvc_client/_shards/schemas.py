"""One schema for a dataset whose shards each infer their own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.ring import Ring
from replaysvc_core.arrays import Columns
from replaysvc_core.checks import brief
from replaysvc_core.errors import Conflict, NotFound, SchemaError, Unreachable
from replaysvc_core.fields import Field, describe, field_to_json
from replaysvc_core.fields.names import SET
from replaysvc_core.requests import Configure, GetSchema
from replaysvc_core.schema import FLAG, Schema

T = TypeVar("T")


def first_settled(dataset: ShardedDataset) -> Schema:
    """A schema that some shard has settled on, or else a provisional one. It waits for no shard."""
    schemas: list[Schema] = []
    errors: list[Exception] = []
    for number, shard in sorted(
        enumerate(dataset.ring.shards), key=lambda entry: entry[1].is_lost()
    ):
        if shard.is_lost() and (schemas or any(isinstance(e, NotFound) for e in errors)):
            break
        try:
            schemas.append(dataset.shards[number].send(GetSchema(), 0))
            if not schemas[-1].provisional:
                return schemas[-1]
        except (NotFound, Unreachable) as error:
            errors.append(error)
    if not schemas:
        raise max(errors, key=lambda error: isinstance(error, NotFound))
    return schemas[0]


def copy_schema(dataset: ShardedDataset, number: int) -> bool:
    """Give a shard the schema that another has settled on. Says whether it has one now."""
    shard = dataset.shards[number]
    with contextlib.suppress(NotFound, Unreachable, Conflict):
        try:
            if not shard.send(GetSchema(), 0).provisional:
                return True
        except NotFound:
            # The write will give it the others' settings, and their fields with those.
            return False
        if not (schema := first_settled(dataset)).provisional:
            fields = {name: field_to_json(field) for name, field in schema.fields.items()}
            shard.send(Configure({"fields": fields, "implied": schema.implied}), 0)
            return True
    return False


def all_fields(dataset: ShardedDataset) -> dict[str, Field]:
    """The fields of every shard. A log field may have reached only some, and so may a row 1."""
    schemas = dataset.read(lambda reader: reader.send(GetSchema()))[0]
    settled = {number: s.fields for number, s in schemas.items() if not s.provisional}
    check_agreement(dataset.ring, settled)
    fields: dict[str, Field] = {}
    for schema in sorted(schemas.values(), key=lambda schema: schema.provisional):
        fields |= {name: field for name, field in schema.fields.items() if name not in fields}
    return fields


def check_agreement(ring: Ring, shards: Mapping[int, Mapping[str, Field]]) -> None:
    seen: dict[str, tuple[int, Field]] = {}
    for number, fields in shards.items():
        seen |= {name: (number, field) for name, field in fields.items() if name not in seen}
    for name, (first, field) in seen.items():
        for number, fields in shards.items():
            local = fields.get(name)
            if (
                (local.dtype, local.shape) != (field.dtype, field.shape)
                if local
                else not field.optional
            ):
                found = describe(local.dtype, local.shape) if local else "missing"
                raise SchemaError(
                    f"field {brief(name)} is {describe(field.dtype, field.shape)} on shard "
                    f"{ring.shards[first]} but {found} on {ring.shards[number]}: "
                    "declare the fields before writing"
                )


def asking_for(
    names: list[str], known: Callable[[], dict[str, Field]], call: Callable[[list[str]], T]
) -> tuple[T, dict[str, Field]]:
    """What a shard has of these fields, and those of them that only other shards know."""
    lacking: dict[str, Field] = {}
    while True:
        try:
            return call([name for name in names if name not in lacking]), lacking
        except SchemaError as error:
            name = error.details.get("field", "")
            if name in lacking or not (field := known().get(name.removeprefix(SET))):
                raise
            lacking[name] = FLAG if name.startswith(SET) else field


def filled(arrays: Columns, fields: Mapping[str, Field], shape: tuple[int, ...]) -> Columns:
    """With zeros for the fields that a shard lacks, or has only as a row 0's blank."""
    for name, field in fields.items():
        given: Any = arrays.get(name)
        full = (*shape, *field.shape)
        if given is None or ((given.dtype, given.shape) != (field.dtype, full) and not given.any()):
            arrays[name] = field.zeros(*shape)
            if name == "discount" and not field.optional:
                arrays[name][...] = 1
    return arrays
