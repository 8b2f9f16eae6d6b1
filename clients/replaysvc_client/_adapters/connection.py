"""A run's dataset: whose it is, its checkpoints, and the writer and streams that use it."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing.context
import multiprocessing.sharedctypes
import os
import re
import secrets
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from replaysvc_client import Client, Conflict, Dataset, InvalidInput, NotFound, Writer, connect
from replaysvc_client._adapters.origin import origin
from replaysvc_core.checks import brief, check_count, check_name

log = logging.getLogger("replaysvc")

Path = str | os.PathLike[str]
# Batches that were fetched ahead are dropped once this share of the dataset is added in one go.
_STALE_SHARE = 0.01
_STAMP = re.compile(r"-\d{8}-\d{6}-[0-9a-f]{6}")
_CHECKPOINT = "checkpoint"
_OF_A_PROCESS = ("_client", "_data", "_writer", "_streams")


class _Batches(Protocol):
    """A stream of batches, or of transitions."""

    def __next__(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


def new_name(like: str) -> str:
    """A name that no other run has: this one, with the time and a random part."""
    stem = _STAMP.sub("", like.partition("@")[0])
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


class Connection:
    """An adapter's dataset, writer and streams, which each process opens when it needs them."""

    _client: Client | None
    _data: Dataset | None
    _writer: Writer | None
    _streams: dict[Hashable, _Batches]
    # The dataset's size when a stream was last opened, and the rows added since then.
    _steps: int
    _added: int
    # Of those, the ones since the last batch.
    _just_added: int

    def __init__(
        self,
        kind: str,
        budget: float,
        writing: Mapping[str, Any] | None = None,
        about: Mapping[str, Any] | None = None,
        /,
        *,
        store: Path | None = None,
        name: str | None = None,
        resume: bool = False,
        keep_checkpoints: int | None = None,
        token: str | None = None,
        retry_seconds: float | None = 60,
        address_file: Path | None = None,
        ca_file: Path | None = None,
        **unknown: Any,
    ) -> None:
        """`writing` is for `Dataset.writer`, and the keywords are those of `Adapter`."""
        if unknown:
            raise InvalidInput(f"the {kind} adapter does not take {', '.join(unknown)}")
        self._name = check_name(name, "name") if name else new_name(kind)
        self.budget, self._writing = int(budget), dict(writing or {})
        self.about = {"adapter": kind, **(about or origin())}
        self.address: dict[str, Any] = {"url": store, "token": token, "address_file": address_file}
        self.address |= {"retry_seconds": retry_seconds, "ca_file": ca_file}
        self.resume, self._keep = bool(resume), keep_checkpoints
        if keep_checkpoints is not None:
            check_count(keep_checkpoints, "keep_checkpoints", 1)
        # The full names of the snapshots that count toward that, oldest first.
        self._checkpoints: list[str] = []
        # A dataset's `about` has this id while it is this run's, in any of the run's processes.
        self._run, self._maker = secrets.token_hex(8), os.getpid()
        self._may_add, self._announced = bool(resume or not name), ""
        self._is_confirmed = True
        # Once the run has a dataset of its own: the id and its name, for child processes to read.
        self._shared: Any = None
        self._forget()

    @property
    def name(self) -> str:
        if self._pid != os.getpid():
            self._forget()
        if self._shared is not None:
            run, _, name = self._shared.value.decode().partition(" ")
            self._may_add |= run == self._run
            if run == self._run and name != self._name:
                self._leave()
                self._name = name
        return self._name

    @property
    def client(self) -> Client:
        if self._pid != os.getpid():
            self._forget()
        self._client = self._client or connect(**self.address)
        return self._client

    @property
    def data(self) -> Dataset:
        """A dataset that exists keeps its settings until it is written to."""
        name = self.name
        if self._data is None:
            data = self.client.dataset(name)
            try:
                data.info()
            except NotFound:
                if "@" in name:
                    raise
                data = self.configure(about=self.about, max_steps=self.budget, erase="rows")
                self._announce(data)
            self._data = data
        return self._data

    @property
    def has_writer(self) -> bool:
        return bool(self.name and self._writer)

    @property
    def unblocked(self) -> dict[str, Any]:
        """The options of a stream whose thread also collects, and so must not wait for rows."""
        return {"limited": False, "timeout": self.address["retry_seconds"]}

    @property
    def prefetch(self) -> int:
        """How many small batches to fetch ahead: enough for speed, and few beside the dataset."""
        return min(max(self._steps // 100, 2), 256)

    def writer(self, declare: Callable[[], object] | None = None) -> Writer:
        """Opening one claims the dataset, calls `declare`, and applies the budget.

        Raises:
            Conflict: The dataset has another run's rows.
        """
        if not (self.name and self._writer):
            self._claim()
            if declare:
                declare()
            self._data = self.configure(max_steps=self.budget, erase="rows")
            self._writer = self._data.writer(**self._writing)
        return self._writer

    def configure(self, **settings: Any) -> Dataset:
        return self.client.dataset(self.name, **settings)

    def note(self, **about: Any) -> None:
        """Add to the dataset's `about`."""
        if (old := self.data.info().about) | about != old:
            self.configure(about=old | about)

    def share(self) -> None:
        """Have child processes follow this one to another dataset, after a load or a reset."""
        self._shared = multiprocessing.sharedctypes.RawArray("c", 4096)

    def check_is_own(self) -> None:
        """Raise Conflict if rows that are added would join those of another run."""
        info = self.data.info()
        if info.rows and not (self._owns() or info.about.get("run") == self._run):
            raise self._taken(f"has {info.rows} rows of an earlier run")

    def wrote(self, rows: int) -> None:
        self._added += rows
        self._just_added += rows
        if not self._is_confirmed:
            # Of two runs that have claimed one empty dataset at once, the later goes on.
            claimant = self.flushed().info().about.get("run", self._run)
            self._is_confirmed, self._may_add = True, claimant == self._run
            if not self._may_add:
                self._leave()
                self._tell_children("")
                raise self._taken("has just been taken by another run")

    def flush(self) -> None:
        if self.name and self._data:
            if self._writer:
                self._writer.flush()
            self._data.flush()

    def flushed(self) -> Dataset:
        """The dataset, once it has all the rows and updates that it has been given."""
        self.flush()
        return self.data

    def batch(self, key: Hashable, open_stream: Callable[[Dataset], _Batches]) -> dict[str, Any]:
        """The next batch of the stream with this key.

        Streams fetch ahead, and so lag a little. They begin anew after a large addition, and
        whenever as many rows have come as the dataset had.
        """
        data = self.data
        if self._just_added > _STALE_SHARE * self._steps or self._added > self._steps:
            self._close_streams()
        if key not in self._streams:
            self._steps, self._added = self.flushed().info().steps, 0
            self._streams[key] = open_stream(data)
        self._just_added = 0
        try:
            return next(self._streams[key])
        except BaseException:
            self._close_streams(key)
            raise

    def save(self) -> dict[str, Any]:
        """Take a snapshot, and say where it is."""
        data, (name, _, snapshot) = self.flushed(), self.name.partition("@")
        if not snapshot:
            if self.resume and not self._checkpoints:
                earlier = (
                    s.name for s in data.snapshots() if _STAMP.sub("", s.name) == _CHECKPOINT
                )
                self._checkpoints = [f"{name}@{each}" for each in earlier]
            self._checkpoints.append(data.snapshot(snapshot := new_name(_CHECKPOINT)).name)
            while self._keep and len(self._checkpoints) > self._keep:
                dataset, _, oldest = self._checkpoints[0].partition("@")
                with contextlib.suppress(NotFound):
                    self.client.dataset(dataset).delete_snapshot(oldest)
                del self._checkpoints[0]
        where = {key: _plain(self.address[key]) for key in ("url", "address_file")}
        if not any(where.values()):
            where["url"] = os.environ.get("REPLAYSVC_STORE")
        return {"name": name, "snapshot": snapshot} | {k: v for k, v in where.items() if v}

    def load(self, state: Mapping[str, Any]) -> None:
        """A state of release 0.1.0 has no snapshot, and stands for the dataset as it is now."""
        if not isinstance(state, Mapping) or not isinstance(state.get("name"), str):
            raise InvalidInput(f"expected what an adapter has saved, got {brief(state)}")
        if not (self.address["url"] or self.address["address_file"] or _named_store()):
            self.address |= {key: state.get(key) for key in ("url", "address_file")}
        name, snapshot = state["name"], state.get("snapshot")
        saved = self.client.dataset(f"{name}@{snapshot}" if snapshot else name)
        try:
            saved.info()
        except NotFound:
            raise NotFound(
                f"this checkpoint's rows are in {saved.name!r}, which {self.client} does not have. "
                "Name the store that has it, unless it was deleted, as keep_checkpoints does"
            ) from None
        self._leave()
        if name == self.name and self.resume and snapshot:
            replaced = self.client.dataset(name).restore(snapshot)
            log.warning("%s is back at %s; its later rows are in %r", name, snapshot, replaced.name)
        elif snapshot or name != self.name:
            try:
                fork = saved.fork(self.name.partition("@")[0])
            except Conflict:
                fork = saved.fork(new_name(self.name))
            self.move_to(fork.name)
            self.note(**self.about, run=self._run, loaded=saved.name)
            self._announce(fork)
        self._may_add = True
        self._tell_children(self._name)

    def start_anew(self) -> None:
        self.move_to(new_name(self.name))

    def move_to(self, name: str) -> None:
        """Go on in this dataset, which is the run's own."""
        self._leave()
        self._name, self._may_add = name, True
        self._is_confirmed = True
        self._tell_children(name)

    def renew(self) -> None:
        """Make one that was saved another run's. `REPLAYSVC_STORE` wins over its address."""
        self._run, self._maker = secrets.token_hex(8), os.getpid()
        self.about |= origin()
        if _named_store():
            self.address |= {"url": None, "address_file": None}

    def close(self) -> None:
        """End the running episodes, store all that is queued, and let go of the store."""
        if self._client and self._pid == os.getpid():
            self._close_streams()
            self._client.close()
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in _OF_A_PROCESS}
        # A copy must not delete the checkpoints that the original still counts.
        state |= {"address": self.address | {"token": None}, "_checkpoints": []}
        return state | ({} if multiprocessing.context.get_spawning_popen() else {"_shared": None})

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_address" in state:  # As release 0.1.0 saved it.
            keys = "store", "token", "retry_seconds", "address_file"
            writing = state["_writing"]
            writing |= {"aligned": "action"} if writing.pop("action", None) else {}
            given = dict(zip(keys, state["_address"], strict=False), name=state["name"])
            state = vars(Connection("0.1.0", state["_settings"]["max_steps"], writing, **given))
        vars(self).update(state)
        self._forget()

    def _claim(self) -> None:
        self.check_is_own()
        if not (info := self.data.info()).rows and info.about.get("run") != self._run:
            self.configure(about=info.about | self.about | {"run": self._run})
            if self.data.info().rows and not self._owns():
                self.configure(about=info.about)
                raise self._taken("has just been taken by another run")
            self._is_confirmed = self._may_add
        self._tell_children(self.name)
        self._announce(self.data)

    def _owns(self) -> bool:
        """Reading the name finds out what the run's other processes have claimed."""
        return bool(self.name and self._may_add)

    def _tell_children(self, name: str) -> None:
        if self._shared is not None:
            self._shared.value = f"{self._run} {name}".encode() if name else b""

    def _taken(self, why: str) -> Conflict:
        return Conflict(
            f"dataset {self.name!r} {why}, which this run's rows would be mixed with. Leave out "
            "name= to get a new dataset; to go on with this one, load a checkpoint or pass "
            "resume=True"
        )

    def _announce(self, data: Dataset) -> None:
        if self._announced != data.name and self._maker == os.getpid():
            self._announced = data.name
            log.warning("this run's replay is %r", data)

    def _leave(self) -> None:
        """Be done with the dataset, and keep the client."""
        if self._pid == os.getpid() and self._data:
            self._close_streams()
            writer, data, self._writer, self._data = self._writer, self._data, None, None
            if writer:
                writer.close()
            data.flush()

    def _close_streams(self, *keys: Hashable) -> None:
        """Those with these keys, or else all."""
        for key in keys or list(self._streams):
            if stream := self._streams.pop(key, None):
                stream.close()

    def _forget(self) -> None:
        self._pid, self._streams = os.getpid(), {}
        self._client = self._data = self._writer = None
        self._steps = self._added = self._just_added = 0


def _named_store() -> bool:
    return bool(os.environ.get("REPLAYSVC_STORE", "").strip())


def _plain(address: Any) -> Any:
    if isinstance(address, (list, tuple)):
        return [os.fspath(part) for part in address]
    return address and os.fspath(address)
