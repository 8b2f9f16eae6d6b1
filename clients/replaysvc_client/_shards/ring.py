"""The shards: which is home to what, and which are answering."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Container
from typing import Any, TypeVar

import numpy as np

from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput, ReplayError, Unreachable
from replaysvc_core.identity import DatasetRef
from replaysvc_core.requests import Ping, R, Request, Store
from replaysvc_core.threads import Runner
from replaysvc_core.update import MAX_SERIALS, NO_STEP, ROW_BITS

log = logging.getLogger("replaysvc")


T = TypeVar("T")
_PROBE_EVERY = 0.25
# How long a read waits for a shard before it goes on without, where that is allowed.
_GRACE_SECONDS = 3.0


class Shard:
    """A `Store` that remembers whether its server answered."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lost = self._closed = False
        self._prober: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self._store,)

    def __repr__(self) -> str:
        return repr(self._store)

    def send(self, ref: DatasetRef, request: Request[R], retry_seconds: float | None = None) -> R:
        lost = False
        try:
            return self._store.send(ref, request, retry_seconds)
        except (Unreachable, KeyboardInterrupt) as error:
            lost = self._lost or isinstance(error, Unreachable)
            raise
        finally:
            if lost != self._lost:
                self._lost = lost
                log.warning("shard %s %s", self, "is lost" if lost else "is back")
                self.is_lost()

    def close(self) -> None:
        self._closed = True
        self._store.close()

    def is_lost(self) -> bool:
        """Never blocks. A lost shard is looked for in the background, until it is back."""
        if self._lost and not (self._prober and self._prober.is_alive()):
            self._prober = threading.Thread(
                target=Shard._probe, args=[weakref.ref(self)], name="replaysvc-probe", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # The process is exiting.
                self._prober.start()
        return self._lost

    @staticmethod
    def _probe(reference: Callable[[], Shard | None]) -> None:
        while (shard := reference()) and not shard._closed and not shard.answers():
            del shard
            time.sleep(_PROBE_EVERY)

    def answers(self) -> bool:
        with contextlib.suppress(ReplayError):
            self.send(DatasetRef(""), Ping(), 0)
        return not self._lost


class _Optional:
    """A shard for reads that may go on without it."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def __repr__(self) -> str:
        return repr(self._shard)

    def close(self) -> None:
        self._shard.close()

    def send(self, ref: DatasetRef, request: Request[R], retry_seconds: float | None = None) -> R:
        if self._shard.is_lost():
            raise Unreachable(f"shard {self._shard} is lost")
        return self._shard.send(ref, request, _GRACE_SECONDS)


class Ring:
    """A store's shards in order. It maps episodes and step ids to shards, and tracks lost ones."""

    def __init__(self, stores: list[Store], allow_lost: bool, retry_seconds: float | None) -> None:
        self.shards = [Shard(store) for store in stores]
        self.allow_lost = allow_lost
        self._retry_seconds = math.inf if retry_seconds is None else retry_seconds
        # For how long to wait for a shard before seeing whether it is lost.
        self.grace_seconds = _GRACE_SECONDS
        # The same shards for reads, which may go on without one.
        self.readers: list[Store] = [_Optional(s) if allow_lost else s for s in self.shards]
        # Rises whenever this client may have changed a dataset's fields, or learnt of new ones.
        self.changes = 0
        # For work on all shards that Ctrl-C must not leave half done.
        self.runner = Runner()

    def __len__(self) -> int:
        return len(self.shards)

    def __repr__(self) -> str:
        return ",".join(map(repr, self.shards))

    def close(self) -> None:
        for shard in self.shards:
            shard.close()

    def home(self, episode: str) -> int:
        """Stored episodes are looked for by this hash, so it can never change."""
        digest = hashlib.blake2b(episode.encode(), digest_size=8, person=b"shard").digest()
        return int.from_bytes(digest, "little") % len(self)

    def new_id(self, number: int) -> str:
        """A random id whose home is this shard."""
        while self.home(episode := uuid.uuid4().hex) != number:
            pass
        return episode

    def live(self, first: int, checked: set[int], shunned: Container[int] = ()) -> int:
        """The first shard from this one on that answers. Those in `checked` just have."""
        in_turn = ((first + step) % len(self) for step in range(len(self)))
        numbers = sorted(in_turn, key=lambda number: number in shunned)

        def attempt() -> int | None:
            for number in numbers:
                shard = self.shards[number]
                if number in checked or (not shard.is_lost() and shard.answers()):
                    checked.add(number)
                    return number
            return None

        return self.until_one_answers(attempt)

    def can_skip(self, number: int) -> bool:
        """Whether a shard is lost, and this client may go on without it. Never blocks."""
        return self.allow_lost and self.shards[number].is_lost()

    def global_ids(self, steps: Array, number: int) -> Array:
        """Shards count their serials apart, so each gets every Nth of the client's."""
        serials, rows = np.divmod(steps, 1 << ROW_BITS)
        if int(serials.max(initial=0)) * len(self) + number >= MAX_SERIALS:
            raise ReplayError(
                f"shard {self.shards[number]} has used more serials than the step ids of "
                f"{len(self)} shards can hold: export the dataset, and import it under a new name"
            )
        return np.where(
            steps == NO_STEP, NO_STEP, (serials * len(self) + number) << ROW_BITS | rows
        )

    def local_ids(self, steps: Array) -> tuple[Array, Array]:
        """Each step's shard, and its id there."""
        serials, rows = np.divmod(steps, 1 << ROW_BITS)
        return serials % len(self), serials // len(self) << ROW_BITS | rows

    def until_one_answers(
        self, attempt: Callable[[], T | None], retry_seconds: float | None = None
    ) -> T:
        deadline = time.monotonic() + min(
            self._retry_seconds, math.inf if retry_seconds is None else retry_seconds
        )
        while (result := attempt()) is None:
            if time.monotonic() >= deadline:
                raise Unreachable(f"cannot reach any of the shards {self.shards}")
            time.sleep(_PROBE_EVERY / 5)
        return result


def no_chains(what: str, shards: int) -> InvalidInput:
    return InvalidInput(
        f"{what} needs a dataset on one server: shards keep no chains, since an environment's "
        "episodes are dealt out among them",
        shards=shards,
    )
