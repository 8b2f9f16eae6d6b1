"""Work that must be done before the process ends."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable


def at_exit(call: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that cancels it. Later calls run first."""
    atexit.register(call)
    # A child of multiprocessing ends without atexit, but runs these.
    process, util = (sys.modules.get(f"multiprocessing.{name}") for name in ("process", "util"))
    in_child = process and util and process.parent_process()
    finalizer = util.Finalize(None, call, exitpriority=10) if util and in_child else None

    def cancel() -> None:
        atexit.unregister(call)
        if finalizer:
            finalizer.cancel()

    return cancel
