"""Turns a writer's rows into uploads, and carries on when the store disagrees."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import time
import uuid
from collections.abc import Callable
from typing import Protocol

from replaysvc_client._core.identity import DatasetRef
from replaysvc_client._core.store import Store, schema_or_empty
from replaysvc_client._core.upload import Run, Upload
from replaysvc_client._write.rows import Row, RowLayout, stack
from replaysvc_client.errors import Conflict, DatasetGone, InvalidInput, NotFound, ReplayError

log = logging.getLogger("replaysvc")


_LONGEST_HEARTBEAT = 5.0


class OpenEpisode:
    """An episode as the store knows it. Only the sending thread reads or writes this."""

    id = ""
    stored = 0
    last: Row | None = None

    def restart(self) -> None:
        self.id, self.stored = "", 0


# A row of an episode, or None for its end.
Item = tuple[OpenEpisode, Row | None]


class Sending(Protocol):
    """What a row queue hands its rows to. See Sender."""

    @property
    def lead(self) -> float | None: ...

    @property
    def allowance(self) -> float: ...

    @property
    def heartbeat_due(self) -> float: ...

    def heartbeat(self) -> None: ...

    def ask_limiter(self) -> None: ...

    def send(self, parts: list[list[Item]], report: Callable[[ReplayError], None]) -> None: ...


def random_id() -> str:
    return uuid.uuid4().hex


class Sender:
    """Sends a row queue's rows to one store, and keeps their episodes from timing out."""

    def __init__(
        self, store: Store, dataset: DatasetRef, new_id: Callable[[], str] = random_id
    ) -> None:
        self._new_id = new_id
        self._store = store
        self._dataset = dataset
        self._running: set[OpenEpisode] = set()
        self._heartbeat_every = _LONGEST_HEARTBEAT
        self._touched = time.monotonic()
        # The limiter's lead at the last reply, and this writer's share of the steps it allows.
        self.lead: float | None = None
        self.allowance: float = 1

    @property
    def heartbeat_due(self) -> float:
        return self._touched + self._heartbeat_every

    def heartbeat(self) -> None:
        """Keep quiet episodes from being ended as idle. If this fails, no row is at stake."""
        if self._running:
            with contextlib.suppress(ReplayError):
                self._post([], retry_seconds=0)
        self._touched = time.monotonic()

    def ask_limiter(self) -> None:
        try:
            self._call(Upload([], [], [episode.id for episode in self._running]), None)
        except DatasetGone:
            raise
        except NotFound:
            self.allowance = 1

    def send(self, parts: list[list[Item]], report: Callable[[ReplayError], None]) -> None:
        """Store the parts, last one first, removing each when done.

        Raises if the store cannot take them now. The same parts must then be sent again,
        unchanged, since the store may have them already.
        """
        while parts:
            items = parts[-1]
            try:
                self._post(items)
                parts.pop()
            except Conflict as error:
                parts[-1] = self._carry_on(items, error, report)
            except InvalidInput as error:
                # Too large, or one row is bad: halve it until the rest gets through.
                half = len(items) // 2
                episode, row = items[0]
                if half:
                    parts[-1:] = [items[half:], items[:half]]
                    continue
                report(type(error)(f"a row was refused, and its episode ends before it: {error}"))
                # Rows on both sides of a missing one must not pass for neighbours.
                if row and episode.stored:
                    parts[-1] = [(episode, None)]
                else:
                    parts.pop()

    def _post(self, items: list[Item], retry_seconds: float | None = None) -> None:
        upload = _upload(items, self._new_id)
        now = time.monotonic()
        if now >= self.heartbeat_due:
            upload.touch = [episode.id for episode in self._running]
        if upload.runs or upload.touch:
            self._call(upload, retry_seconds)
        if upload.touch:
            self._touched = now
        for episode, row in items:
            if row:
                episode.stored += 1
                episode.last = row
                self._running.add(episode)
            else:
                episode.restart()
                self._running.discard(episode)

    def _call(self, upload: Upload, retry_seconds: float | None) -> None:
        reply = self._store.retrying_for(retry_seconds).append(self._dataset, upload)
        quarter = reply.idle_timeout / 4
        self._heartbeat_every = min(quarter or _LONGEST_HEARTBEAT, _LONGEST_HEARTBEAT)
        # Writers divide the allowance by their numbers of running episodes.
        own = max(1, len(self._running))
        share = own / max(own, reply.running_episodes)
        self.lead = reply.lead
        self.allowance = math.inf if reply.allowance is None else math.ceil(reply.allowance * share)

    def _carry_on(
        self, items: list[Item], error: Conflict, report: Callable[[ReplayError], None]
    ) -> list[Item]:
        """Move the episodes that can take no more rows to new ids."""
        ended = error.details.get("ended")
        ids = set(ended or [error.details.get("episode")])
        episodes = {episode: None for episode, _ in items if episode.id in ids}
        if not episodes:
            raise error
        fields = schema_or_empty(self._store, self._dataset).fields
        if ended:
            log.warning("%d idle episodes were ended; their rows go on in new ones", len(episodes))
        else:
            report(Conflict(f"{error}; the writer goes on in a new episode", **error.details))
        openings: list[Item] = []
        for episode in episodes:
            if episode.stored and episode.last:
                # Row 0 repeats the last observation; the store zero-fills what led to it.
                layout, values = episode.last
                kept = {
                    name: value
                    for name, value in zip(layout.names, values, strict=True)
                    if name not in ("reward", "discount")
                    and (name not in fields or fields[name].role not in ("action", "log"))
                }
                opening = RowLayout(tuple(kept), layout.untyped, layout.arrays, layout.nbytes)
                openings.append((episode, Row(opening, list(kept.values()))))
            episode.restart()
            self._running.discard(episode)
        return openings + items


def _upload(items: list[Item], new_id: Callable[[], str]) -> Upload:
    by_episode: dict[OpenEpisode, list[tuple[int, Row]]] = {}
    ending = set()
    tick = 0
    for episode, row in items:
        rows = by_episode.setdefault(episode, [])
        if row:
            rows.append((tick, row))
            tick += 1
        else:
            ending.add(episode)
    numbers: dict[RowLayout, int] = {}
    tables: list[list[Row]] = []
    runs = []
    for episode, rows in by_episode.items():
        episode.id = episode.id or new_id()
        offset = episode.stored
        for layout, group in itertools.groupby(rows, lambda entry: entry[1].layout):
            ticks, members = zip(*group, strict=True)
            number = numbers.setdefault(layout, len(tables))
            if number == len(tables):
                tables.append([])
            tables[number] += members
            runs.append(Run(episode.id, offset, number, len(members), False, (ticks[0], ticks[-1])))
            offset += len(members)
        if episode in ending and rows:
            runs[-1] = runs[-1]._replace(end=True)
        elif episode in ending and offset:
            runs.append(Run(episode.id, offset, 0, 0, True))
    return Upload([stack(rows) for rows in tables], runs)
