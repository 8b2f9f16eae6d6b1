"""The `replaysvc` command. Each subcommand is a module, imported only when it is used."""

import argparse
import importlib
import logging
import os
import sys
from typing import NoReturn

from replaysvc_core import VERSION

# Name: module, summary.
_COMMANDS = {
    "demo": ("demo", "train a CartPole agent through a server on this machine"),
    "serve": ("serve", "serve a store over HTTP"),
    "ls": ("ls", "list a store's datasets"),
    "show": ("show", "describe a dataset or one of its episodes"),
    "import": ("import_", "add episodes from another tool's files"),
    "export": ("export", "write a dataset as .npz files, a zarr group, or for Minari or LeRobot"),
    "cp": ("cp", "copy a dataset, or some of its episodes, into another"),
    "rm": ("rm", "erase a dataset, or the episodes that match"),
    "check": ("check", "verify every stored byte, and repair damage"),
    "train": ("train", "train a Dreamer agent on a task, or a world model on a dataset"),
    "ray": ("ray_", "train with shards, actors and learners on a Ray cluster"),
}


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def error(self, message: str) -> NoReturn:
        from replaysvc_core.checks import printable

        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def main(argv: list[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return 130


def _run(argv: list[str]) -> int:
    # Imported here, so that an early Ctrl-C is as quiet as a late one.
    from replaysvc_client import ReplayError
    from replaysvc_core.checks import printable
    from replaysvc_core.kernel import KERNEL

    parser = _Parser(prog="replaysvc", description="An episodic replay dataset service.")
    parser.add_argument("--version", action="version", version=f"{VERSION} ({KERNEL.name} kernel)")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    try:
        for name, (module_name, summary) in _COMMANDS.items():
            command = commands.add_parser(
                name, help=summary, description=summary, allow_abbrev=False
            )
            if argv[:1] == [name]:
                module = importlib.import_module(f".{module_name}", __name__)
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        args = parser.parse_args(argv)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would flush into it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ReplayError, OSError) as error:
        print(f"replaysvc: {printable(str(error))}", file=sys.stderr)
        return 1
