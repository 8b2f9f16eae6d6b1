import platform
import re
from pathlib import Path

import numpy as np
import pytest

from replaysvc_client import connect
from support.server import Server

THREAD_HEAP_BYTES = 64 << 20


def thread_heaps(pid):
    """glibc reserves 64 MiB for each, aligned to that, and opens it from the front as it grows."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    pairs = re.findall(r"(?m)^(\w+)-(\w+) rw-p .* 0 *\n\2-(\w+) ---p", maps)
    spans = [(int(start, 16), int(end, 16)) for start, _, end in pairs]
    return sum(
        start % THREAD_HEAP_BYTES == 0 and end - start == THREAD_HEAP_BYTES for start, end in spans
    )


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_no_thread_has_a_heap_of_its_own_which_would_keep_its_peak(tmp_path):
    with Server(tmp_path) as server, connect(server.url) as client:
        data = client.dataset("d")
        data.add_episode({"obs": np.zeros((100, 8), np.float32)})
        data.sample(4, 8)
        assert thread_heaps(server.process.pid) == 0
