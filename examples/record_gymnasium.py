"""Record four CartPole environments with a wrapper, then list the episodes."""

import tempfile

import gymnasium

import replaysvc
from replaysvc_client.gym import record

with tempfile.TemporaryDirectory() as directory, replaysvc.open(directory) as client:
    data = client.dataset("cartpole")

    envs = record(gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="sync"), data)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(200):
        envs.step(envs.action_space.sample())
    envs.close()  # ends the running episodes and waits until they are on disk

    print("fields:", *sorted(data.info().fields))
    episodes = list(data.episodes())
    best = max(episodes, key=lambda episode: episode.score)
    print(f"{len(episodes)} episodes; the best scored {best.score:.0f}")
    print("its observations:", data.episode(best.id)["obs"].shape)
