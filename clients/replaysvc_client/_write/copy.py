"""Copies episodes from one dataset to another, in a way that can be stopped and run again."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from replaysvc_client._write.copy_notes import CopyNotes
from replaysvc_client._write.deriving import Filler
from replaysvc_core.arrays import Columns
from replaysvc_core.checks import brief, check_field_name
from replaysvc_core.errors import Conflict, DatasetGone, InvalidInput, NotFound, SchemaError
from replaysvc_core.fields import Field, field_to_json
from replaysvc_core.fields.field import BFLOAT16
from replaysvc_core.fields.names import FLAGS, PRIORITY, SET, STEP_ID, guess_role, is_reward
from replaysvc_core.info import (
    LIMITER_SETTINGS,
    DatasetInfo,
    DatasetSettings,
    EpisodeInfo,
    Lifetime,
)
from replaysvc_core.requests import Channel, Configure, GetSchema, ReadRows, SetTags
from replaysvc_core.rows import read_rows
from replaysvc_core.schema import Schema, Table
from replaysvc_core.update import ROW_MASK
from replaysvc_core.upload import Link
from replaysvc_core.uploader import Episode, Uploader

log = logging.getLogger("replaysvc")

# What is read and sent at one time.
_PART_BYTES = 8 << 20


class _Channel(Channel, Protocol):
    """What a copy needs of a `DatasetChannel`."""

    def identities(self) -> list[str]: ...


class _Handle(Protocol):
    """What a copy needs of a `Dataset`."""

    name: str

    @property
    def _channel(self) -> _Channel: ...

    def info(self) -> DatasetInfo: ...

    def episodes(self) -> Iterable[EpisodeInfo]: ...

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
    if len(source._channel.identities()) == 1:
        listed.sort(key=lambda episode: episode.step_id)
    # Asked for second, so that it has every field of the episodes listed.
    info = source.info()
    names = _new_names(info, fields and Schema(info.fields).expanded(fields), rename or {})
    _prepare(source, target, info, names, listed if whole else None)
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
        schema = target._channel.send(GetSchema())
    except DatasetGone:
        raise
    except NotFound:
        schema = Schema()
        # A budget of its own would erase what was asked for.
        settings = DatasetSettings(max_steps=info.max_steps, max_bytes=info.max_bytes)
        settings["about"] = info.about
        if everything is not None:
            settings |= _whole_settings(info, everything)
    if set(source._channel.identities()) & set(target._channel.identities()):
        raise InvalidInput(f"dataset {source.name!r} cannot be copied into itself")
    implied = source._channel.send(GetSchema()).implied
    settings["fields"], settings["implied"] = {}, [names[n] for n in implied if n in names]
    for name, field in fields.items():
        if (old := schema.fields.get(name)) is None:
            # Stored rows may lack a log, a flag or an optional field, but no other.
            optional = field.optional or (not schema.provisional and name in FLAGS)
            declared = field_to_json(dataclasses.replace(field, optional=optional))
            settings["fields"][name] = declared | schema.awaited.get(name, {})
        elif _loses(field, old):
            raise SchemaError(
                f"field {brief(name)} is {_type(field)} here and {_type(old)} in dataset "
                f"{target.name!r}: leave it out with fields=, or rename it"
            )
    try:
        target._channel.send(Configure(settings))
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
    narrower |= into.dtype_name == BFLOAT16 != field.dtype_name
    return narrower or unlike or (field.shape != into.shape and not into.lacks_shape)


def _type(field: Field) -> str:
    return f"{field.dtype_name} {list(field.shape)}"


class _Copier:
    """Sends what the target lacks of each episode, under the same row numbers."""

    def __init__(
        self, source: _Handle, target: _Handle, fields: dict[str, Field], names: dict[str, str]
    ) -> None:
        self._source, self._target = source, target
        schema = target._channel.send(GetSchema())
        # By the names to read: packed values, if the target packs them in the same way.
        self._fixed = {
            fields[old].packed_name(old)
            if fields[old].codec == schema.fields[new].codec or fields[old].is_ragged
            else old: new
            for old, new in names.items()
            if not (fields[old].mutable and schema.fields[new].mutable)
            and not fields[old].lacks_shape
        }
        # The flags of those, which say where they are absent.
        self._fixed |= {
            SET + old: SET + new
            for old, new in names.items()
            if new in self._fixed.values() and old not in FLAGS and new not in FLAGS
        }
        self._mutable = {
            old: new for old, new in names.items() if fields[old].mutable and old not in self._fixed
        }
        rewards, self._new_rewards = Schema(fields).rewards, schema.rewards
        self._rewards = rewards if [names.get(name) for name in rewards] == schema.rewards else []
        sizes = (fields[n].row_bytes if n in self._fixed else fields[n].packed_bytes for n in names)
        self._row_bytes = max(sum(sizes), (info := source.info()).stored_bytes // max(1, info.rows))
        self._fields = schema.fields
        # By the name that each is read under: the fields that may be derived after their rows went.
        self._fillers = {
            key: Filler(target._channel, new)
            for key, new in self._fixed.items()
            if new in schema.fields and schema.fields[new].derived
        }
        self._flag_of = {
            new.removeprefix(SET): key for key, new in self._fixed.items() if new.startswith(SET)
        }
        self._uploader = Uploader(target._channel, _PART_BYTES)
        self._there = {episode.id: episode for episode in target.episodes()}
        self._notes, self._target_info = CopyNotes(target._channel), target.info()
        self._mark_names = [PRIORITY, *self._mutable, *(SET + name for name in self._mutable)]
        self._stops: dict[str, int] = {}
        # The episodes that are to share a request, and their rows in all.
        self._waiting: list[EpisodeInfo] = []
        self._waiting_rows = 0
        # By id: the priorities and mutable values of the rows that were read last.
        self._marks: dict[str, Columns] = {}
        self._copied: set[str] = set()
        self._prioritised = False
        self._conflicts: dict[str, Conflict] = {}

    def add(self, episode: EpisodeInfo) -> None:
        self._stops[episode.id] = episode.first_row + episode.rows
        has_room = self._uploader.has_room
        alone = episode.id in self._there or not has_room(1, episode.rows * self._row_bytes)
        rows = self._waiting_rows + episode.rows
        if alone or not has_room(len(self._waiting) + 1, rows * self._row_bytes):
            self._flush()
        if alone:
            self._copy(episode, episode.id)
        else:
            self._waiting.append(episode)
            self._waiting_rows += episode.rows

    def finish(self) -> int:
        self._flush()
        for filler in self._fillers.values():
            filler.flush()
        self._target.flush()
        self._notes.save({*self._there, *self._copied})
        if self._conflicts:
            raise Conflict(
                f"dataset {self._target.name!r} has other episodes under {len(self._conflicts)} of "
                f"the ids, so those were not copied; the rest are. The first: "
                f"{next(iter(self._conflicts.values()))}",
                episodes=list(self._conflicts)[:100],
            )
        return len(self._copied)

    def _flush(self) -> None:
        episodes, self._waiting, self._waiting_rows = self._waiting, [], 0
        try:
            outgoing = [self._outgoing(episode, episode.id) for episode in episodes]
            if outgoing:
                self._uploader.send_together(outgoing)
        except (NotFound, InvalidInput, Conflict):
            for episode in episodes:
                self._copy(episode, episode.id)
        else:
            for sent in outgoing:
                self._copied.add(sent.id)
                self._send_marks(sent.id, sent.rows, self._marks[sent.id], is_new=True)
                self._notes.changed_tags(sent.id, sent.tags or [], [])
        self._marks.clear()

    def _copy(self, episode: EpisodeInfo, id: str) -> None:
        """Copy an episode, under another `id` if it is the rest of one that takes no more."""
        stop = episode.first_row + episode.rows
        try:
            outgoing = self._outgoing(episode, id)
            had = self._uploader.compare(self._without_derived(outgoing))
            if had.rows > stop and not episode.running:
                raise Conflict(f"episode {brief(id)} has more rows there", episode=id)
            if there := self._there.get(id) if had.rows else None:
                self._refresh(episode, there)
            else:
                self._notes.changed_tags(id, episode.tags, [])
            if 0 < had.rows < stop and (had.ended or had.rows < episode.first_row):
                # As a writer does: what was stored stays, and a new episode goes on from its end.
                first = max(had.rows - 1, episode.first_row)
                rest = dataclasses.replace(
                    episode, first_row=first, rows=stop - first, follows=None
                )
                self._copy(rest, f"{id}+{had.rows - 1}")
            else:
                for rows in self._uploader.send(outgoing, max(had.rows, episode.first_row)):
                    self._copied.add(episode.id)
                    self._send_marks(id, rows, self._marks[id], is_new=True)
        except Conflict as error:
            # Any other, such as that the target is a snapshot, would meet every episode.
            if "episode" not in error.details:
                raise
            self._conflicts.setdefault(id, error)
        except (NotFound, InvalidInput) as error:
            # A budget has erased it meanwhile, or its beginning.
            if (first := error.details.get("first_row", stop)) < stop:
                self._copy(dataclasses.replace(episode, first_row=first, rows=stop - first), id)
            elif "first_row" not in error.details and isinstance(
                error, (InvalidInput, DatasetGone)
            ):
                raise
        self._marks.pop(id, None)

    def _refresh(self, episode: EpisodeInfo, there: EpisodeInfo) -> None:
        """Send what the source has changed in the tags and rows that the target has already."""
        info, lacking = self._target_info, there.first_row - episode.first_row
        is_full = info.max_bytes or 0 < info.max_steps < info.steps + lacking
        if lacking > 0 and not is_full:
            raise Conflict(
                f"episode {brief(there.id)} lacks its first rows there: delete it and copy again",
                episode=there.id,
            )
        add, remove = self._notes.changed_tags(there.id, episode.tags, there.tags)
        if add or remove:
            self._target._channel.send(SetTags(there.id, add, merge=True, remove=remove))
        stop = min(e.first_row + e.rows for e in (episode, there))
        step = max(1, _PART_BYTES // max(1, self._row_bytes))
        for start in range(max(episode.first_row, there.first_row), stop, step):
            rows = range(start, min(start + step, stop))
            marks = _read(self._source, episode.id, rows, self._mark_names)
            self._send_marks(there.id, rows, marks, is_new=False)
            for key in self._fillers:
                self._send_derived(episode.id, there.id, rows, key)

    def _without_derived(self, episode: Episode) -> Episode:
        late = {self._fixed[key] for key in self._fillers}
        kept = {name for name in self._fixed.values() if name.removeprefix(SET) not in late}
        return dataclasses.replace(episode, read=lambda *rows: episode.read(*rows).only(kept))

    def _send_derived(self, id: str, there: str, rows: range, key: str) -> None:
        name = self._fixed[key]
        field, flag = self._fields[name], self._flag_of[name]
        here = _read(self._source, id, rows, [key, flag])
        held = _read(self._target, there, rows, [field.packed_name(name), SET + name, STEP_ID])
        values, both = field.kind.conform(name, field, here[key]), here[flag] & held[SET + name]
        if not field.kind.same(values[both], held[field.packed_name(name)][both]):
            raise Conflict(
                f"episode {brief(there)} has other values of field {brief(name)} there: drop the "
                "field there, and copy again",
                episode=there,
            )
        if (lacking := here[flag] & ~both).any():
            self._fillers[key].add(held[STEP_ID][lacking], values[lacking])

    def _outgoing(self, episode: EpisodeInfo, id: str) -> Episode:
        def read(start: int, stop: int) -> Table:
            rows = _read(
                self._source, episode.id, range(start, stop), [*self._fixed, *self._mark_names]
            )
            self._marks[id] = {name: rows[name] for name in self._mark_names}
            return Table(stop - start, {new: rows[old] for old, new in self._fixed.items()})

        rows, previous = range(episode.first_row, episode.first_row + episode.rows), episode.follows
        outgoing = Episode(id, rows, read, self._row_bytes, not episode.running, episode.tags)
        if previous and previous in self._stops:
            outgoing.follows = Link(previous, self._stops[previous])
        if rows.start and id != episode.id:
            # The rest of an episode begins with a row whose reward its first part has counted.
            columns = read(rows.start, rows.start + 1).only(self._new_rewards).columns
            outgoing.earlier_score = -_total(columns)
        elif rows.start and self._rewards:
            held = _read(self._source, episode.id, rows, self._rewards)
            outgoing.earlier_score = episode.score - _total(held)
        return outgoing

    def _send_marks(self, id: str, rows: range, marks: Columns, *, is_new: bool) -> None:
        """Priorities and mutable values go as updates, so that unset values stay unset."""
        numbers, notes = np.array(rows), self._notes
        known = {name: marks[SET + name] for name in self._mutable}
        known[PRIORITY] = (marks[PRIORITY] != 1) | notes.was_sent(id, PRIORITY, numbers)
        wanted = {name: flags.copy() for name, flags in known.items()}
        for name, flags in known.items():
            changed = notes.changed_rows(id, name, numbers[flags], marks[name][flags])
            wanted[name][flags] = changed | is_new
        # Once some are set, new rows no longer start at 1.
        self._prioritised |= bool(known[PRIORITY].any())
        wanted[PRIORITY] |= is_new and self._prioritised
        if not any(flags.any() for flags in wanted.values()):
            return
        try:
            last = self._target._channel.send(ReadRows(id, -1, None, [STEP_ID]))[STEP_ID][0]
        except NotFound:
            return
        steps = (last & ~ROW_MASK) + numbers
        for name, flags in wanted.items():
            if flags.any() and name == PRIORITY:
                self._target.update(steps[flags], priority=marks[name][flags])
            elif flags.any():
                self._target.update(steps[flags], fields={self._mutable[name]: marks[name][flags]})


def _read(handle: _Handle, id: str, rows: range, names: list[str]) -> Columns:
    return read_rows(handle._channel, ReadRows(id, rows.start, rows.stop, names))


def _total(rewards: Columns) -> float:
    return sum(float(column.sum(dtype=np.float64)) for column in rewards.values())
