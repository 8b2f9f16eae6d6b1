"""Learn a table of Q-values from n-step transitions, as a DQN would learn its network."""

import itertools
import tempfile

import numpy as np

import replaysvc
from replaysvc_client.transitions import stream_transitions

GOAL = 5  # a corridor of cells 0 to 5; action 0 goes left and action 1 goes right
rng = np.random.default_rng(0)

with tempfile.TemporaryDirectory() as directory, replaysvc.open(directory) as client:
    data = client.dataset("corridor")

    with data.writer() as writer:
        for _ in range(100):
            cell = 0
            writer.add({"obs": cell, "is_first": True})
            while cell != GOAL:
                action = int(rng.integers(2))
                cell = max(0, cell + 2 * action - 1)
                won = cell == GOAL
                writer.add({"obs": cell, "action": action, "reward": won * 1.0, "is_terminal": won})

    q = np.zeros((GOAL + 1, 2))
    transitions = stream_transitions(data, 256, n_step=3, gamma=0.9, seed=0)
    for batch in itertools.islice(transitions, 300):
        # `discount` is gamma to the power of the steps taken, and 0 after a terminal row.
        target = batch["return"] + batch["discount"] * q[batch["next_obs"]].max(axis=1)
        taken = batch["obs"], batch["action"]
        np.add.at(q, taken, (target - q[taken]) / 256)
    transitions.close()

print("greedy policy:", *(("left", "right")[action] for action in q[:GOAL].argmax(axis=1)))
