"""`replaysvc check`."""

import argparse
import contextlib
import logging

from replaysvc.cli.stores import add_store_arguments, existing_store
from replaysvc.cli.terminal import print_json
from replaysvc.engine.check import Verdict, check_dataset, repair
from replaysvc.engine.limits import Limits
from replaysvc.engine.snapshots import SEPARATOR, snapshot_directories
from replaysvc.engine.store import OpenStore, dataset_directories
from replaysvc.storage.files import Files, ReadOnlyFiles
from replaysvc.storage.lock import DirectoryLock
from replaysvc_core.checks import printable
from replaysvc_core.errors import InvalidInput, StorageError
from replaysvc_core.owner import LOCK_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser, "the store's directory; stop its server first")
    parser.add_argument(
        "--repair",
        action="store_true",
        help="set damaged episodes aside, saving their readable rows, and keep the rest",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if "://" in args.store:
        raise InvalidInput("check needs a directory for --store, and its server stopped")
    directory, files = existing_store(args.store), Files() if args.repair else ReadOnlyFiles()
    with contextlib.ExitStack() as stack:
        if args.repair or (directory / LOCK_FILE).exists():
            stack.callback(DirectoryLock(directory, read_only=not args.repair).release)
        # What the store would log is printed below.
        log = logging.getLogger("replaysvc")
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        folders = dataset_directories(files, directory)
        folders += [path for folder in folders for path in snapshot_directories(files, folder)]
        before = after = [check_dataset(files, folder) for folder in folders]
        if args.repair and any(verdict.problems for verdict in before):
            store = OpenStore(directory, files, Limits())
            try:
                repair(files, store)
            finally:
                store.close()
            after = [check_dataset(files, folder) for folder in folders]
    if args.json:
        print_json({"datasets": after, "before_repair": before if after is not before else None})
    else:
        for folder, old, new in zip(folders, before, after, strict=True):
            _print(old)
            if old.problems and not new.problems:
                print(f"  repaired: {new.rows:,} rows in {new.episodes:,} episodes stay")
                if (folder / "damaged").exists():
                    print(f"  damaged files and any rows saved from them: {folder / 'damaged'}")
            elif new is not old and new.problems:
                _print(new)
    damaged = [verdict.dataset for verdict in after if verdict.problems]
    if damaged:
        advice = "the repair failed" if args.repair else "run again with --repair"
        if args.repair and any(SEPARATOR in name for name in damaged):
            advice = "a snapshot is never rewritten, so fork it and delete it"
        raise StorageError(f"found damage in {', '.join(map(repr, damaged))}: {advice}")
    return 0


def _print(verdict: Verdict) -> None:
    state = "damaged" if verdict.problems else "ok"
    print(f"{verdict.dataset!r}: {state}, {verdict.rows:,} rows in {verdict.episodes:,} episodes")
    for problem in verdict.problems:
        print(f"  {printable(problem)}")
