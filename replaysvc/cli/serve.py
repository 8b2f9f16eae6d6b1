"""`replaysvc serve`."""

import argparse
import contextlib
import dataclasses
import importlib.util
import logging
import os
import signal
import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING

from replaysvc.api.access import Access, is_loopback
from replaysvc.api.heap import tune_heap
from replaysvc.api.server import listen, serve
from replaysvc.cli.stores import add_store_arguments
from replaysvc.cli.terminal import count
from replaysvc.engine.limits import Limits
from replaysvc.engine.store import open_store
from replaysvc_core.errors import InvalidInput, ReplayError

if TYPE_CHECKING:
    from replaysvc.archive.archiver import Archiver

log = logging.getLogger("replaysvc")
_STOP_SECONDS = 5
# The part of a stop that sealing leaves for requests to finish, and for the process to exit.
_NOT_SEALING_SECONDS = 2.5
_EXIT_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser, "the store's directory, created if it is missing")
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8765, help="0 picks a free one; default: %(default)s")
    add("--address-file", type=Path, metavar="FILE", help="write the URL here once ready")
    add(
        "--read-token",
        default=os.environ.get("REPLAYSVC_READ_TOKEN") or None,
        help="a token that may only read and sample (or REPLAYSVC_READ_TOKEN)",
    )
    add("--no-auth", action="store_true", help="listen beyond loopback without a token")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name by which a server without a token may be reached",
    )
    add("--tls-cert", metavar="FILE", help="serve https with this PEM certificate")
    add("--tls-key", metavar="FILE", help="its private key, if that is in another file")
    add(
        "--no-direct-reads",
        action="store_true",
        help="send frames to learners on this machine too, which otherwise map the store's files",
    )
    add("--verbose", action="store_true", help="also log each checkpoint and each refused request")
    add = parser.add_argument_group("archive").add_argument
    add(
        "--archive",
        metavar="URL",
        help="upload to s3://BUCKET/PREFIX in the background, and restore an empty store from it",
    )
    add(
        "--archive-keep",
        choices=("live", "all"),
        help="whether erased episodes stay in the bucket; default: as last set, or live",
    )
    add(
        "--archive-stop-seconds",
        type=count,
        metavar="N",
        help=f"how long a stop may take to finish its uploads; default and least: {_STOP_SECONDS}",
    )
    limits = parser.add_argument_group("limits")
    for field in dataclasses.fields(Limits):
        limits.add_argument(
            "--" + field.name.replace("_", "-"),
            type=count,
            default=field.default,
            metavar="N",
            help=f"{field.metadata['meaning']}; default: %(default)s",
        )


def run(args: argparse.Namespace) -> int:
    tune_heap()
    access = _access(args)
    if "://" in args.store:
        raise InvalidInput(f"serve needs a directory for --store, not the URL {args.store}")
    if args.tls_key and not args.tls_cert:
        raise InvalidInput("--tls-key needs --tls-cert")
    log.setLevel(logging.DEBUG if args.verbose else logging.INFO)
    limits = Limits(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(Limits)}
    )
    archive = _archive(args)
    stop_seconds, signalled_at = args.archive_stop_seconds or _STOP_SECONDS, None
    with contextlib.ExitStack() as stack:
        if archive:
            # A container's first process would ignore SIGTERM during a restore.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        path = Path(args.store).expanduser()
        if has_token := access.token or access.read_token:
            _keep_private(path)
        store = (
            archive.open_store(path, limits) if archive else open_store(path, limits, serving=True)
        )
        if has_token:
            # The folder above may be a volume that another user owns.
            _keep_private(store.directory / "datasets")
        store.offers_files = not args.no_direct_reads

        def finish_uploads() -> None:
            if archive:
                archive.close((signalled_at or time.monotonic()) + stop_seconds - _EXIT_SECONDS)

        stack.callback(store.close, stop_seconds - _NOT_SEALING_SECONDS, finish_uploads)
        listener = stack.enter_context(listen(args.host, args.port))
        url = store.url = _url(args, listener.getsockname()[1])

        def ready() -> None:
            assert store.lock is not None
            store.lock.announce(url)
            if args.address_file:
                _write_address(args.address_file, url)
                stack.callback(args.address_file.unlink, missing_ok=True)
            for info in (dataset.info() for dataset in store.datasets()):
                log.info(
                    "dataset %r: %d steps in %d episodes", info.name, info.steps, info.episodes
                )
            log.info("serving %s at %s", store.directory, url)
            log.info("open that address in a browser to see the episodes")

        tls = args.tls_cert and (args.tls_cert, args.tls_key)
        signalled_at = serve(store, listener, access, tls, ready)
    log.info("stopped")
    return 0


def _keep_private(folder: Path) -> None:
    """Whoever can read a store's files needs no token, so only their owner may."""
    with contextlib.suppress(PermissionError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)


def _archive(args: argparse.Namespace) -> "Archiver | None":
    if args.archive is None:
        if args.archive_keep or args.archive_stop_seconds is not None:
            raise InvalidInput("--archive-keep and --archive-stop-seconds need --archive")
        return None
    if args.archive_stop_seconds is not None and args.archive_stop_seconds < _STOP_SECONDS:
        raise InvalidInput(f"--archive-stop-seconds must be at least {_STOP_SECONDS}")
    if importlib.util.find_spec("obstore") is None:
        raise ReplayError(
            '--archive needs obstore: in a clone of replaysvc, run pip install ".[archive]"'
        )
    from replaysvc.archive.archiver import Archiver
    from replaysvc.archive.bucket import Bucket

    return Archiver(Bucket(args.archive), args.archive_keep)


def _access(args: argparse.Namespace) -> Access:
    token, read_token = ((text or "").strip() or None for text in (args.token, args.read_token))
    if not (token or read_token or args.no_auth or is_loopback(args.host)):
        raise InvalidInput(
            f"--host {args.host} is reachable from other machines: give a --token, or "
            "--no-auth if everyone on the network may read and erase the data"
        )
    if not all(text.isascii() and text.isprintable() for text in (token, read_token) if text):
        raise InvalidInput("a token must be printable ASCII")
    if token and token == read_token:
        raise InvalidInput("--read-token is the same as --token, so it could write")
    return Access(token, read_token, frozenset({args.host, socket.gethostname(), *args.allow_host}))


def _url(args: argparse.Namespace, port: int) -> str:
    host = socket.gethostname() if args.host in ("", "0.0.0.0", "::") else args.host
    return f"{'https' if args.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _write_address(path: Path, url: str) -> None:
    """By a rename, so that a client never reads half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(url + "\n")
    partial.replace(path)
