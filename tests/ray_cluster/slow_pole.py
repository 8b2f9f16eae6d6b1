"""CartPole at a pace that leaves the cores to the others."""

import time

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class SlowPole(CartPoleEnv):
    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


gymnasium.register("SlowPole-v0", SlowPole, max_episode_steps=30)
