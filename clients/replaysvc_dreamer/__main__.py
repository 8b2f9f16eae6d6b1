"""`replaysvc train` for a machine that has only the client distribution."""

import argparse
import logging
import os
import sys

from replaysvc_client import ReplayError
from replaysvc_core.checks import printable
from replaysvc_dreamer import _command


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m replaysvc_dreamer",
        description=__doc__,
        epilog="The bearer token, if the server needs one, is read from REPLAYSVC_TOKEN.",
        allow_abbrev=False,
    )
    store = os.environ.get("REPLAYSVC_STORE")
    parser.add_argument(
        "--store", default=store, required=not store, help="the server's URL (REPLAYSVC_STORE)"
    )
    _command.add_arguments(parser)
    args = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    token = os.environ.get("REPLAYSVC_TOKEN") or None
    try:
        return _command.run(
            args, lambda *_: _command.open_url(args.store, token, args.retry_seconds)
        )
    except KeyboardInterrupt:
        return 130
    except (ReplayError, OSError) as error:
        print(f"replaysvc: {printable(str(error))}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
