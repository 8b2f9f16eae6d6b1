"""The writer: rows in, episodes out."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaysvc_client._write.environments import NO_EPISODE, Environments
from replaysvc_client._write.episode_values import EpisodeValues
from replaysvc_client._write.episodes import by_object
from replaysvc_client._write.pending import Item, Pending
from replaysvc_client._write.row_queue import RowQueue
from replaysvc_client._write.rows import Row, RowChecker, Template, batch_table
from replaysvc_client._write.transitions import (
    Arrivals,
    Stride,
    Transitions,
    differ,
    flat_columns,
    is_on_gpu,
)
from replaysvc_core.alignment import (
    flag_column,
    last_step,
    moving,
    names_an_ending,
    with_ending_flags,
)
from replaysvc_core.arrays import Array, flatten, to_array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, ReplayError, SchemaError
from replaysvc_core.fields.names import STEP_PRIORITY
from replaysvc_core.requests import Channel
from replaysvc_core.schema import Table
from replaysvc_core.tags import GivenTags, Tags, check_tags, merged_tags

# Up to this many environments, their rows are quicker to check one by one than as a table.
_FEW = 8


class _Change(NamedTuple):
    """What one call does: its items, and its environments' episodes and actions afterwards."""

    items: list[Item]
    lanes: Array | int
    episodes: Array | int
    # The number of the next episode to start.
    next_episode: int
    actions: Table | dict[str, Any] | None = None
    # The episodes that got its rows, if it has any.
    latest: Array | int | None = None


class Writer:
    """Collects rows from any number of environments and sends them in the background.

    A call that raises an error has taken none of its rows, and one that Ctrl-C stops has taken
    all or none. Get one from `Dataset.writer`.
    """

    def __init__(
        self,
        channel: Channel,
        queue: RowQueue,
        *,
        aligned: str,
        tags: Tags | None = None,
    ) -> None:
        self._aligned, self._shifts = aligned, aligned != "to"
        # Whether an environment's last row leaves something for its next: see `Environments`.
        self._keeps = self._shifts
        self._tags = tags or []
        self._checker = RowChecker(channel)
        self._queue = queue
        self._envs, self._next_episode = Environments(), 0
        self._template: Template | None = None
        self._episode_values = EpisodeValues()
        # A call takes effect by setting this. If Ctrl-C then stops it, the next call carries it
        # out.
        self._change: _Change | None = None
        self._applied: _Change | None = None
        self._arrivals: Arrivals | None = None
        # It holds for as long as this change is the last.
        self._stride: tuple[_Change, Stride] | None = None
        # Protects the environments and the checker, so that threads can share a writer.
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._dataset = channel.name
        # Rows of a writer that is dropped, or still open at exit, are sent all the same.
        weakref.finalize(self, self._queue.release)

    def add(self, row: Mapping[str, Any], env: Hashable = 0) -> None:
        """Copy one row into the episode of `env`, to be sent within the writer's `max_delay`.

        Blocks only while 64 MiB wait to be sent, or while a paced writer is ahead of the learners.

        Args:
            row: Numbers, arrays, tensors or strings by field name. A JPEG field takes pixels, or
                the bytes of a file. A true `is_first` starts a new episode, and a true `is_last`,
                `terminated` or `truncated` ends one. An optional field that is left out is absent.
            env: Any key for the environment. Each has one running episode, and its episodes make
                a chain.

        Raises:
            SchemaError: The row does not fit the dataset's fields, and was not taken.
            ReplayError: Earlier rows could not be sent.
        """
        self._begin_call()
        self._queue.wait_for_capacity()
        with self._lock:
            if self._change:
                self._apply(self._change)
            if isinstance(row, (dict, Mapping)) and names_an_ending(row):
                row = with_ending_flags(row, self._checker.schema, _flag)
            lane = self._envs.lanes.get(env)
            old = NO_EPISODE if lane is None else self._envs.episode.item(lane)
            if old != NO_EPISODE and self._template and (taken := self._template.take(row)):
                self._queue.put([(old, taken)])
                return
            self._envs = self._envs.tidied()
            lane = self._envs.lane(env)
            taken, starts, ends, actions = self._prepare(row, lane)
            episode = self._next_episode if starts else old
            ended = [old] * (starts and old != NO_EPISODE) + [episode] * ends
            items: list[Item] = [(episode, taken)]
            if self._aligned == "from" and (starts or ends):
                items += self._cut_steps(np.array([lane] * starts, np.int64))
                if ends and actions:
                    items += self._last_steps(_one_row(actions), np.array([episode]))
            if starts or ends:
                previous = self._envs.latest.item(lane) if starts else NO_EPISODE
                items += _boundaries(np.array(ended, np.int64), np.array([[episode, previous]]))
            if starts and self._tags:
                items.append(Pending.tagging({episode: self._tags}))
            after = NO_EPISODE if ends else episode
            following = self._next_episode + starts
            self._apply(
                _Change(self._carried(items, following), lane, after, following, actions, episode)
            )
            is_simple = not (starts or self._keeps or self._checker.schema.per_episode)
            if is_simple and Template.suits(row, taken):
                self._template = Template(row, taken.layout)

    def add_batch(
        self,
        columns: Mapping[str, Any],
        envs: Sequence[Hashable] | None = None,
        mask: Any = None,
    ) -> None:
        """Add one row from each of N environments, given as `{field: [N, ...]}`.

        It copies each column whole, so thousands of environments cost little more than one.

        Args:
            columns: Arrays, tensors or lists by field name, as the rows of `add` would be stacked.
            envs: The environments' keys, by default 0 to N - 1.
            mask: N booleans. Rows where it is false are left out.
        """
        self._begin_call()
        columns = flatten(columns)
        if names_an_ending(columns):
            with self._lock:
                columns = with_ending_flags(columns, self._checker.schema, flag_column)
        given = batch_table(columns)
        count = given.rows
        keys = _keys(envs, count)
        wanted = np.ones(count, bool) if mask is None else to_array("mask", mask)[0]
        if wanted.shape != (count,):
            raise InvalidInput(f"mask must have shape [{count}], got {list(wanted.shape)}")
        self._queue.wait_for_capacity()
        with self._lock:
            self._apply(self._change)
            self._envs, (rows,) = self._envs.tidied(), wanted.nonzero()
            lanes = self._envs.lanes_of(keys)[rows]
            if len(rows):
                mark = self._checker.mark()
                try:
                    change = self._prepare_batch(given.take(rows), lanes)
                except BaseException:
                    self._checker.undo(mark)
                    raise
                self._apply(change)

    def add_transitions(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        envs: Sequence[Hashable] | None = None,
        priority: Any = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Add one transition from each of N environments, as `[N, ...]` arrays or tensors.

        Each observation is stored once. An episode starts after an end, and wherever `obs` is not
        that environment's last `next_obs`.

        Tensors on a GPU are copied in the order of the current CUDA stream, and only a call with
        new types or shapes waits for them. A bad value in such a tensor raises from a later call.

        Args:
            obs: The observations that were acted on: the field `obs`, or a dict of fields.
            action: The field `action`. The parts of a dict become `action/KEY`.
            reward: The reward for that action.
            next_obs: What it led to. At an end, that is the episode's last observation, and not
                the first after the reset.
            terminated: Whether the episode came to a true end.
            truncated: Whether it was cut short, as by a time limit.
            envs: The environments' keys, by default 0 to N - 1.
            priority: The transitions' first priorities. By default the greatest that is held.
            extras: Further fields, which are stored in the row of `next_obs`.

        Raises:
            SchemaError: A value does not fit the dataset's fields, and none was taken.
        """
        self._begin_call(drain=False)
        if self._shifts:
            raise InvalidInput("transitions need no alignment: leave out the writer's `aligned`")
        step = {"action": action, "reward": reward}
        if extras is not None:
            if twice := (extras := flat_columns(extras)).keys() & step.keys():
                raise SchemaError(f"field {min(twice)!r} would be set twice: rename that extra")
            step |= extras
        outcome = {"terminated": terminated, "truncated": truncated, "priority": priority}
        keys = None if envs is None else list(_plain(envs))
        given = Transitions.of(obs, next_obs, step, outcome, keys)
        self._queue.wait_for_capacity()
        if self._stride and not self._arrivals:
            with self._lock:
                change, stride = self._stride
                if (
                    change is self._applied
                    and not self._change
                    and stride.add(given, self._queue.put)
                ):
                    return
        if is_on_gpu(given):
            self._arrivals = self._arrivals or Arrivals()
            self._arrivals.put(given, self._add_transitions)
        else:
            self._begin_call()
            self._add_transitions(given)

    def end_episode(self, env: Hashable = 0) -> None:
        """End the running episode of `env`, if it has one."""
        self._begin_call()
        with self._lock:
            if (lane := self._envs.lanes.get(env)) is not None:
                self._end(np.array([lane]))

    def tag(self, tags: GivenTags, env: Hashable = 0) -> None:
        """Add tags to the running episode of `env`. They are sent, and flushed, as rows are.

        Args:
            tags: Strings, or a dict. A key that the episode has gets the new value, and its
                other tags stay, whoever set them.
            env: The environment's key.

        Raises:
            InvalidInput: It has no running episode. Tag one before its last row, or keep its
                `episode_id` for `Dataset.set_tags`.
        """
        self._begin_call()
        more = check_tags(tags)
        self._queue.wait_for_capacity()
        with self._lock:
            if (episode := self._running(env)) == NO_EPISODE:
                raise InvalidInput(
                    f"environment {brief(env)} has no running episode to tag: call tag() between "
                    "an episode's first row and its last, or pass its episode_id() to set_tags"
                )
            lane = self._envs.lanes[env]
            number, old = self._envs.tags[lane] or (NO_EPISODE, [])
            merged = merged_tags(old if number == episode else self._tags, more)
            # Kept to refuse here, and not later, more tags than an episode takes.
            self._envs.tags[lane] = episode, merged
            self._queue.put([Pending.tagging({episode: more})])

    def episode_id(self, env: Hashable = 0) -> str | None:
        """The id of the running episode of `env`, or None if it has none.

        If the store does not have the episode yet, this first waits as `flush` does.
        """
        self._begin_call()
        with self._lock:
            if (episode := self._running(env)) == NO_EPISODE:
                return None
            if (id := self._queue.id_of(episode)) is None:
                self._queue.flush()
            return id or self._queue.id_of(episode)

    def flush(self) -> None:
        """Block until every row added so far is on disk, or raise the error that prevents it."""
        self._begin_call()
        with self._lock:
            self._apply(self._change)
        self._queue.flush()

    def close(self) -> None:
        """End this writer's episodes, wait until their rows are on disk, and stop its thread."""
        if self._pid != os.getpid():
            return
        failure = None
        try:
            self._begin_call()
        except ReplayError as error:
            failure = error
        with self._lock:
            if not self._queue.is_finished:
                self._apply(self._change)
                self._end(self._envs.running())
            self._queue.close()
        if failure:
            raise failure

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        running = len(self._envs.running())
        return f"<replaysvc Writer to {self._dataset!r}, {running} running episodes>"

    def _running(self, env: Hashable) -> int:
        self._apply(self._change)
        lane = self._envs.lanes.get(env)
        return NO_EPISODE if lane is None else int(self._envs.episode[lane])

    def _prepare(
        self, row: Mapping[str, Any], lane: int
    ) -> tuple[Row, bool, bool, dict[str, Any] | None]:
        """Check a row and change nothing: (copy, starts, ends, actions for the next row)."""
        fields = dict(row) if type(row) is dict and not self._shifts else flatten(row)
        # The store supplies is_first, which stays right if this episode has to be restarted.
        starts = _flag("is_first", fields.pop("is_first", False))
        starts |= self._envs.episode.item(lane) == NO_EPISODE
        ends = _flag("is_last", fields.get("is_last", False))
        if not self._shifts:
            return self._checker.take(fields, not starts), starts, ends, None
        moved = moving(
            fields, self._aligned, self._checker.schema, needs_action=starts and not ends
        )
        waiting = {}
        if moved and not (ends and self._aligned == "action"):
            # Checked now, as the next row will hold them: later it would be too late to refuse.
            checked = self._checker.take(fields, past_first_row=not starts)
            copies = dict(zip(checked.layout.names, checked.values, strict=True))
            waiting = {
                name: copies[name].tolist() if isinstance(value, (list, tuple)) else copies[name]
                for name, value in fields.items()
                if name in moved or self._aligned == "from"
            }
        previous = {} if starts else self._envs.actions[lane]
        if isinstance(previous, Table):
            previous = _row_of(previous, self._envs.action_row[lane])
        arrived = {name: previous[name] for name in self._moved(previous)}
        row = arrived | {name: value for name, value in fields.items() if name not in moved}
        return self._checker.take(row, not starts), starts, ends, waiting

    def _prepare_batch(self, table: Table, lanes: Array) -> _Change:
        """Check a private copy of a batch, and work out what it does."""
        old = self._envs.episode[lanes]
        starts, ends = _flags("is_first", table) | (old == NO_EPISODE), _flags("is_last", table)
        table = table.only(table.columns.keys() - {"is_first"})
        parts, actions = [(table, np.arange(table.rows))], None
        if self._shifts:
            parts, actions = self._shift(table, lanes, starts, ends)
        episodes = old.copy()
        episodes[starts] = self._next_episode + np.arange(np.count_nonzero(starts))
        items: list[Item] = []
        for part, rows in parts:
            self._checker.check_table(part, ~starts[rows])
            items.append(Pending.of(part, episodes[rows]))
        if self._aligned == "from":
            items += self._cut_steps(lanes[starts])
            items += self._last_steps(table.take(np.flatnonzero(ends)), episodes[ends])
        return self._batch_change(items, lanes, episodes, starts, ends, actions)

    def _add_transitions(self, given: Transitions) -> None:
        before, after, priority = given.tables()
        keys = _keys(given.envs, after.rows)
        with self._lock:
            self._apply(self._change)
            self._envs, self._keeps, self._template = self._envs.tidied(), True, None
            if after.rows:
                lanes, mark = self._envs.lanes_of(keys), self._checker.mark()
                try:
                    change = self._prepare_transitions(before, after, priority, lanes)
                except BaseException:
                    self._checker.undo(mark)
                    raise
                rows = [item for item in change.items if isinstance(item, tuple)]
                self._apply(change)
                if rows and not np.count_nonzero(after.columns["is_last"]):
                    self._stride = change, Stride(given, after, rows[-after.rows :])

    def _prepare_transitions(
        self, before: Table, after: Table, priority: Array | None, lanes: Array
    ) -> _Change:
        episodes, ends = self._envs.episode[lanes], after.columns["is_last"]
        starts = (episodes == NO_EPISODE) | self._jumps(before, lanes)
        items: list[Item] = []
        is_few = after.rows <= _FEW and priority is None and not (before.untyped or after.untyped)
        if len(new := starts.nonzero()[0]):
            episodes[new] = self._next_episode + np.arange(len(new))
            if is_few:
                items += self._rows(before, new.tolist(), episodes, past_first_row=False)
            else:
                self._checker.check_table(first := before.take(new), np.zeros(len(new), bool))
                items.append(Pending.of(first, episodes[new]))
        if is_few:
            items += self._rows(after, range(after.rows), episodes, past_first_row=True)
        else:
            self._checker.check_table(after, np.ones(after.rows, bool))
            sent = after.with_columns({} if priority is None else {STEP_PRIORITY: priority})
            items.append(Pending.of(sent, episodes))
        return self._batch_change(items, lanes, episodes, starts, ends, after)

    def _rows(
        self, table: Table, numbers: Iterable[int], episodes: Array, past_first_row: bool
    ) -> list[Item]:
        take = self._checker.take
        return [(episodes.item(n), take(_row_of(table, n), past_first_row)) for n in numbers]

    def _jumps(self, obs: Table, lanes: Array) -> Array:
        """Whether each environment's observation is not the one that it last arrived at."""
        if (last := self._applied) and last.lanes is lanes and isinstance(last.actions, Table):
            return differ(last.actions, obs)
        jumps = np.ones(len(lanes), bool)
        for kept, members in by_object(self._envs.actions[lanes]):
            if isinstance(kept, Table):
                arrived = self._waiting(kept, lanes[members], obs.columns)
                jumps[members] = differ(arrived, obs.take(members))
        return jumps

    def _batch_change(
        self,
        items: list[Item],
        lanes: Array,
        episodes: Array,
        starts: Array,
        ends: Array,
        actions: Table | None,
    ) -> _Change:
        """For these rows' items, with those of the episodes that start and end."""
        following, after = self._next_episode + int(np.count_nonzero(starts)), episodes
        if following > self._next_episode or np.count_nonzero(ends):
            old, after = self._envs.episode[lanes], np.where(ends, NO_EPISODE, episodes)
            ended = np.concatenate([old[starts & (old != NO_EPISODE)], episodes[ends]])
            items += _boundaries(
                ended, np.stack([episodes[starts], self._envs.latest[lanes[starts]]], 1)
            )
        if self._tags and starts.any():
            items.append(Pending.tagging(dict.fromkeys(episodes[starts].tolist(), self._tags)))
        return _Change(self._carried(items, following), lanes, after, following, actions, episodes)

    def _carried(self, items: list[Item], following: int) -> list[Item]:
        """With the fields that are per episode. `following` is the next episode after them."""
        if not (fields := self._checker.schema.per_episode):
            return items
        envs, new = self._envs, range(self._next_episode, following)
        return self._episode_values.carry(items, fields, new, lambda: envs.episode[envs.running()])

    def _shift(
        self, table: Table, lanes: Array, starts: Array, ends: Array
    ) -> tuple[list[tuple[Table, Array]], Table]:
        """The rows with the actions that led to them, and the actions for the next rows.

        The rows come as tables, each with the numbers that they have in the batch.
        """
        needed, is_from = bool((starts & ~ends).any()), self._aligned == "from"
        names = moving(table.columns, self._aligned, self._checker.schema, needs_action=needed)
        if names and len(going := np.flatnonzero(~ends | is_from)):
            # Checked now, as the next rows will hold them: later it would be too late to refuse.
            self._checker.check_table(table.take(going), ~starts[going])
        rest, (first,), (later,) = (
            table.only(table.columns.keys() - names),
            starts.nonzero(),
            (~starts).nonzero(),
        )
        parts = [(rest.take(first), first)] if len(first) else []
        for previous, members in by_object(self._envs.actions[lanes[later]]):
            rows = later[members]
            arrived = self._waiting(previous, lanes[rows], self._moved(_names(previous)))
            parts.append((Table(len(rows), {}).beside(arrived).beside(rest.take(rows)), rows))
        return parts, table if is_from else table.only(names)

    def _moved(self, names: Iterable[str]) -> list[str]:
        return moving(names, self._aligned, self._checker.schema, needs_action=False)

    def _waiting(self, kept: Table | dict[str, Any], lanes: Array, names: Collection[str]) -> Table:
        """Some fields of what these environments' last rows left for their next ones."""
        if isinstance(kept, Table):
            return kept.only(names).take(self._envs.action_row[lanes])
        return _one_row({name: kept[name] for name in names})

    def _cut_steps(self, lanes: Array) -> list[Item]:
        """The last steps of these environments' running episodes, which get no further row."""
        lanes, items = lanes[self._envs.episode[lanes] != NO_EPISODE], []
        for kept, members in by_object(self._envs.actions[lanes]):
            rows = self._waiting(kept, lanes[members], _names(kept))
            items += self._last_steps(rows, self._envs.episode[lanes[members]])
        return items

    def _last_steps(self, rows: Table, episodes: Array) -> list[Item]:
        last = last_step(rows, self._checker.schema) if len(episodes) else None
        return [Pending.of(last, episodes)] if last else []

    def _end(self, lanes: Array) -> None:
        self._apply(self._change)
        episodes = self._envs.episode[lanes]
        if len(running := episodes[episodes != NO_EPISODE]):
            items = self._cut_steps(lanes) if self._aligned == "from" else []
            items.append(Pending.ending(running))
            self._apply(_Change(items, lanes, NO_EPISODE, self._next_episode))

    def _apply(self, change: _Change | None) -> None:
        """Doing this twice is the same as doing it once."""
        if change:
            self._change, envs = change, self._envs
            envs.episode[change.lanes], self._next_episode = change.episodes, change.next_episode
            if change.latest is not None:
                envs.latest[change.lanes] = change.latest
            if self._keeps:
                envs.actions[change.lanes] = change.actions
                if isinstance(change.actions, Table):
                    envs.action_row[change.lanes] = np.arange(change.actions.rows)
            self._queue.put(change.items)
            self._applied, self._change = change, None

    def _begin_call(self, drain: bool = True) -> None:
        """With `drain`, transitions that are on their way from a GPU are added first."""
        if self._pid != os.getpid():
            raise ReplayError("this writer belongs to another process: call writer() in this one")
        if self._arrivals and drain:
            self._arrivals.close()


def _boundaries(ended: Array, starts: Array) -> list[Item]:
    """The item for these ends, and for those pairs of episode and predecessor that have one."""
    links = starts[starts[:, 1] != NO_EPISODE]
    return [Pending.ending(ended, links)] if len(ended) or len(links) else []


def _flag(name: str, value: Any) -> bool:
    if value is False or value is True or type(value) is np.bool_:
        return bool(value)
    array = to_array(name, value)[0]
    if array.shape not in ((), (1,)) or array.item() not in (0, 1):
        raise SchemaError(f"field {name!r} must be one true or false value, got {brief(value)}")
    return bool(array.item())


def _keys(envs: Sequence[Hashable] | None, count: int) -> Sequence[Hashable]:
    keys = range(count) if envs is None else list(_plain(envs))
    if len(keys) != count:
        raise InvalidInput(f"envs must be {count} different keys, got {brief(keys)}")
    return keys


def _plain(keys: Any) -> Any:
    """Tensor elements hash by identity, so they would be new environments in every call."""
    return keys.tolist() if hasattr(keys, "tolist") else keys


def _flags(name: str, table: Table) -> Array:
    """A column of a batch as booleans, which are false if it is not there."""
    return (
        flag_column(name, table.columns[name])
        if name in table.columns
        else np.zeros(table.rows, bool)
    )


def _one_row(values: Mapping[str, Any]) -> Table:
    return batch_table(flatten({name: [value] for name, value in values.items()}))


def _names(kept: Table | dict[str, Any]) -> Collection[str]:
    return kept.columns if isinstance(kept, Table) else kept


def _row_of(table: Table, row: int) -> dict[str, Any]:
    """One row's values, as Python numbers where they were given so."""
    values = {name: column[row] for name, column in table.columns.items()}
    return {name: v.tolist() if name in table.untyped else v for name, v in values.items()}
