"""A caller's transitions as tables of rows, and their way from a GPU that nobody waits for."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from replaysvc_client._write.queue import SendQueue
from replaysvc_client._write.rows import Row, Template, batch_table
from replaysvc_core.alignment import flag_column
from replaysvc_core.arrays import Array, flatten
from replaysvc_core.checks import brief
from replaysvc_core.errors import ReplayError, SchemaError
from replaysvc_core.fields.names import ENDINGS, FLAGS, SCALARS
from replaysvc_core.schema import Table
from replaysvc_core.strings import is_arrays
from replaysvc_core.threads import OnDemand
from replaysvc_core.update import check_priorities

# The host may be this many calls, or this many bytes of pinned memory, ahead of a GPU.
_CALLS_AHEAD, _BYTES_AHEAD = 64, 256 << 20
_WORDS = frozenset((*FLAGS, *ENDINGS))


@dataclasses.dataclass
class Transitions:
    """One transition from each of some environments, as the caller gave them."""

    # The observations that were acted on, by field.
    before: dict[str, Any]
    # The next observations, with the actions, the rewards and the extras.
    after: dict[str, Any]
    # `terminated`, `truncated` and perhaps `priority`.
    outcome: dict[str, Any]
    envs: Sequence[Hashable] | None

    @classmethod
    def of(
        cls, obs: Any, next_obs: Any, step: dict[str, Any], outcome: dict[str, Any], envs: Any
    ) -> Transitions:
        before, after, rest = _observation(obs), _observation(next_obs), flat_columns(step)
        if before.keys() != after.keys():
            raise SchemaError(f"obs has the fields {[*before]}, but next_obs has {[*after]}")
        if clash := after.keys() & {*rest, *SCALARS} or _WORDS.intersection([*rest, *after]):
            raise SchemaError(f"field {brief(min(clash))} would be set twice: rename it")
        return cls(before, after | rest, outcome, envs)

    def tables(self) -> tuple[Table, Table, Array | None]:
        """The observations, which may share memory; the rows arrived at; and their priorities."""
        before, after = batch_table(self.before), batch_table(self.after)
        terminated, truncated = (_flags(name, self.outcome[name], after.rows) for name in ENDINGS)
        if before.rows != after.rows:
            raise SchemaError(f"obs has {before.rows} entries, but next_obs has {after.rows}")
        after.columns = {name: column.copy() for name, column in after.columns.items()}
        after.columns |= {"is_terminal": terminated, "is_last": terminated | truncated}
        if (priority := self.outcome.get("priority")) is not None:
            priority = check_priorities(priority, (after.rows,))
        return before, after, priority


class Stride:
    """A fast path for a few environments whose episodes go on as they did in the call before.

    It repeats only those of that call's checks that depend on values.
    """

    def __init__(self, given: Transitions, arrived: Table, rows: list[tuple[int, Row]]) -> None:
        """`arrived` is the writer's own table of that call, whose observations this replaces."""
        self._outline, self._arrived = _outline(given), arrived
        self._episodes, self._no_ends = [episode for episode, _ in rows], bytes(len(rows))
        example = {name: column[0] for name, column in arrived.columns.items()}
        suits = Template.suits(example, rows[0][1])
        self._template = Template(example, rows[0][1].layout) if suits else None

    def add(self, given: Transitions, put: Callable[[list[Any]], None]) -> bool:
        """Returns false, and does nothing, if the transitions differ or an episode ends."""
        kept, rows = self._arrived.columns, []
        if not (self._template and self._outline and kept) or _outline(given) != self._outline:
            return False
        for name in ENDINGS:
            if given.outcome[name].tobytes() != self._no_ends:
                return False
        for name, column in given.before.items():
            if column.dtype != kept[name].dtype or column.tobytes() != kept[name].tobytes():
                return False
        for number, episode in enumerate(self._episodes):
            row = {name: column[number] for name, column in given.after.items()}
            row["is_terminal"] = row["is_last"] = np.False_
            if (taken := self._template.take(row)) is None:
                return False
            rows.append((episode, taken))
        # If Ctrl-C comes between these lines, the next transitions start new episodes.
        self._arrived.columns = {}
        put(rows)
        self._arrived.columns = {name: given.after[name].copy() for name in given.before}
        return True


def _outline(given: Transitions) -> list[Any] | None:
    """The environments, and the names, types and shapes. None unless all are plain arrays."""
    terminated, truncated, priority = given.outcome.values()
    outline = [given.envs, *given.before, *given.after]
    for value in (*given.before.values(), *given.after.values(), terminated, truncated):
        if type(value) is not np.ndarray:
            return None
        outline += value.dtype, value.shape
    return outline if priority is None else None


def flat_columns(columns: Any) -> dict[str, Any]:
    """As `flatten`, and quicker for a dict of arrays."""
    if type(columns) is not dict:
        return flatten(columns)
    for name, value in columns.items():
        if type(value) is not np.ndarray or type(name) is not str:
            return flatten(columns)
    return dict(columns)


def _observation(value: Any) -> dict[str, Any]:
    if type(value) is not np.ndarray and isinstance(value, (dict, Mapping)):
        return flat_columns(value)
    return {"obs": value}


def _flags(name: str, value: Any, count: int) -> Array:
    is_plain = type(value) is np.ndarray and value.dtype == bool and value.ndim == 1
    flags = value.copy() if is_plain else flag_column(name, value)
    if len(flags) != count:
        raise SchemaError(f"{name} needs one entry for each of the {count} environments")
    return flags


def differ(last: Table, now: Table) -> Array:
    """For each row of `now`, whether any of its fields is not as in `last`. Two NaNs are alike."""
    changed = np.zeros(now.rows, bool)
    for name, new in now.columns.items():
        old = last.columns.get(name)
        if old is not None and (is_arrays(old) or is_arrays(new)):
            pairs = zip(old, new, strict=True)
            changed |= [len(a) + len(b) > 0 and not np.array_equal(a, b, True) for a, b in pairs]
            continue
        if old is None or old.size != new.size:
            return np.ones(now.rows, bool)
        if old.dtype != new.dtype and old.dtype.kind == new.dtype.kind == "f":
            # An environment's reset and its step may give different widths.
            old, new = (c.astype(min(old.dtype, new.dtype)) for c in (old, new))
        if new.nbytes < 4096 and old.dtype == new.dtype and old.tobytes() == new.tobytes():
            continue
        old, new = old.reshape(now.rows, -1), new.reshape(now.rows, -1)
        (rows,) = (old != new).any(axis=1).nonzero()
        old, new = old[rows], new[rows]
        changed[rows] |= ((old != new) & ((old == old) | (new == new))).any(axis=1)
    return changed


def is_on_gpu(given: Transitions) -> bool:
    if "torch" not in sys.modules:
        return False
    return any(
        _is_remote(v) for p in (given.before, given.after, given.outcome) for v in p.values()
    )


def _is_remote(value: Any) -> bool:
    return getattr(value, "is_cuda", False) is True


def _events(tensors: list[Any]) -> list[Any]:
    """For each GPU, an event that comes after the work that has been queued on it so far."""
    cuda = sys.modules["torch"].cuda
    return [
        cuda.current_stream(device).record_event(cuda.Event(blocking=True))
        for device in {tensor.device for tensor in tensors}
    ]


class Arrivals(SendQueue[Callable[[], None]]):
    """Transitions that are being copied from a GPU. A thread adds each once it has arrived."""

    def __init__(self) -> None:
        super().__init__("steps on a GPU", OnDemand("replaysvc-arrivals", ends=True))
        # The names, types and shapes of the last call that was added without an error.
        self._outline: list[Any] = []

    def put(self, given: Transitions, add: Callable[[Transitions], None]) -> None:
        """Unless it looks like the call before, this waits, so that a mistake raises at once."""
        self._raise_stored()
        parts = given.before, given.after, given.outcome
        values = [value for part in parts for value in part.values()]
        outline: list[Any] = [[*part] for part in parts]
        outline += [(getattr(v, "dtype", None), getattr(v, "shape", None)) for v in values]
        if outline != self._outline:
            self.close()
            add(given)
            self._outline = outline
            return
        if self._is_full():
            self._wait_for(lambda: not self._is_full(), "the GPU is behind")
        before, after, outcome = ({name: _copy(v) for name, v in part.items()} for part in parts)
        copied = Transitions(before, after, outcome, given.envs)
        events = _events(list(filter(_is_remote, values)))

        def arrive() -> None:
            for event in events:
                event.synchronize()
            add(copied)

        self._add([arrive], 1, sum(getattr(value, "nbytes", 0) for value in values))
        self._wake()

    def close(self) -> None:
        """Wait until all have been added, and raise the first error. It can be used further."""
        if self._pid == os.getpid() and not self.is_finished:
            self._wait_for(lambda: not self._entries, "waiting for a GPU")
            self._raise_stored()

    def _is_full(self) -> bool:
        return len(self._entries) >= _CALLS_AHEAD or self._bytes >= _BYTES_AHEAD

    def _run(self) -> None:
        while self._entries:
            try:
                self._entries[0][0][0]()
            except Exception as error:
                kind = type(error) if isinstance(error, ReplayError) else ReplayError
                self._report(kind(f"earlier transitions were not taken: {error}"))
            self._finish(1)


def _copy(value: Any) -> Any:
    """From a GPU, torch copies into pinned memory, after the work that is queued so far."""
    if hasattr(value, "detach"):
        return value.detach().to("cpu", non_blocking=_is_remote(value), copy=True)
    return value.copy() if isinstance(value, (np.ndarray, list)) else value
