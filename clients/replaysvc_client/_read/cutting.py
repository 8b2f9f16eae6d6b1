"""Cuts transitions out of windows of rows, for all batches of a request at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaysvc_core.arrays import Array, BufferPool, Columns
from replaysvc_core.assemble import Gather, Recipe
from replaysvc_core.checks import brief, check_field_list
from replaysvc_core.errors import SchemaError
from replaysvc_core.fields.names import SET, SIZE, STEP_ID
from replaysvc_core.sampling.cells import picked
from replaysvc_core.schema import Schema
from replaysvc_core.threads import in_parallel, threads_for
from replaysvc_core.update import NO_STEP

Names = str | list[str]
# A result's key, its first cell among its field's, and its length if it is a stack.
_Cut = tuple[str, int, int | None]
# Between `prepare` and `finish`, a field's cells have the key `PART/FIELD`. These name the rest.
_FRAMES, _LACKS, _REWARDS, _FACTORS, _REAL = "frames/", "lacks/", "rewards", "factors", "real"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which fields make up a transition. Cell 0 of its window has the observation acted on."""

    obs: Names
    action: Names
    reward: str
    goal: Names
    n_step: int
    stack: int
    fields: list[str]

    def within(self, schema: Schema) -> Layout:
        """With a list of the fields under it for each name that is no field's."""

        def expanded(names: Names) -> Names:
            found = schema.expanded(check_field_list(names) or ())
            return names if found == [names] else found

        obs, action, goal = map(expanded, (self.obs, self.action, self.goal))
        fields = schema.expanded(self.fields)
        return dataclasses.replace(self, obs=obs, action=action, goal=goal, fields=fields)

    def offsets(self, flags: set[str]) -> dict[str, list[int]]:
        """The cells that are needed of each field."""
        steps = range(1, self.n_step + 1)
        # A stack of next observations ends wherever the episode does.
        frames = range(1 - self.stack, self.n_step + 1) if self.stack > 1 else (0, self.n_step)
        needed: dict[str, set[int]] = {}
        for names, cells in (
            (self.obs, frames),
            (self.action, [1]),
            (self.fields, [1]),
            ([self.reward, *sorted(flags)], steps),
            (self.goal, [self.n_step + 1]),
        ):
            for name in check_field_list(names) or ():
                needed.setdefault(name, set()).update(cells)
        return {name: sorted(cells) for name, cells in needed.items()}

    def parts(self) -> Iterator[tuple[str, Names, int, int | None]]:
        """Each part's key, its fields, its first offset, and its length if it is a stack."""
        stack = self.stack if self.stack > 1 else None
        yield "obs", self.obs, 1 - self.stack, stack
        yield "action", self.action, 1, None
        yield "next_obs", self.obs, 2 - self.stack if stack else self.n_step, stack
        if self.fields:
            yield "fields", self.fields, 1, None
        if self.goal:
            yield "goal", self.goal, self.n_step + 1, None


class Cutter:
    """`prepare` does all that it can in a stream's own thread, and `finish` the rest of a batch."""

    def __init__(
        self,
        layout: Layout,
        offsets: dict[str, list[int]],
        flags: set[str],
        gamma: float,
        weighted: bool,
        with_steps: bool,
        map_reward: Callable[[Array], Array] | None,
    ) -> None:
        """`flags` says which of `is_terminal` and `discount` count."""
        self._layout, self._offsets, self._flags, self._gamma = layout, offsets, flags, gamma
        self._with_steps, self._map_reward = with_steps, map_reward
        self._passed = ("sample/source", "sample/weight")[: 1 + weighted]
        # For each field, the parts that it is in.
        self._cuts: dict[str, list[_Cut]] = {}
        self._dicts = {part: names for part, names, *_ in layout.parts() if isinstance(names, list)}
        for part, names, offset, stack in layout.parts():
            for name in check_field_list(names) or ():
                key = f"{part}/{name}" if part in self._dicts else part
                self._cuts.setdefault(name, []).append((key, offsets[name].index(offset), stack))
        self._pool = BufferPool()

    def prepare(self, windows: Recipe) -> Recipe:
        """No two results share memory, so changing one changes no other."""
        layout, batch = self._layout, windows.arrays
        ids, stack, n_step = batch[STEP_ID], layout.stack, layout.n_step
        real = ids[:, stack : stack + n_step] != NO_STEP if n_step > 1 else None
        steps = np.ones(len(ids), np.int64) if real is None else real.sum(axis=1)
        later = steps - 1 if stack > 1 and n_step > 1 else None
        arrays, gathers = dict[str, Array](), {}
        for name, cuts in self._cuts.items():
            moved = [later if key.startswith("next_obs") else None for key, *_ in cuts]
            if name in windows.gathers:
                gathers[_FRAMES + name] = _frames(windows.gathers[name], windows.count, cuts, moved)
            else:
                arrays |= self._parts(batch[name], cuts, moved)
            if SIZE + name in batch:
                sizes = self._parts(batch[SIZE + name], cuts, moved)
                arrays |= {SIZE + key: part for key, part in sizes.items()}
        rewards, factors = self._numbers(batch, layout.reward), self._factors(batch, real)
        if self._map_reward:
            arrays |= {_REWARDS: rewards, _FACTORS: factors} | (
                {} if real is None else {_REAL: real}
            )
        else:
            arrays["return"] = _returns(rewards, factors, real)
        arrays |= {"discount": factors[:, -1].astype(np.float32), STEP_ID: ids[:, stack - 1].copy()}
        arrays |= {"steps": steps} if self._with_steps else {}
        arrays |= {"sample/goal_id": ids[:, -1].copy()} if layout.goal else {}
        arrays |= {key: batch[key] for key in self._passed if key in batch}
        return Recipe(arrays | self._lacking(batch), gathers, windows.count)

    def finish(self, batch: dict[str, Any]) -> tuple[dict[str, Any], Columns]:
        """The transitions; and for each field that some of them lack, which those are."""
        lacking, size = {}, len(batch[STEP_ID])
        for key in [key for key in batch if key.startswith((_FRAMES, _LACKS))]:
            kind, _, name = key.partition("/")
            array = batch.pop(key)
            if kind + "/" == _FRAMES:
                frames = array.reshape(-1, *array.shape[2:])
                for part, _, count in self._cuts[name]:
                    cells, frames = frames[: size * (count or 1)], frames[size * (count or 1) :]
                    batch[part] = cells.reshape(size, count, *cells.shape[1:]) if count else cells
            elif array.any():
                lacking[name] = array
        if self._map_reward:
            rewards = np.asarray(self._map_reward(batch.pop(_REWARDS)))
            batch["return"] = _returns(rewards, batch.pop(_FACTORS), batch.pop(_REAL, None))
        for part, names in self._dicts.items():
            batch[part] = {name: batch.pop(f"{part}/{name}") for name in names}
        batch |= batch.pop("fields", {})
        for name in self._layout.fields:
            if (key := f"{SIZE}fields/{name}") in batch:
                batch[SIZE + name] = batch.pop(key)
        return batch, lacking

    def _parts(self, array: Array, cuts: list[_Cut], later: list[Array | None]) -> Columns:
        def part(number: int) -> Any:
            (_, at, count), shift = cuts[number], later[number]
            if shift is not None:
                return array[
                    np.arange(len(array))[:, None], shift[:, None] + at + np.arange(count or 1)
                ]
            cells = array[:, at] if count is None else array[:, at : at + count]
            is_shared = len(cuts) > 1 and (count or [first for _, first, _ in cuts].count(at) > 1)
            if cells.flags.c_contiguous and not is_shared:
                return cells
            result = self._pool.empty(cells.shape, cells.dtype)
            result[...] = cells
            return result

        numbers = range(len(cuts))
        parts = in_parallel(part, numbers) if threads_for(array.nbytes) > 1 else map(part, numbers)
        return dict(zip((key for key, *_ in cuts), parts, strict=True))

    def _numbers(self, batch: Columns, name: str) -> Array:
        """One number for each step."""
        count, at = self._layout.n_step, self._offsets[name].index(1)
        column = batch[name][:, at : at + count] if name in batch else None
        if column is None or column.size != len(column) * count:
            shape = "that many" if column is None else brief(column.shape[2:])
            raise SchemaError(f"transitions need one number a row in field {name!r}, not {shape}")
        return np.asarray(column.reshape(-1, count).astype(np.float64))

    def _factors(self, batch: Columns, real: Array | None) -> Array:
        """The discount after each step."""
        factors = np.full((len(batch[STEP_ID]), self._layout.n_step), self._gamma)
        if "discount" in self._flags:
            # A step that has no discount of its own has only gamma.
            has_own = batch.get(SET + "discount", True)
            factors *= np.where(has_own, self._numbers(batch, "discount"), 1)
        if "is_terminal" in self._flags:
            factors[self._numbers(batch, "is_terminal") != 0] = 0
        return factors if real is None else np.where(real, factors, 1).cumprod(axis=1)

    def _lacking(self, batch: Columns) -> Columns:
        found = {}
        for name, cells in self._offsets.items():
            if SET + name in batch and name != "discount":
                has_row = batch[STEP_ID][:, np.add(cells, self._layout.stack - 1)] != NO_STEP
                if (absent := (has_row & ~batch[SET + name]).any(axis=1)).any():
                    found[_LACKS + name] = absent
        return found


def _returns(rewards: Array, factors: Array, real: Array | None) -> Array:
    total = rewards[:, 0]
    if real is not None:
        total = total + (np.where(real, rewards, 0)[:, 1:] * factors[:, :-1]).sum(axis=1)
    return total.astype(np.float32)


def _frames(
    windows: Gather,
    batches: int,
    cuts: list[_Cut],
    later: list[Array | None],
) -> Gather:
    """In each batch, one part's frames after another's, so that no chunk is decoded twice."""
    sequences, width = windows.shape[:2]
    parts = []
    for (_, at, count), shift in zip(cuts, later, strict=True):
        firsts = np.arange(sequences) * width + at + (0 if shift is None else shift)
        parts.append((firsts[:, None] + np.arange(count or 1)).reshape(batches, -1))
    cells = np.concatenate(parts, axis=1)
    keys, first, rows = windows.copies.T
    copies = np.stack(picked(keys, first, rows, cells.ravel(), cells.shape[1]), 1)
    shape = sequences, cells.size // sequences, *windows.shape[2:]
    return dataclasses.replace(windows, shape=shape, copies=copies)
