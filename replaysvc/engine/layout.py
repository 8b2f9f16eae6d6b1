"""From a plan to the cells of its batches: what memory holds, and which chunks hold the rest."""

from typing import Any

import numpy as np

from replaysvc_client._arrays import Array, Columns
from replaysvc_client._batches import ZEROS
from replaysvc_client._fields import Field, is_large
from replaysvc_client._update import NO_STEP, ROW_BITS

from ..sampling.plan import Plan
from ..sampling.ranges import spread
from ..storage.source import Source
from .catalog import Catalog
from .placement import Part
from .planning import Planned, Request

# A chunk's key is its source's number and, in these low bits, its own.
CHUNK_BITS = 22
CHUNK_MASK = (1 << CHUNK_BITS) - 1
STEP_ID, SET = "sample/step_id", "sample/set/"
_PADDING = Source(0, 0, {})


def small_arrays(
    catalog: Catalog, planned: Planned, fields: dict[str, Field], request: Request
) -> tuple[Columns, Columns, Array]:
    """The batches' arrays that are in memory, the mutable fields' references, and step ids."""
    table, options = catalog.table, request.options
    plan, shape = planned.plan, planned.shape
    made = {"is_first": np.zeros(shape, bool)}
    made |= {name: array.reshape(shape[:2]) for name, array in planned.arrays.items()}
    # With context, a sequence that starts inside an episode goes on from a restored state.
    firsts = plan.cell[plan.row == table.first[plan.episode]] if options.context else plan.cell
    made["is_first"].reshape(-1)[firsts] = True
    cells = spread(plan.cell, plan.rows) if options.context or options.mode == "pad" else None

    def counted_from(starts: Array, filler: int) -> Array:
        numbers = spread(starts + plan.row, plan.rows)
        if cells is None:
            return numbers.reshape(shape)
        result = np.full(shape, filler)
        result.reshape(-1)[cells] = numbers
        return result

    positions = steps = counted_from(table.base[plan.episode], 0)
    refs = {n: catalog.references.at(n, positions) for n, f in fields.items() if f.mutable}
    made |= {SET + name: column != 0 for name, column in refs.items()}
    if options.ids or refs:
        steps = counted_from(table.serial[plan.episode] << ROW_BITS, NO_STEP)
    if options.ids:
        made[STEP_ID] = steps
    if options.mode == "pad":
        mask = made["sample/mask"] = positions != 0
        made["sample/lengths"] = mask[..., options.context :].sum(axis=-1)
    names = [name for name in small_names(fields) if name != "is_first"]
    return catalog.arena.take(names, positions) | made, refs, steps


def parts_by_batch(catalog: Catalog, plan: Plan, shape: tuple[int, int, int]) -> list[list[Part]]:
    """For each batch, the parts that fill it, in order. None runs on into another sequence."""
    batches: list[list[Part]] = [[] for _ in range(shape[0])]
    parts, length, filled = catalog.placement.parts, shape[2], 0
    cells = shape[1] * length

    def pad(stop: int) -> None:
        edge = min(stop, -(-filled // length) * length)
        for low, high in ((filled, edge), (edge, stop)):
            if low < high:
                batches[low // cells].append(Part(0, high - low, _PADDING, 0))

    for slot, row, rows, cell in zip(*(column.tolist() for column in plan), strict=True):
        if cell > filled:
            pad(cell)
        batches[cell // cells] += parts(slot, row, row + rows)
        filled = cell + rows
    pad(shape[0] * cells)
    return batches


def small_names(fields: dict[str, Field]) -> list[str]:
    return [name for name, field in fields.items() if not (field.mutable or is_large(field))]


def chunk_copies(batches: list[list[Part]], name: str) -> tuple[Array, Array]:
    """Each part as stretches of single chunks, and the index at which each batch's end."""
    copies: list[Any] = []
    ends = []
    for parts in batches:
        for first, stop, source, base in parts:
            step = source.chunk_rows.get(name)
            if step is None:
                copies += (ZEROS, 0, stop - first)
                continue
            chunk, row = divmod(base + first, step)
            key, left = source.number << CHUNK_BITS | chunk, stop - first
            while row + left > step:
                copies += (key, row, step - row)
                key, left, row = key + 1, left - (step - row), 0
            copies += (key, row, left)
        ends.append(len(copies) // 3)
    return np.array(copies, np.int64).reshape(-1, 3), np.array(ends, np.int64)
