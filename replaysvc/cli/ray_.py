"""`replaysvc ray`."""

import argparse
import os
import shlex
from pathlib import Path

from replaysvc_client import InvalidInput, ReplayError
from replaysvc_dreamer import _command
from replaysvc_dreamer._command import at_least, require_train_extra
from replaysvc_dreamer._config import settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    store = os.environ.get("REPLAYSVC_STORE") or None
    where = "a directory on each node, for the shards' folders (or REPLAYSVC_STORE)"
    add("--store", default=store, required=store is None, help=where)
    add("--shards", type=at_least(1), required=True, help="servers to spread the data over")
    add("--learners", type=at_least(1), default=1, help="ranks of DDP (default: 1)")
    add("--address", help="a Ray cluster's (default: RAY_ADDRESS, else a private Ray is started)")
    add("--cpus", type=at_least(0.0), default=1.0, help="to reserve for each process (default: 1)")
    gpus_help = "for each learner (default: 1 if the cluster has any, or can scale up to some)"
    add("--gpus", type=at_least(0.0), help=gpus_help)
    add(
        "--serve-flags",
        action="append",
        default=[],
        metavar="FLAGS",
        help="for each shard, with its number for {shard}, as in --serve-flags='--verbose'",
    )
    add("--replace-lost", action="store_true", help="start a shard empty if no node has its data")
    add("--logdir", type=Path, required=True, help="a run that it holds on any node is resumed")
    add("--dataset", default="train", help="the dataset to train on (default: %(default)s)")
    add("--threads", type=at_least(1), default=1, help="each learner's torch threads (default: 1)")
    retry_help = "how long to wait for a shard to come back (default: 600)"
    add("--retry-seconds", type=at_least(0.0), default=600.0, help=retry_help)
    _command.add_settings(parser)
    parser.epilog = "The shards' token is REPLAYSVC_TOKEN, or else a random one."


def run(args: argparse.Namespace) -> int:
    try:
        from replaysvc.ray import train
    except ModuleNotFoundError as error:
        raise ReplayError(str(error)) from None
    require_train_extra("yaml")
    try:
        serve_flags = [flag for text in args.serve_flags for flag in shlex.split(text)]
    except ValueError as error:
        raise InvalidInput(f"cannot read --serve-flags: {error}") from None
    train(
        args.store,
        args.shards,
        args.logdir,
        settings.merge(_command.read_layers(args)),
        learners=args.learners,
        gpus=args.gpus,
        threads=args.threads,
        dataset=args.dataset,
        retry_seconds=args.retry_seconds,
        address=args.address,
        cpus=args.cpus,
        serve_flags=serve_flags,
        replace_lost=args.replace_lost,
    )
    return 0
