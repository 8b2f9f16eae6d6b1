"""The queue of a client's updates to priorities and mutable values."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaysvc_client._write.queue import SendQueue
from replaysvc_core.errors import DatasetGone, NotFound, ReplayError, SchemaError, TooLarge
from replaysvc_core.requests import Channel, GetSchema, UpdateSteps
from replaysvc_core.schema import Schema
from replaysvc_core.threads import OnDemand
from replaysvc_core.update import Update, join_updates

log = logging.getLogger("replaysvc")

# Joining larger updates would cost more in copying than it saves in requests.
_UPDATE_REQUEST_BYTES = 4 << 20
_UPDATE_QUEUE_BYTES = 256 << 20
_IDLE_SECONDS = 5.0


class _Queued(NamedTuple):
    """An update, and the dataset whose step ids it has."""

    channel: Channel
    update: Update


class UpdateQueue(SendQueue[_Queued]):
    """A client's updates to the datasets of one name, on their way to the store.

    Its thread runs only while there has lately been something to send.
    """

    def __init__(self) -> None:
        super().__init__("updates", OnDemand("replaysvc-updater", ends=True))
        self._schemas = weakref.WeakKeyDictionary[Channel, Schema]()
        # Among callers only: the sending thread never takes it.
        self._adding = threading.RLock()
        self._gone = weakref.WeakSet[Channel]()

    def forget_schema(self) -> None:
        self._schemas.clear()

    def put(self, channel: Channel, update: Update) -> None:
        with self._unless_gone(channel):
            update = self._checked(channel, update)
            self._raise_stored()
            if self._bytes >= _UPDATE_QUEUE_BYTES:
                self._wait_for(lambda: self._bytes < _UPDATE_QUEUE_BYTES, "the queue is full")
            if len(update.step_id):
                with self._adding:
                    self._add([_Queued(channel, update)], 1, update.nbytes)
                self._wake()

    def flush(self) -> None:
        items = self._last_items()
        self._wait_for(lambda: not items, "flush is waiting")
        self._raise_stored()

    def close(self) -> None:
        if self._pid == os.getpid():
            self.flush()

    @contextlib.contextmanager
    def _unless_gone(self, channel: Channel) -> Iterator[None]:
        """A deleted dataset's steps are erased ones, and so are passed over."""
        try:
            yield
        except DatasetGone as error:
            if channel not in self._gone:
                self._gone.add(channel)
                log.warning("updates are passed over: %s", error)

    def _checked(self, channel: Channel, update: Update) -> Update:
        """A private copy in the schema's types, so that a bad value raises in its own call."""
        if update.fields:
            try:
                update = update.conformed(self._schemas.get(channel) or Schema())
            except SchemaError:
                try:
                    schema = self._schemas[channel] = channel.send(GetSchema())
                except DatasetGone:
                    raise
                except NotFound:
                    schema = Schema()
                update = update.conformed(schema)
        return update.take(np.arange(len(update.step_id)))

    def _run(self) -> None:
        idle = 0.0 if threading.current_thread() is threading.main_thread() else _IDLE_SECONDS
        while self._added.wait_for(self._entries.__len__, idle):
            self._send_next()

    def _send_next(self) -> None:
        channel, updates = self._next_request()
        count = len(updates)
        try:
            with self._unless_gone(channel):
                self._send(channel, updates)
        except Exception as error:
            kind = type(error) if isinstance(error, ReplayError) else ReplayError
            details = getattr(error, "details", {})
            self._report(kind(f"an earlier update was not stored: {error}", **details))
            if kind.status >= 500:
                # Each of those that wait would only fail as slowly.
                count = len(self._entries)
        self._finish(count)

    def _next_request(self) -> tuple[Channel, list[Update]]:
        """The oldest update, with the neighbours that set the same things."""
        (channel, first), *others = (items[0] for items, *_ in self._entries.copy())
        updates, size, sets = [first], first.nbytes, first.arrays.keys()
        for other_channel, update in others:
            size += update.nbytes
            if size > _UPDATE_REQUEST_BYTES or (other_channel, update.arrays.keys()) != (
                channel,
                sets,
            ):
                break
            updates.append(update)
        return channel, updates

    def _send(self, channel: Channel, updates: list[Update]) -> None:
        try:
            self._post(channel, join_updates(updates))
        except ReplayError as error:
            if len(updates) == 1 or error.status != 400:
                raise
            # One is bad, and must not take the others with it.
            errors = []
            for update in updates:
                try:
                    self._post(channel, update)
                except ReplayError as refusal:
                    errors.append(refusal)
            if errors:
                raise errors[0] from None

    def _post(self, channel: Channel, update: Update) -> None:
        try:
            channel.send(UpdateSteps(update))
        except TooLarge:
            if len(update.step_id) < 2:
                raise
            for half in np.array_split(np.arange(len(update.step_id)), 2):
                self._post(channel, update.take(half))
