"""Which fields a batch has, and what it takes in memory."""

from collections.abc import Iterable

from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, SchemaError
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import SET
from replaysvc_core.options import SampleOptions
from replaysvc_core.requests import BatchRequest
from replaysvc_core.schema import Schema

# What planning costs in memory for each cell of a batch, at most.
PLAN_BYTES = 64


def named_fields(dataset: str, schema: Schema, names: Iterable[str]) -> dict[str, Field]:
    fields = schema.fields | schema.set_flags
    for name in names:
        if name not in fields:
            raise SchemaError(
                f"dataset {dataset!r} has no field {brief(name)}; it has "
                f"{brief(', '.join(schema.fields))}",
                field=name,
            )
    return {name: fields[name] for name in names}


def sampled_fields(
    dataset: str, schema: Schema, options: SampleOptions, *, has_all: bool
) -> dict[str, Field]:
    """Unless the schema `has_all` that it will, the fields that it lacks are left out."""
    known, names = schema.fields, options.fields
    if names is None:
        names = [name for name, field in known.items() if field.role != "log"]
    elif not has_all:
        names = [name for name in schema.expanded(names) if name.removeprefix(SET) in known]
    # A mutable field's flags are read with its values.
    bases = {name: name.removeprefix(SET) for name in schema.with_set_flags(names)}
    names = [base if base in schema.mutable else name for name, base in bases.items()]
    fields = named_fields(dataset, schema, names)
    others = offsets_of(schema, options).keys() - fields.keys() - {"is_first"} if has_all else ()
    for name in named_fields(dataset, schema, others):
        raise InvalidInput(f"offsets names the log {brief(name)}: name it in fields too")
    for name in (options.pad_to or {}).keys() - (schema.ragged & fields.keys()) if has_all else ():
        raise InvalidInput(
            f"pad_to names {brief(name)}, but the batch has no such field of any length"
        )
    return fields


def offsets_of(schema: Schema, options: SampleOptions) -> dict[str, list[int]]:
    """By field. A field's own offsets come before those of a name that it is under."""
    given = sorted((options.offsets or {}).items())
    return {field: cells for name, cells in given for field in schema.expanded([name])}


def batch_bytes(request: BatchRequest, fields: dict[str, Field]) -> tuple[int, str]:
    """The size of one batch of these fields, and what a refusal calls that."""
    options, offsets = request.options, (request.options.offsets or {}).values()
    widths = options.pad_to or {}
    data = sum(f.row_bytes * options.cells(n) * widths.get(n, 1) for n, f in fields.items())
    planning = PLAN_BYTES * max(options.width, sum(map(len, set(map(tuple, offsets)))))
    what = f"the size in bytes of batch_size {request.shape[1]} by length {options.width}"
    return request.shape[1] * max(data, planning), what
