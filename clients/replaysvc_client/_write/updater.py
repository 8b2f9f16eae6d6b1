"""Sends a dataset's updates in the background, in order."""

from __future__ import annotations

import collections
import os
import threading

import numpy as np

from replaysvc_client._core.schema import Schema
from replaysvc_client._core.store import Transport, log
from replaysvc_client._core.update import Update, join_updates
from replaysvc_client._write.queue import at_exit
from replaysvc_client._write.rows import fetch_schema
from replaysvc_client.errors import ReplayError, SchemaError, TooLarge

_REQUEST_BYTES = 32 << 20
_QUEUE_BYTES = 256 << 20
_IDLE_SECONDS = 5.0
_LOG_EVERY = 30.0


class Updater:
    """Its thread runs only while there has lately been something to send."""

    def __init__(self, transport: Transport, dataset: str) -> None:
        self._transport = transport
        self._dataset = dataset
        self._schema = Schema()
        self._pid = os.getpid()
        # Protects everything below, and wakes both the thread and whoever waits for it.
        self._changed = threading.Condition()
        self._queue: collections.deque[Update] = collections.deque()
        self._bytes = self._queued = self._done = 0
        self._running = False
        # Updates were lost to this. It stays until a caller has seen it.
        self._error: ReplayError | None = None

    def forget_schema(self) -> None:
        self._schema = Schema()

    def checked(self, update: Update) -> Update:
        """A private copy in the schema's types, so that a bad value raises in its own call."""
        if update.fields:
            try:
                update = update.conformed(self._schema)
            except SchemaError:
                self._schema = fetch_schema(self._transport, self._dataset)
                update = update.conformed(self._schema)
        return update.take(np.arange(len(update.step_id)))

    def put(self, update: Update) -> None:
        with self._changed:
            self._raise_stored()
            while self._bytes >= _QUEUE_BYTES:
                self._wait("the queue of updates is full")
            if not len(update.step_id):
                return
            self._bytes += update.nbytes
            self._queued += 1
            self._queue.append(update)
            self._changed.notify_all()
            if not self._running:
                self._running = True
                self._cancel_exit = at_exit(self._at_exit)
                threading.Thread(target=self._run, name="replaysvc-updater", daemon=True).start()

    def flush(self) -> None:
        with self._changed:
            target = self._queued
            while self._done < target:
                self._wait("flush is waiting")
            self._raise_stored()

    def close(self) -> None:
        if self._pid == os.getpid():
            self.flush()

    def _at_exit(self) -> None:
        try:
            self.close()
        except ReplayError as error:
            log.error("%s", error)

    def _wait(self, why: str) -> None:
        if not self._changed.wait(_LOG_EVERY):
            log.warning("%s: %d updates are not stored yet", why, self._queued - self._done)

    def _raise_stored(self) -> None:
        if self._error:
            error, self._error = self._error, None
            raise error

    def _run(self) -> None:
        while updates := self._next_request():
            failure = None
            try:
                self._send(updates)
            except Exception as error:
                kind = type(error) if isinstance(error, ReplayError) else ReplayError
                details = getattr(error, "details", {})
                failure = kind(f"an earlier update was not stored: {error}", **details)
            with self._changed:
                if failure and failure.status >= 500:
                    # Each of those that wait would only fail as slowly.
                    updates += self._queue
                    self._queue.clear()
                self._error = self._error or failure
                self._bytes -= sum(update.nbytes for update in updates)
                self._done += len(updates)
                self._changed.notify_all()

    def _next_request(self) -> list[Update]:
        """Neighbours that set the same things; none if the thread should end."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                self._running = False
                self._cancel_exit()
                return []
            updates = [self._queue.popleft()]
            size, sets = updates[0].nbytes, updates[0].to_frame().arrays.keys()
            while self._queue and self._queue[0].to_frame().arrays.keys() == sets:
                if (size := size + self._queue[0].nbytes) > _REQUEST_BYTES:
                    break
                updates.append(self._queue.popleft())
            return updates

    def _send(self, updates: list[Update]) -> None:
        try:
            self._post(join_updates(updates))
        except ReplayError as error:
            if len(updates) == 1 or error.status != 400:
                raise
            # One is bad, and must not take the others with it.
            errors = []
            for update in updates:
                try:
                    self._post(update)
                except ReplayError as own:
                    errors.append(own)
            if errors:
                raise errors[0] from None

    def _post(self, update: Update) -> None:
        half = len(update.step_id) // 2
        if not half or update.nbytes <= 2 * _REQUEST_BYTES:
            try:
                self._transport.call("update", {"name": self._dataset}, update.to_frame())
                return
            except TooLarge:
                if not half:
                    raise
        self._post(update.take(slice(half)))
        self._post(update.take(slice(half, None)))
