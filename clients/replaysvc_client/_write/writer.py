"""The writer: rows in, episodes out."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaysvc_client._core.arrays import flatten, to_array
from replaysvc_client._core.checks import brief
from replaysvc_client._core.identity import DatasetRef
from replaysvc_client._core.schema import guess_role
from replaysvc_client._core.store import Store
from replaysvc_client._write.queue import RowQueue
from replaysvc_client._write.rows import Row, RowChecker, Template
from replaysvc_client._write.sender import Item, OpenEpisode
from replaysvc_client.errors import InvalidInput, ReplayError, SchemaError


class _Change(NamedTuple):
    """What one call does: its items, and each environment's episode and actions afterwards."""

    items: list[Item]
    episodes: dict[Hashable, OpenEpisode | None]
    actions: dict[Hashable, dict[str, Any]]


class Writer:
    """Collects rows from any number of environments and sends them within 100 ms.

    A call that raises an error has taken none of its rows, and one that Ctrl-C stops has taken
    all or none. Get one from `Dataset.writer`.
    """

    def __init__(
        self, store: Store, dataset: DatasetRef, queue: RowQueue, *, shifts_actions: bool
    ) -> None:
        self._shifts = shifts_actions
        self._checker = RowChecker(store, dataset)
        self._queue = queue
        self._episodes: dict[Hashable, OpenEpisode] = {}
        self._template: Template | None = None
        self._actions: dict[Hashable, dict[str, Any]] = {}
        # A call takes effect by setting this. If Ctrl-C then stops it, the next call carries it
        # out.
        self._change: _Change | None = None
        # Protects the two dicts and the checker, so that threads can share a writer.
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._dataset = dataset.name
        # Rows of a writer that is dropped, or still open at exit, are sent all the same.
        weakref.finalize(self, self._queue.release)

    def add(self, row: Mapping[str, Any], env: Hashable = 0) -> None:
        """Copy one row into the episode of `env`, to be sent within 100 ms.

        Blocks only while 64 MiB wait to be sent, or while a paced writer is ahead of the learners.

        Args:
            row: Numbers, arrays or tensors by field name. A true `is_first` starts a new episode,
                and a true `is_last` ends one.
            env: Any key for the environment. Each has one running episode.

        Raises:
            SchemaError: The row does not fit the dataset's fields, and was not taken.
            ReplayError: Earlier rows could not be sent.
        """
        self._check_process()
        self._queue.wait_for_capacity()
        with self._lock:
            if self._change:
                self._apply(self._change)
            episode = self._episodes.get(env)
            if episode and self._template and (taken := self._template.take(row)):
                self._queue.put([(episode, taken)])
                return
            taken, starts, ends, actions = self._prepare(row, env)
            change = _Change([], {}, {})
            self._plan(change, env, taken, starts, ends, actions)
            self._apply(change)
            if not (starts or self._shifts) and Template.suits(row, taken):
                self._template = Template(row, taken.layout)

    def add_batch(
        self,
        columns: Mapping[str, Any],
        envs: Sequence[Hashable] | None = None,
        mask: Any = None,
    ) -> None:
        """Add one row from each of N environments, given as `{field: [N, ...]}`.

        `envs` are their keys, by default 0 to N - 1. Rows where `mask` is false are left out.
        """
        self._check_process()
        rows = _split(columns)
        keys = list(range(len(rows)) if envs is None else _plain(envs))
        wanted = np.ones(len(rows), bool) if mask is None else to_array("mask", mask)[0]
        if len(keys) != len(rows) or len(set(keys)) != len(rows):
            raise InvalidInput(f"envs must be {len(rows)} different keys, got {brief(keys)}")
        if wanted.shape != (len(rows),):
            raise InvalidInput(f"mask must have shape [{len(rows)}], got {list(wanted.shape)}")
        self._queue.wait_for_capacity()
        with self._lock:
            self._apply(self._change)
            mark = self._checker.mark()
            try:
                ready = [(keys[i], self._prepare(rows[i], keys[i])) for i in wanted.nonzero()[0]]
            except BaseException:
                self._checker.undo(mark)
                raise
            change = _Change([], {}, {})
            for env, prepared in ready:
                self._plan(change, env, *prepared)
            self._apply(change)

    def end_episode(self, env: Hashable = 0) -> None:
        """End the running episode of `env`, if it has one."""
        self._check_process()
        with self._lock:
            self._end([env])

    def flush(self) -> None:
        """Block until every row added so far is on disk, or raise the error that prevents it."""
        self._check_process()
        with self._lock:
            self._apply(self._change)
        self._queue.flush()

    def close(self) -> None:
        """End this writer's episodes, wait until their rows are on disk, and stop its thread."""
        if self._pid != os.getpid():
            return
        with self._lock:
            if not self._queue.is_finished:
                self._apply(self._change)
                self._end(list(self._episodes))
            self._queue.close()

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<replaysvc Writer to {self._dataset!r}, {len(self._episodes)} running episodes>"

    def _prepare(
        self, row: Mapping[str, Any], env: Hashable
    ) -> tuple[Row, bool, bool, dict[str, Any] | None]:
        """Check a row and change nothing: (copy, starts, ends, actions for the next row)."""
        fields = dict(row) if type(row) is dict and not self._shifts else flatten(row)
        # The store supplies is_first, which stays right if this episode has to be restarted.
        starts = _flag("is_first", fields.pop("is_first", False)) or env not in self._episodes
        ends = _flag("is_last", fields.get("is_last", False))
        if not self._shifts:
            return self._checker.take(fields, not starts), starts, ends, None
        schema = self._checker.schema.fields
        roles = {name: schema[name].role if name in schema else guess_role(name) for name in fields}
        actions = {name: fields.pop(name) for name, role in roles.items() if role == "action"}
        if starts and not actions and not ends:
            raise SchemaError(
                "action='from' found no action in this row: name it 'action', or declare its "
                "field with role='action'"
            )
        if actions and not ends:
            # Checked now, as the next row will hold them: later it would be too late to refuse.
            checked = self._checker.take(fields | actions, later=not starts)
            copies = dict(zip(checked.layout.names, checked.values, strict=True))
            actions = {
                name: copies[name].tolist() if isinstance(value, (list, tuple)) else copies[name]
                for name, value in actions.items()
            }
        previous = {} if starts else self._actions[env]
        return self._checker.take(fields | previous, not starts), starts, ends, actions

    def _plan(
        self,
        change: _Change,
        env: Hashable,
        row: Row,
        starts: bool,
        ends: bool,
        actions: dict[str, Any] | None,
    ) -> None:
        episode = self._episodes.get(env)
        if starts or episode is None:
            if episode:
                change.items.append((episode, None))
            episode = OpenEpisode()
        change.items.append((episode, row))
        if ends:
            change.items.append((episode, None))
        change.episodes[env] = None if ends else episode
        if actions is not None:
            change.actions[env] = actions

    def _end(self, envs: list[Hashable]) -> None:
        self._apply(self._change)
        running = {env: self._episodes[env] for env in envs if env in self._episodes}
        if running:
            items: list[Item] = [(episode, None) for episode in running.values()]
            self._apply(_Change(items, dict.fromkeys(running), {}))

    def _apply(self, change: _Change | None) -> None:
        """Doing this twice is the same as doing it once."""
        if change:
            self._change = change
            self._actions.update(change.actions)
            for env, episode in change.episodes.items():
                if episode:
                    self._episodes[env] = episode
                else:
                    self._episodes.pop(env, None)
                    self._actions.pop(env, None)
            self._queue.put(change.items)
            self._change = None

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise ReplayError("this writer belongs to another process: call writer() in this one")


def _flag(name: str, value: Any) -> bool:
    if value is False or value is True or type(value) is np.bool_:
        return bool(value)
    array = to_array(name, value)[0]
    if array.shape not in ((), (1,)) or array.item() not in (0, 1):
        raise SchemaError(f"field {name!r} must be one true or false value, got {brief(value)}")
    return bool(array.item())


def _plain(keys: Any) -> Any:
    """Tensor elements hash by identity, so they would be new environments in every call."""
    return keys.tolist() if hasattr(keys, "tolist") else keys


def _split(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    flat = flatten(columns)
    rows: list[dict[str, Any]] = []
    for name, value in flat.items():
        column, untyped = to_array(name, value)
        if not column.ndim or (rows and len(column) != len(rows)):
            raise SchemaError(
                f"field {brief(name)} needs one entry for each of the {len(rows) or 'N'} "
                f"environments, got shape {list(column.shape)}"
            )
        rows = rows or [{} for _ in range(len(column))]
        for row, item in zip(rows, column.tolist() if untyped else column, strict=True):
            row[name] = item
    return rows
