"""Turns a writer's rows into uploads, and carries on when the store disagrees."""

from __future__ import annotations

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable
from typing import Literal, Protocol

from replaysvc_client._write.episodes import OpenEpisodes
from replaysvc_client._write.packing import Packer
from replaysvc_client._write.pending import Pending
from replaysvc_core.errors import Conflict, DatasetGone, InvalidInput, NotFound, ReplayError
from replaysvc_core.fields.names import is_outcome
from replaysvc_core.requests import Append, Channel, schema_or_empty
from replaysvc_core.upload import UPLOAD_BYTES, Runs, Upload

log = logging.getLogger("replaysvc")


_LONGEST_HEARTBEAT = 5.0


class Sending(Protocol):
    """What a row queue hands its rows to. See Sender."""

    @property
    def lead(self) -> float | None: ...

    @property
    def allowance(self) -> float: ...

    @property
    def heartbeat_due(self) -> float: ...

    @property
    def request_bytes(self) -> int: ...

    def id_of(self, episode: int) -> str | None: ...

    def heartbeat(self) -> None: ...

    def ask_limiter(self) -> None: ...

    def send(
        self, parts: list[Pending], report: Callable[[ReplayError], None], can_wait: bool
    ) -> None: ...

    def hurry(self) -> None: ...


def random_id() -> str:
    return secrets.token_hex(16)


class Sender:
    """Sends a row queue's rows to one store, and keeps their episodes from timing out."""

    def __init__(self, channel: Channel, new_id: Callable[[], str] = random_id) -> None:
        self._channel = channel
        self._open = OpenEpisodes(new_id)
        self._packer = Packer(channel)
        self._heartbeat_every = _LONGEST_HEARTBEAT
        self._touched = time.monotonic()
        # The limiter's lead at the last reply, and this writer's share of the steps it allows.
        self.lead: float | None = None
        self.allowance: float = 1
        # The writer's share of the store's running episodes.
        self.share = 1.0
        self.request_bytes = UPLOAD_BYTES
        self._may_be_waiting = False

    @property
    def heartbeat_due(self) -> float:
        return self._touched + self._heartbeat_every

    def id_of(self, episode: int) -> str | None:
        """The id of a writer's running episode, once the store has it. Any thread may ask."""
        return self._open.stored_ids.get(episode)

    def heartbeat(self) -> None:
        """Keep quiet episodes from being ended as idle. If this fails, no row is at stake."""
        if running := self._open.running():
            with contextlib.suppress(ReplayError):
                self._call(Upload([], Runs.of([]), running), retry_seconds=0)
        self._touched = time.monotonic()

    def ask_limiter(self, retry_seconds: float | None = None) -> None:
        try:
            self._call(Upload([], Runs.of([]), self._open.running(), held=True), retry_seconds)
        except DatasetGone:
            raise
        except NotFound:
            self.allowance = 1

    def hurry(self) -> None:
        """Have the server store at once an upload that waits there for others. For any thread."""
        if self._may_be_waiting:
            with contextlib.suppress(ReplayError):
                self._channel.send(Append(Upload([], Runs.of([]), unique_ids=True), "now"), 0)

    def send(
        self, parts: list[Pending], report: Callable[[ReplayError], None], can_wait: bool
    ) -> None:
        """Store the parts, last one first, removing each when done.

        Raises if the store cannot take them now. The same parts must then be sent again,
        unchanged, since the store may have them already.
        """
        while parts:
            pending = parts[-1]
            self._open.take_tags(pending)
            try:
                self._post(pending, can_wait)
                parts.pop()
            except Conflict as error:
                parts[-1] = self._carry_on(pending, error, report)
            except InvalidInput as error:
                # Too large, or one row is bad: halve it until the rest gets through.
                if len(pending) > 1:
                    parts[-1:] = reversed(pending.halves())
                    continue
                report(type(error)(f"a row was refused, and its episode ends before it: {error}"))
                # Rows on both sides of a missing one must not pass for neighbours.
                if len(pending.episode):
                    self._open.lose(pending)
                    parts[-1] = Pending.ending(pending.episode)
                else:
                    parts.pop()

    def _post(self, pending: Pending, can_wait: bool) -> None:
        upload, note_stored = self._open.upload(pending)
        now = time.monotonic()
        if now >= self.heartbeat_due:
            upload.touch = self._open.running()
        if upload.runs or upload.touch:
            upload.tables = self._packer.packed(upload.tables, upload.runs)
            self._may_be_waiting = can_wait
            try:
                self._call(upload, None, "soon" if can_wait else "now")
            finally:
                self._may_be_waiting = False
        if upload.touch:
            self._touched = now
        note_stored()

    def _call(
        self,
        upload: Upload,
        retry_seconds: float | None,
        merge: Literal["now", "soon"] | None = None,
    ) -> None:
        upload.unique_ids = True
        reply = self._channel.send(Append(upload, merge), retry_seconds)
        quarter = reply.idle_timeout / 4
        self._heartbeat_every = min(quarter or _LONGEST_HEARTBEAT, _LONGEST_HEARTBEAT)
        # Writers divide the allowance by their numbers of running episodes.
        open_here = max(1, self._open.count)
        share = self.share = open_here / max(open_here, reply.running_episodes)
        self.lead, self.request_bytes = reply.lead, reply.request_bytes
        self.allowance = math.inf if reply.allowance is None else math.ceil(reply.allowance * share)

    def _carry_on(
        self, pending: Pending, error: Conflict, report: Callable[[ReplayError], None]
    ) -> Pending:
        """Move the episodes that can take no more rows to new ids."""
        ended = error.details.get("ended")
        episodes = self._open.numbers(ended or [error.details.get("episode", "")])
        if not len(episodes):
            raise error
        schema = schema_or_empty(self._channel)
        if ended:
            log.warning("%d idle episodes were ended; their rows go on in new ones", len(episodes))
        else:
            report(Conflict(f"{error}; the writer goes on in a new episode", **error.details))
        openings = []
        for table, members in self._open.restart(episodes):
            # Row 0 repeats the last observation; no step led to it.
            kept = [
                name
                for name in table.columns
                if not (schema.role_of(name) == "log" or is_outcome(name, schema.role_of(name)))
            ]
            openings.append(Pending.of(table.only(kept), members))
        return Pending.join([*openings, pending])
