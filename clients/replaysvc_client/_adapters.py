"""What the trainers' adapters share: their connection, and a way to write transitions as rows."""

from __future__ import annotations

import multiprocessing.context
import os
import secrets
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from replaysvc_client import Client, Dataset, Field, NotFound, SchemaError, Writer, connect
from replaysvc_core.fields.names import SET, STEP_ID, is_reward
from replaysvc_core.update import ROW_MASK

Arrays = dict[str, NDArray[Any]]
Path = str | os.PathLike[str]
# Batches that were fetched ahead are dropped once this share of the dataset is added in one go.
_STALE_SHARE = 0.01
# Up to this many environments, a call for each is quicker than one for all.
_FEW = 8
# The arguments of `connect` that a `Connection` keeps. Saved buffers hold them in this order, and
# may lack the last, so a new one goes at the end.
_ADDRESS = ("url", "token", "retry_seconds", "address_file", "ca_file")


class _Batches(Protocol):
    """A stream of batches, or of transitions."""

    def __next__(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


def new_name(prefix: str) -> str:
    """A dataset's name that no other run has."""
    return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def cache_fields(values: Mapping[str, Sequence[int]]) -> dict[str, dict[str, Any]]:
    """Declarations for latents of these shapes, which every update rewrites."""
    cache = {"dtype": "float32", "mutable": True, "durable": False}
    return {name: cache | {"shape": tuple(shape)} for name, shape in values.items()}


class Connection:
    """An adapter's dataset, writer and streams, which each process opens when it first needs them.

    A pickled one has no token, unless it is on its way to a child process.
    """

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
        store: Path | None,
        name: str,
        token: str | None,
        retry_seconds: float | None,
        address_file: Path | None,
        ca_file: Path | None,
        writing: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """`writing` is for `Dataset.writer`, and `settings` are for `Client.dataset`."""
        self.name = name
        self._address: tuple[Any, ...] = store, token, retry_seconds, address_file, ca_file
        self._writing, self._settings = dict(writing or {}), settings
        # The options of a stream whose thread also collects, and so must not wait for rows.
        self.unblocked: dict[str, Any] = {"limited": False, "timeout": retry_seconds}
        self._forget()

    @property
    def data(self) -> Dataset:
        if self._pid != os.getpid():
            self._forget()
        if self._data is None:
            self._client = self._client or connect(
                **dict(zip(_ADDRESS, self._address, strict=False))
            )
            self._data = self._client.dataset(self.name)
            try:
                self._data.info()
            except NotFound:
                self._data = self._client.dataset(self.name, **self._settings)
        return self._data

    @property
    def writer(self) -> Writer:
        """Opening one applies the settings. Until then, a dataset that exists keeps its own."""
        if not self.has_writer and self.data and self._client:
            self._data = self._client.dataset(self.name, **self._settings)
            self._writer = self._data.writer(**self._writing)
        assert self._writer
        return self._writer

    @property
    def has_writer(self) -> bool:
        """Whether rows that are added now go on from those that were added last."""
        return self._writer is not None and self._pid == os.getpid()

    @property
    def prefetch(self) -> int:
        """How many small batches to fetch ahead: enough for speed, and few beside the dataset."""
        return min(max(self._steps // 100, 2), 256)

    def declare(self, fields: Mapping[str, Any]) -> None:
        if self.data and self._client:
            self._client.dataset(self.name, fields=fields)

    def wrote(self, rows: int) -> None:
        self._added += rows
        self._just_added += rows

    def flushed(self) -> Dataset:
        """The dataset, once it has all the rows and updates that it has been given."""
        if self.has_writer:
            self.writer.flush()
        self.data.flush()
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
            # A generator that has raised gives nothing more.
            self._close_streams(key)
            raise

    def clear(self) -> None:
        """Delete the dataset. The next use makes it anew."""
        self._close_streams()
        if self.has_writer:
            self.writer.close()
        if self.data and self._client:
            self._client.delete_dataset(self.name)
        self._data = self._writer = None

    def close(self) -> None:
        """End the running episodes, store all that is queued, and let go of the store."""
        if self._client and self._pid == os.getpid():
            self._close_streams()
            self._client.close()
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        store, token, *rest = self._address
        if self._data is not None:
            self.flushed()
        if multiprocessing.context.get_spawning_popen() is None:
            token = None
        kept = {key: vars(self)[key] for key in ("name", "unblocked", "_writing", "_settings")}
        return kept | {"_address": (store, token, *rest)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._writing.pop("action", None):  # As release 0.1.0 saved it.
            self._writing["aligned"] = "action"
        self._forget()

    def _close_streams(self, *keys: Hashable) -> None:
        """Those with these keys, or else all."""
        for key in keys or list(self._streams):
            if stream := self._streams.pop(key, None):
                stream.close()

    def _forget(self) -> None:
        self._pid, self._streams = os.getpid(), {}
        self._client = self._data = self._writer = None
        self._steps = self._added = self._just_added = 0


def write_transitions(
    writer: Writer, envs: Sequence[Hashable], starts: NDArray[Any], obs: Arrays, arrival: Arrays
) -> None:
    """Write one transition of each environment.

    `arrival` has its next observation with the action and the reward that led there. Where
    `starts` is true, `obs` is written first, as a new episode's row 0.
    """
    if len(envs) > _FEW:
        if starts.any():
            writer.add_batch(obs | {"is_first": starts}, envs, mask=starts)
        writer.add_batch(arrival, envs)
        return
    for number, env in enumerate(envs):
        if starts[number]:
            writer.add(
                {name: column[number] for name, column in obs.items()} | {"is_first": True}, env
            )
        writer.add({name: column[number] for name, column in arrival.items()}, env)


def differ(old: Arrays, new: Arrays) -> NDArray[Any]:
    """For each row, whether any field differs. Two NaNs are alike."""
    changed = np.zeros(len(next(iter(old.values()))), bool)
    for name, a in old.items():
        b = new[name]
        if a.tobytes() != b.tobytes():
            changed |= ((a != b) & ((a == a) | (b == b))).reshape(len(a), -1).any(axis=1)
    return changed


def tensor_fields(data: Dataset) -> dict[str, Field]:
    """The dataset's fields without text, which a trainer could not put on its device."""
    return {name: field for name, field in data.info().fields.items() if field.kind.is_numeric}


class WholeBatches:
    """A stream for a trainer that has no masks: an absent observation, action or reward raises."""

    def __init__(self, data: Dataset, *shape: int, fields: Iterable[str], **options: Any) -> None:
        known, names = data.info().fields, list(fields)
        self._flags = [
            SET + name
            for name in names
            if known[name].optional
            and (known[name].role in ("observation", "action") or is_reward(name))
        ]
        self._context, self._offsets = options.get("context", 0), options.get("offsets", {})
        self._extra = {STEP_ID} if self._flags and not options.get("ids") else set()
        options |= {"ids": True} if self._flags else {}
        self.stream = data.stream(*shape, fields=[*names, *self._flags], **options)

    def __next__(self) -> Arrays:
        batch = next(self.stream)
        for key in self._flags:
            name, is_row_0 = key.removeprefix(SET), batch[STEP_ID] & ROW_MASK == 0
            if name in self._offsets:
                is_row_0 = is_row_0[:, np.add(self._offsets[name], self._context)]
            if not (batch[key] | is_row_0).all():
                raise SchemaError(
                    f"some rows have no value for field {name!r}, and this trainer would take "
                    "that for 0: give it a dataset whose rows all have one"
                )
        return {k: a for k, a in batch.items() if not (k.startswith(SET) or k in self._extra)}

    def close(self) -> None:
        self.stream.close()
