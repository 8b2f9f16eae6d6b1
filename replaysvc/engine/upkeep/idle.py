"""Finds the running episodes whose writers have been silent for too long."""

import logging
import time

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.storage.records import Append, Entries
from replaysvc_core.arrays import Array

log = logging.getLogger("replaysvc")


class IdleEpisodes:
    """Looks through a catalog's running episodes only when one of them could be idle."""

    def __init__(self, name: str, catalog: Catalog) -> None:
        self._name, self._catalog = name, catalog
        # No episode can be idle for this timeout before this time.
        self._none_idle = 0.0, 0.0

    def slots(self, now: float) -> Array:
        timeout, table = self._catalog.settings.idle_timeout, self._catalog.table
        if not timeout or (self._none_idle[0] == timeout and now < self._none_idle[1]):
            return np.zeros(0, np.int64)
        with self._catalog.lock:
            slots = np.flatnonzero(table.running)
            heard = table.heard[slots]
        self._none_idle = timeout, heard.min(initial=time.monotonic()) + timeout
        return np.asarray(slots[now - heard >= timeout])

    def ending(self, now: float) -> Append | None:
        """The record that ends them as truncated."""
        table, slots = self._catalog.table, self.slots(now)
        if not len(slots):
            return None
        log.info("dataset %r: ending %d idle episodes as truncated", self._name, len(slots))
        return Append(time.time(), [], Entries.ending(table.serial[slots], table.stop[slots]))
