"""Fills the store that the soak migrates. It runs on an earlier release's client."""

import sys
from typing import Any

import numpy as np

from replaysvc_client import connect

EPISODES, ROWS = 200, 10_000


def episode(number: int) -> dict[str, Any]:
    return {"obs": np.random.default_rng(number).random((ROWS, 64), np.float32)}


if __name__ == "__main__":
    with connect(sys.argv[1]) as client:
        client.dataset("soak", max_steps=int(sys.argv[2]))
        data = client.dataset("old", max_steps=0)
        for number in range(EPISODES):
            data.add_episode(episode(number), id=str(number))
