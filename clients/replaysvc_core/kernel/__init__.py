"""The inner loops of a batch: compiled where the install found a C compiler, else in numpy."""

import os
from pathlib import Path

from replaysvc_core.kernel.build import library_name
from replaysvc_core.kernel.compiled import Compiled
from replaysvc_core.kernel.fallback import Kernel

_LIBRARY = Path(__file__).with_name(library_name())


def _best() -> Kernel:
    if os.environ.get("REPLAYSVC_KERNEL") == "numpy" or not _LIBRARY.exists():
        return Kernel()
    return Compiled(_LIBRARY)


KERNEL = _best()
