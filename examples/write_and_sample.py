"""Write episodes a row at a time, then sample sequences from them."""

import tempfile

import numpy as np

import replaysvc

rng = np.random.default_rng(0)

# replaysvc.open needs no server. To use one, call replaysvc_client.connect(url) instead.
with tempfile.TemporaryDirectory() as directory, replaysvc.open(directory) as client:
    data = client.dataset("walk", max_steps=1000)

    with data.writer() as writer:
        for _ in range(30):
            position = np.zeros(2, np.float32)
            writer.add({"position": position, "is_first": True})
            for _ in range(50):
                action = rng.uniform(-1, 1, 2).astype(np.float32)
                position = position + action
                reward = -np.linalg.norm(position)
                # A row holds an observation, with the action and reward that led to it.
                writer.add({"position": position, "action": action, "reward": reward})

    # The budget has erased the oldest episodes.
    info = data.info()
    print(f"{info.total_steps} steps written, {info.steps} kept in {info.episodes} episodes")

    batch = data.sample(16, 64, seed=0)
    for name in sorted(batch):
        print(name, batch[name].dtype, batch[name].shape)
