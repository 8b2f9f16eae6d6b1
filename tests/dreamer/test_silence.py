import os
import subprocess
import sys

RANK = """
import os, signal, torch
from replaysvc_dreamer._train import distributed, silence
silence.SILENCE_SECONDS = 2
with distributed.join_ranks(torch.device("cpu")) as ranks:
    ranks.agree()
    if ranks.rank:
        os.kill(os.getpid(), signal.SIGSTOP)
    ranks.agree()
    ranks.agree()
"""


def test_a_rank_does_not_wait_for_ever_for_a_frozen_peer(tmp_path):
    shared = os.environ | {"WORLD_SIZE": "2", "REPLAYSVC_RENDEZVOUS_FILE": str(tmp_path / "meet")}
    first, second = (
        subprocess.Popen(
            [sys.executable, "-c", RANK],
            env=shared | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    try:
        said = first.communicate(timeout=120)[1]
    finally:
        for process in (first, second):
            process.kill()
            process.communicate()
    assert "rank 1 has been silent" in said and "cannot communicate" in said
