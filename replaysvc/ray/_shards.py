"""A store's shards as servers that Ray keeps running, each on the node that has its disk."""

import atexit
import contextlib
import dataclasses
import itertools
import json
import math
import os
import random
import secrets
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from replaysvc.ray._cluster import (
    choose_nodes,
    live_nodes,
    on_every_node,
    on_node,
    session,
    wait_until,
)
from replaysvc.ray._worker import Command, Worker, stop
from replaysvc.storage.files import Files
from replaysvc.storage.lock import DirectoryLock
from replaysvc_client import (
    Client,
    Conflict,
    InvalidInput,
    NotFound,
    ReplayError,
    StorageError,
    connect,
)
from replaysvc_core.checks import brief, check_count, is_number
from replaysvc_dreamer._supervisor import last_line

# Only a backstop: a server keeps its own deadline, which an archive's uploads may lengthen.
_STOP_SECONDS = 600.0
_LOG = "server.log"
_OWN_FLAGS = {"--store", "--host", "--port", "--address-file", "--no-auth"}
_SECRET_FLAGS = {"--token": "REPLAYSVC_TOKEN", "--read-token": "REPLAYSVC_READ_TOKEN"}
LABEL = "shard.json"
ADDRESS = "address"
# Above the ports of Ray's workers, and below those that the kernel hands to outgoing connections,
# so that nothing takes a shard's port while it restarts.
_PORTS = range(20_000, 32_768)


@dataclasses.dataclass(frozen=True)
class Label:
    """What a shard's folder says of itself, so that it is started again in the same place."""

    store: str
    """A random id that the shards of one store share."""
    number: int
    count: int
    node: str
    """Where it ran last."""
    port: int = 0


class Shards:
    """Running shards, from `start_shards`. They stop with `close`, or with this process."""

    def __init__(self, urls: list[str], token: str, cleanup: contextlib.ExitStack) -> None:
        self.urls = urls
        """In shard order. A shard that is restarted keeps its URL."""
        self.token = token
        self._cleanup = cleanup
        # Registered after Ray's own handler, and so run before it.
        atexit.register(self.close)

    def connect(self, **options: Any) -> Client:
        """A client that can be pickled to any node. `options` are those of `connect`."""
        return connect(self.urls, self.token, **options)

    def close(self) -> None:
        """Stop the servers, and leave Ray if `start_shards` joined or started it."""
        atexit.unregister(self.close)
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<replaysvc Shards at {','.join(self.urls)}>"


def start_shards(
    store: str | os.PathLike[str],
    shards: int,
    *,
    address: str | None = None,
    token: str | None = None,
    cpus: float = 1,
    serve_flags: Sequence[str] = (),
    replace_lost: bool = False,
) -> Shards:
    """Serve `store`, a directory on each node, as this many shards. Blocks until all answer.

    Ray is the one that this process has joined, else the cluster at `address` or `RAY_ADDRESS`,
    else a private one. On a cluster, each shard reserves `cpus`. `serve_flags` go to `replaysvc
    serve`, with the shard's number for `{shard}`. Raises if the store has another number of
    shards, or if one is on no node's disk; `replace_lost` starts such a shard empty.
    """
    fleet = Fleet(store, shards, token, serve_flags, replace_lost)
    cpus = check_amount(cpus, "cpus")
    with contextlib.ExitStack() as cleanup:
        private = cleanup.enter_context(session(address))
        fleet.place(0 if private else cpus, cleanup)
        return Shards(fleet.start(), fleet.token, cleanup.pop_all())


class Fleet:
    """The Ray workers that run a store's shards.

    Checks its arguments when made, before there is a Ray to stop again.
    """

    def __init__(
        self,
        store: str | os.PathLike[str],
        count: int,
        token: str | None,
        serve_flags: Sequence[str],
        replace_lost: bool,
    ) -> None:
        if "://" in str(store):
            raise InvalidInput(f"shards need a directory for their store, not the URL {store}")
        self._store = absolute(store)
        self._count = check_count(count, "shards", 1, 1000)
        self._flags = _checked_flags(serve_flags, self._count)
        self._replace_lost = replace_lost
        given = token or os.environ.get("REPLAYSVC_TOKEN", "")
        self.token = given.strip() or secrets.token_hex(16)
        if not (self.token.isascii() and self.token.isprintable()):
            raise InvalidInput("a token must be printable ASCII")
        self.workers: list[Worker] = []
        self.resumed = False

    def place(self, cpus: float, cleanup: contextlib.ExitStack) -> None:
        """Put each shard's worker where its data is, or where Ray likes if it has none."""
        store, count, needs = self._store, self._count, {"CPU": cpus}
        known = locate(store, count, on_every_node(read_labels, store), self._replace_lost)
        self.resumed = bool(known)
        identity = next((label.store for label in known.values()), secrets.token_hex(16))
        new = [number for number in range(count) if number not in known]
        nodes = choose_nodes(len(new), needs, "the shards")
        fresh = {n: Label(identity, n, count, node) for n, node in zip(new, nodes, strict=True)}
        self._labels = [(known | fresh)[number] for number in range(count)]
        self._ports: list[int] = []
        for label in self._labels:
            self._ports.append(on_node(label.node, claim, store, label, self._ports))
        what = f"{count} shards" if count > 1 else "one shard"
        print(f"{'Resuming' if known else 'Creating'} {what} in {store}", flush=True)
        for number in new if known else ():
            print(f"shard-{number} was lost, and starts on an empty disk", flush=True)
        cleanup.callback(stop, self.workers, _STOP_SECONDS)
        for label in self._labels:
            self.workers.append(Worker(f"shard-{label.number}", needs, label.node))

    def start(self) -> list[str]:
        """Start the servers, and give their URLs once they answer."""
        for worker in self.workers:
            worker.wait_for_place()
        spans_nodes = len(set(live_nodes().values())) > 1
        variables = {
            "REPLAYSVC_TOKEN": self.token,
            "REPLAYSVC_READ_TOKEN": os.environ.get("REPLAYSVC_READ_TOKEN", ""),
        }
        for worker, label, port in zip(self.workers, self._labels, self._ports, strict=True):
            folder = shard_folder(self._store, label.number)
            command = ["replaysvc", "serve", f"--store={folder}", f"--port={port}"]
            command += [f"--host={label.node if spans_nodes else '127.0.0.1'}"]
            command += [f"--address-file={folder / ADDRESS}"]
            command += [flag.replace("{shard}", str(label.number)) for flag in self._flags]
            worker.start(
                Command(command, folder / _LOG, variables, endless=True, needs=folder / LABEL)
            )
        return [self._await_url(label) for label in self._labels]

    def _await_url(self, label: Label) -> str:
        worker, folder = self.workers[label.number], shard_folder(self._store, label.number)
        url = ""

        def ready() -> str:
            nonlocal url
            worker.check()
            url = worker.read(folder / ADDRESS).decode().strip()
            return url

        wait_until(ready, lambda: f"{worker.name}: {on_node(label.node, last_line, folder / _LOG)}")
        print(f"Started {worker.name} at {url}", flush=True)
        return url


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links stay, since they may lead elsewhere on each node."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def check_amount(value: float, what: str) -> float:
    """Ray shares out one CPU or GPU, or several whole ones."""
    if not (is_number(value) and 0 <= value < math.inf and (value < 1 or value == int(value))):
        raise InvalidInput(f"{what} must be from 0 to 1, or a whole number, got {brief(value)}")
    return float(value)


def _checked_flags(flags: Sequence[str], count: int) -> list[str]:
    if isinstance(flags, str) or not all(isinstance(flag, str) for flag in flags):
        raise InvalidInput("serve_flags must be a list of strings")
    for flag, following in itertools.zip_longest(flags, flags[1:], fillvalue=""):
        name, _, value = flag.partition("=")
        if name == "--archive" and count > 1 and "{shard}" not in (value or following):
            raise InvalidInput("each shard needs an archive of its own: put {shard} in its prefix")
        if name in _SECRET_FLAGS:
            raise InvalidInput(
                f"other users could read a shard's {name}: set {_SECRET_FLAGS[name]}"
            )
        if name in _OWN_FLAGS:
            raise InvalidInput(f"a shard's {name} is chosen for it, and cannot be given")
    return list(flags)


def shard_folder(store: Path, number: int) -> Path:
    return store / f"shard-{number}"


def read_labels(store: Path) -> list[Label]:
    """Of the shards on this node."""
    if (store / "datasets").is_dir():
        raise InvalidInput(f"{store} is one server's store: shards need a directory of their own")
    labels = []
    for folder in sorted(store.glob("shard-*/")):
        if not folder.name.removeprefix("shard-").isdecimal():
            continue
        try:
            labels.append(Label(**json.loads((folder / LABEL).read_bytes())))
        except FileNotFoundError:
            if (folder / "datasets").is_dir():
                raise StorageError(f"{folder} holds data, but no {LABEL} to say whose") from None
            continue
        except (ValueError, TypeError) as error:
            raise StorageError(f"cannot read {folder / LABEL}: {error}") from None
        if folder != shard_folder(store, labels[-1].number):
            raise Conflict(f"{folder} holds shard {labels[-1].number}: give it its name back")
    return labels


def locate(
    store: Path, count: int, found: Mapping[str, Sequence[Label]], replace_lost: bool
) -> dict[int, Label]:
    """The label of each shard that exists, naming the node to run on. `found` is by node."""
    labels = [label for held in found.values() for label in held]
    if len({label.store for label in labels}) > 1:
        nodes = ", ".join(node for node, held in found.items() if held)
        raise Conflict(f"{store} holds shards of different stores, on {nodes}")
    if labels and labels[0].count != count:
        raise Conflict(
            f"{store} was made with {labels[0].count} shards, not {count}, and an episode's place "
            "depends on that number: ask for as many again, or use another directory"
        )
    located = {}
    for number in sorted({label.number for label in labels}):
        copies = {node: one for node, held in found.items() for one in held if one.number == number}
        # On a shared file system every node sees the same label.
        label, *others = set(copies.values())
        if others:
            raise Conflict(
                f"{shard_folder(store, number)} differs between {', '.join(copies)}: "
                "move away the copy that is out of date"
            )
        nodes_in_turn = list(copies)[number % len(copies) :]
        node = label.node if label.node in copies else nodes_in_turn[0]
        located[number] = dataclasses.replace(label, node=node)
    lost = [shard_folder(store, number).name for number in range(count) if number not in located]
    if located and lost and not replace_lost:
        raise NotFound(
            f"{store} lacks {', '.join(lost)} on every node ({', '.join(found)}): bring back the "
            "node or the disk, or go on without that data by --replace-lost (replace_lost=True)"
        )
    return located


def claim(store: Path, label: Label, taken: Sequence[int]) -> int:
    """Label the shard's folder on this node, and give its port: the last one if that is free."""
    files, folder = Files(), shard_folder(store, label.number)
    files.ensure_directory(folder)
    # Refuses a shard that another run is serving, before anything of it is changed.
    lock = DirectoryLock(folder)
    try:
        label = dataclasses.replace(label, port=free_port(taken, label.port))
        staged = folder / f".{LABEL}.partial"
        for stale in (staged, folder / ADDRESS):
            stale.unlink(missing_ok=True)
        files.write_file(staged, [json.dumps(dataclasses.asdict(label)).encode()])
        staged.replace(folder / LABEL)
        # Protects the label: without it, rows that are acknowledged later would be refused.
        files.sync_path(folder)
    finally:
        lock.release()
    return label.port


def free_port(taken: Sequence[int] = (), preferred: int = 0) -> int:
    for port in (preferred, *random.SystemRandom().sample(_PORTS, 100)):
        if port and port not in taken:
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind(("", port))
                except OSError:
                    continue
                return port
    raise ReplayError(f"found no free port from {_PORTS[0]} to {_PORTS[-1]}")
