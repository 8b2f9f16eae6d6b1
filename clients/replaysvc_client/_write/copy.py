"""Copies episodes from one dataset to another, in a way that can be stopped and run again."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaysvc_core.arrays import Columns
from replaysvc_core.checks import brief, check_field_name
from replaysvc_core.errors import (
    Conflict,
    DatasetGone,
    InvalidInput,
    NotFound,
    SchemaError,
    TooLarge,
)
from replaysvc_core.fields import Field, describe, field_to_json
from replaysvc_core.fields.names import FLAGS, PRIORITY, SET, STEP_ID, guess_role, is_reward
from replaysvc_core.identity import DatasetRef
from replaysvc_core.info import (
    LIMITER_SETTINGS,
    DatasetInfo,
    DatasetSettings,
    EpisodeInfo,
    Lifetime,
)
from replaysvc_core.schema import Schema, Table
from replaysvc_core.store import Store
from replaysvc_core.tags import Tags
from replaysvc_core.upload import Link, Run, Runs, Trimmed, Upload

log = logging.getLogger("replaysvc")

# What is read and sent at one time. Small episodes share a request, and so an fsync.
_PART_BYTES = 8 << 20
_EPISODES_AT_ONCE = 256


class _Handle(Protocol):
    """What a copy needs of a `Dataset`."""

    name: str
    _store: Store
    _ref: DatasetRef
    _backend: Any

    def info(self) -> DatasetInfo: ...

    def episodes(self) -> Iterable[EpisodeInfo]: ...

    def episode(
        self, episode_id: str, start: int | None, stop: int, fields: list[str]
    ) -> Columns: ...

    def set_tags(self, episode_id: str, tags: Tags) -> None: ...

    def update(self, step_id: Any, *, priority: Any = None, fields: Any = None) -> None: ...

    def flush(self) -> None: ...


def copy_episodes(
    source: _Handle,
    target: _Handle,
    episodes: Iterable[EpisodeInfo],
    fields: list[str] | None,
    rename: Mapping[str, str] | None,
    whole: bool,
) -> int:
    """`Dataset.copy_to`. `whole` says that no filter was given."""
    # Oldest first, whatever order picked them, so that each follows its predecessor.
    listed = sorted(episodes, key=lambda episode: (episode.started, episode.step_id))
    if not source._backend.is_sharded:
        listed.sort(key=lambda episode: episode.step_id)
    # Asked for second, so that it has every field of the episodes listed.
    info = source.info()
    names = _new_names(info, fields, rename or {})
    _prepare(source, target, info, names, listed if whole else None)
    if target._backend.is_sharded and any(episode.follows for episode in listed):
        log.warning("the copy has no chains, since shards keep none")
    copier = _Copier(source, target, info.fields, names)
    for episode in listed:
        copier.add(episode)
    return copier.finish()


def _new_names(
    info: DatasetInfo, fields: list[str] | None, rename: Mapping[str, str]
) -> dict[str, str]:
    """For each field to copy, its name in the target."""
    if not isinstance(rename, Mapping):
        raise InvalidInput(f"rename must map old names to new ones, got {brief(rename)}")
    for name in {*(fields or ()), *rename} - info.fields.keys():
        raise SchemaError(
            f"dataset {info.name!r} has no field {brief(name)}; it has {', '.join(info.fields)}"
        )
    taken = list(map(check_field_name, rename.values()))
    if len(set(taken)) < len(taken) or "is_first" in (*rename, *taken):
        raise InvalidInput(f"rename cannot involve is_first, or use a name twice: {brief(rename)}")
    kept = {name: name for name in (info.fields if fields is None else fields) if name not in taken}
    names = {old: new for old, new in (kept | dict(rename)).items() if old != "is_first"}
    if fields is not None and not names:
        raise SchemaError("fields is empty: name at least one, or pass None for all")
    return names


def _renamed(field: Field, old: str, new: str) -> Field:
    """A name that implies a role gives it. Values that become rewards are fixed from then on."""
    if old != new and guess_role(new) != "observation":
        field = dataclasses.replace(field, role=guess_role(new))
    if old != new and (is_reward(new) or new in (*FLAGS, "discount")):
        field = dataclasses.replace(field, mutable=False, durable=True, optional=False)
    return field


def _prepare(
    source: _Handle,
    target: _Handle,
    info: DatasetInfo,
    names: dict[str, str],
    everything: list[EpisodeInfo] | None,
) -> None:
    """Declare the fields that the target lacks. If it is new, it gets the settings that apply."""
    fields = {new: _renamed(info.fields[old], old, new) for old, new in names.items()}
    settings = DatasetSettings()
    try:
        schema = target._store.schema(target._ref)
    except DatasetGone:
        raise
    except NotFound:
        schema = Schema()
        # A budget of its own would erase what was asked for.
        settings = DatasetSettings(max_steps=info.max_steps, max_bytes=info.max_bytes)
        settings["about"] = info.about
        if everything is not None:
            settings |= _whole_settings(info, everything)
    if set(source._ref.identities()) & set(target._ref.identities()):
        raise InvalidInput(f"dataset {source.name!r} cannot be copied into itself")
    settings["fields"] = {}
    for name, field in fields.items():
        if (old := schema.fields.get(name)) is None:
            # Stored rows may lack a log, a flag or an optional field, but no other.
            optional = field.optional or (not schema.provisional and name in FLAGS)
            settings["fields"][name] = field_to_json(dataclasses.replace(field, optional=optional))
        elif _loses(field, old):
            raise SchemaError(
                f"field {brief(name)} is {_type(field)} here and {_type(old)} in dataset "
                f"{target.name!r}: leave it out with fields=, or rename it"
            )
    try:
        target._store.configure(target._ref, settings)
    except Conflict as error:
        raise SchemaError(f"{error}, or leave it out with fields=") from None


def _whole_settings(info: DatasetInfo, episodes: list[EpisodeInfo]) -> DatasetSettings:
    settings = DatasetSettings(idle_timeout=info.idle_timeout, erase=info.erase)
    # What has been erased. The episodes add the rest as they arrive.
    settings["lifetime"] = Lifetime(
        total_steps=max(0, info.total_steps - sum(episode.steps for episode in episodes)),
        total_episodes=max(0, info.total_episodes - len(episodes)),
    )
    if info.precision:
        settings["precision"] = info.precision
    if info.limiter:
        settings["limiter"] = {k: info.limiter[k] for k in LIMITER_SETTINGS}
    return settings


def _loses(field: Field, into: Field) -> bool:
    """Whether its values would be refused, or rounded without a word."""
    narrower = field.dtype.kind == into.dtype.kind == "f" and into.dtype < field.dtype
    unlike = field.kind.is_numeric != into.kind.is_numeric
    return narrower or unlike or (field.shape != into.shape and not into.lacks_shape)


def _type(field: Field) -> str:
    return describe(field.dtype, field.shape)


class _Part(NamedTuple):
    """Consecutive rows of an episode, on their way to the one with this `id` in the target."""

    episode: EpisodeInfo
    id: str
    start: int
    table: Table
    ends: bool
    trimmed: Trimmed | None
    # Their priorities, their mutable values, and whether those are set.
    marks: Columns

    def halves(self) -> list[_Part]:
        cut = self.table.rows // 2
        early, late = (
            self._replace(
                start=self.start + rows.item(0),
                table=self.table.take(rows),
                marks={name: column[rows] for name, column in self.marks.items()},
            )
            for rows in np.split(np.arange(self.table.rows), [cut])
        )
        return [early._replace(ends=False), late._replace(trimmed=None)]


class _Copier:
    """Sends what the target lacks of each episode, under the same row numbers."""

    def __init__(
        self, source: _Handle, target: _Handle, fields: dict[str, Field], names: dict[str, str]
    ) -> None:
        self._source, self._target = source, target
        schema = target._store.schema(target._ref)
        # By the names to read: packed values, if the target packs them in the same way.
        self._fixed = {
            fields[old].packed_name(old)
            if fields[old].codec == schema.fields[new].codec
            else old: new
            for old, new in names.items()
            if not (fields[old].mutable and schema.fields[new].mutable)
            and not fields[old].lacks_shape
        }
        self._mutable = {
            old: new for old, new in names.items() if fields[old].mutable and old not in self._fixed
        }
        rewards, self._new_rewards = Schema(fields).rewards, schema.rewards
        self._rewards = rewards if [names.get(name) for name in rewards] == schema.rewards else []
        sizes = (fields[n].row_bytes if n in self._fixed else fields[n].packed_bytes for n in names)
        self._step = max(1, _PART_BYTES // max(1, sum(sizes)))
        self._there = {episode.id: episode for episode in target.episodes()}
        self._stops: dict[str, int] = {}
        self._waiting: list[_Part] = []
        self._copied: set[str] = set()
        self._prioritised = False
        self._conflicts: dict[str, Conflict] = {}

    def add(self, episode: EpisodeInfo, id: str | None = None) -> None:
        """Copy an episode, under another `id` if it is the rest of one that takes no more."""
        id, there = id or episode.id, self._there.get(id or episode.id)
        self._stops[episode.id] = stop = episode.first_row + episode.rows
        try:
            if there is None:
                self._send(episode, id, episode.first_row)
                return
            have = there.first_row + there.rows
            if not self._agrees(episode, there):
                return
            if have < stop and not (there.running and episode.first_row <= have):
                # As a writer does: what was stored stays, and a new episode goes on from its end.
                first = max(have - 1, episode.first_row)
                rest = dataclasses.replace(
                    episode, first_row=first, rows=stop - first, follows=None
                )
                self.add(rest, f"{id}+{have - 1}")
            elif have < stop or (have == stop and there.running and not episode.running):
                self._send(episode, id, min(have, stop - 1))
            if there.tags != episode.tags:
                self._target.set_tags(id, episode.tags)
        except (NotFound, InvalidInput) as error:
            # A budget has erased it meanwhile, or its beginning.
            if "first_row" in error.details:
                self._flush()
                self._there = {own.id: own for own in self._target.episodes()}
                if (first := error.details["first_row"]) < stop:
                    self.add(dataclasses.replace(episode, first_row=first, rows=stop - first), id)
            elif isinstance(error, (InvalidInput, DatasetGone)):
                raise

    def finish(self) -> int:
        self._flush()
        self._target.flush()
        if self._conflicts:
            raise Conflict(
                f"dataset {self._target.name!r} has other episodes under {len(self._conflicts)} of "
                f"the ids, so those were not copied; the rest are. The first: "
                f"{next(iter(self._conflicts.values()))}",
                episodes=list(self._conflicts)[:100],
            )
        return len(self._copied)

    def _agrees(self, episode: EpisodeInfo, there: EpisodeInfo) -> bool:
        """Have the target compare the last rows that both hold."""
        stop = min(own.first_row + own.rows for own in (episode, there))
        start = max(episode.first_row, there.first_row, stop - self._step)
        if start < stop:
            self._append([self._read(episode, there.id, start, stop)._replace(ends=False)])
        longer = there.first_row + there.rows > stop
        if longer and not episode.running:
            problem = f"episode {brief(there.id)} has more rows there"
            self._conflicts.setdefault(there.id, Conflict(problem))
        return there.id not in self._conflicts

    def _send(self, episode: EpisodeInfo, id: str, start: int) -> None:
        stop = episode.first_row + episode.rows
        for row in range(start, stop, self._step):
            part = self._read(episode, id, row, min(row + self._step, stop))
            rows = sum(own.table.rows for own in self._waiting) + part.table.rows
            if rows > self._step or len(self._waiting) == _EPISODES_AT_ONCE:
                self._flush()
            if id in self._conflicts:
                return
            self._waiting.append(part)

    def _read(self, episode: EpisodeInfo, id: str, start: int, stop: int) -> _Part:
        marks = [PRIORITY, *self._mutable, *(SET + name for name in self._mutable)]
        rows = self._source.episode(episode.id, start, stop, [*self._fixed, *marks])
        table = Table(stop - start, {new: rows[old] for old, new in self._fixed.items()})
        trimmed = None
        if start == episode.first_row > 0:
            # The rest of an episode begins with a row whose reward its first part has counted.
            own = (table.columns[name][0] for name in self._new_rewards if name in table.columns)
            repeated = -sum(float(np.sum(reward)) for reward in own)
            trimmed = Trimmed(start, self._erased_score(episode) if id == episode.id else repeated)
        ends = stop == episode.first_row + episode.rows and not episode.running
        return _Part(episode, id, start, table, ends, trimmed, {name: rows[name] for name in marks})

    def _erased_score(self, episode: EpisodeInfo) -> float:
        if not self._rewards:
            return 0.0
        stop = episode.first_row + episode.rows
        held = self._source.episode(episode.id, episode.first_row, stop, self._rewards)
        return episode.score - sum(float(own.sum(dtype=np.float64)) for own in held.values())

    def _flush(self) -> None:
        parts, self._waiting = self._waiting, []
        for part in self._append(parts) if parts else ():
            self._copied.add(part.episode.id)
            self._send_marks(part)

    def _append(self, parts: list[_Part]) -> list[_Part]:
        """Returns those that the target has taken."""
        runs = [
            Run(p.id, p.start, number, p.table.rows, p.ends, tags=p.episode.tags)
            for number, p in enumerate(parts)
        ]
        upload = Upload([part.table for part in parts], Runs.of(runs), limited=False)
        for number, part in enumerate(parts):
            if part.trimmed:
                upload.trimmed[part.id] = part.trimmed
            if (previous := part.episode.follows) in self._stops and not part.start:
                upload.runs.follows[number] = Link(str(previous), self._stops[str(previous)])
        try:
            erased = self._target._store.append(self._target._ref, upload).erased
            return [part for part in parts if part.id not in erased]
        except (Conflict, TooLarge) as error:
            if len(parts) > 1:
                return [done for part in parts for done in self._append([part])]
            if isinstance(error, Conflict):
                # Any other, such as that the target is a snapshot, would meet every episode.
                if "episode" not in error.details:
                    raise
                self._conflicts.setdefault(parts[0].id, error)
                return []
            if parts[0].table.rows == 1:
                raise
            return [done for half in parts[0].halves() for done in self._append([half])]

    def _send_marks(self, part: _Part) -> None:
        """Priorities and mutable values go as updates, so that unset values stay unset."""
        marks, stop = part.marks, part.start + part.table.rows
        set_ = {name: marks[SET + name] for name in self._mutable}
        # Once some are set, new rows no longer start at 1.
        self._prioritised |= bool((marks[PRIORITY] != 1).any())
        if not (self._prioritised or any(own.any() for own in set_.values())):
            return
        try:
            steps = self._target.episode(part.id, None, stop, [STEP_ID])[STEP_ID]
        except NotFound:
            return
        # Its budget may have taken the first rows already.
        held = slice(max(0, part.table.rows - len(steps)), None)
        steps = steps[-part.table.rows :]
        if self._prioritised:
            self._target.update(steps, priority=marks[PRIORITY][held])
        for old, new in self._mutable.items():
            own = set_[old][held]
            self._target.update(steps[own], fields={new: marks[old][held][own]})
