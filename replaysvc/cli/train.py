"""Train an agent on a task, or a world model on a dataset."""

import argparse
import functools
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import replaysvc
from replaysvc.cli.stores import add_store_arguments, existing_store
from replaysvc_client import InvalidInput, ReplayError, StoreLocked
from replaysvc_dreamer import _command
from replaysvc_dreamer._supervisor import Interruption, Processes

_START_SECONDS = 600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    _command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return _command.run(args, functools.partial(open_store, args))


@contextmanager
def open_store(
    args: argparse.Namespace, needs: _command.Needs, interruption: Interruption
) -> Iterator[_command.Opened]:
    """A directory is opened in this process, unless others must reach it: then it is served."""
    url, token = args.store, args.token
    with ExitStack() as cleanup:
        if "://" not in url:
            alone = args.role in ("all", "learner") and os.environ.get("WORLD_SIZE", "1") == "1"
            directory = args.store if alone and needs.writes else existing_store(args.store)
            try:
                client = cleanup.enter_context(replaysvc.open(directory))
            except StoreLocked as error:
                if not (url := error.details.get("url")):
                    raise
            else:
                if not alone:
                    raise InvalidInput(
                        f"several processes cannot share the directory {args.store}: "
                        "run `replaysvc serve` on it, and give its URL"
                    )
                if not needs.shared:
                    yield client, {}
                    return
                cleanup.close()
                # Other users of this machine can reach the loopback port too.
                token = token or secrets.token_hex(16)
                url = _serve(args, token, interruption, cleanup)
        yield cleanup.enter_context(_command.open_url(url, token, args.retry_seconds))


def _serve(
    args: argparse.Namespace, token: str, interruption: Interruption, cleanup: ExitStack
) -> str:
    address_file = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "address"
    processes = Processes(args.logdir, {"REPLAYSVC_TOKEN": token}, interruption.abort)
    serve = ["replaysvc", "serve", f"--store={args.store}", f"--address-file={address_file}"]
    url = ""

    def arguments() -> list[str]:
        # After a restart it must be where its clients look for it.
        return [*serve, f"--port={url.rpartition(':')[2] or 0}"]

    pid = cleanup.enter_context(processes).start("server", arguments)
    deadline = time.monotonic() + _START_SECONDS
    with interruption.allowed():
        while not address_file.exists():
            if time.monotonic() > deadline:
                raise ReplayError(f"the server was not ready after {_START_SECONDS:.0f} s")
            time.sleep(0.05)
    url = address_file.read_text().strip()
    print(f"Started server (pid {pid}) at {url}", flush=True)
    return url
