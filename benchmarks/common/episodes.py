"""The episodes that every system is measured on."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Episode = dict[str, Any]


def load(folder: Path) -> dict[str, list[Episode]]:
    """A workload for each subfolder of .npz files, or one for the folder itself."""
    folders = [path for path in (folder, *sorted(folder.iterdir())) if any(path.glob("*.npz"))]
    if not folders:
        raise SystemExit(f"{folder} holds no .npz files")
    return {path.name: [_read(file) for file in sorted(path.glob("*.npz"))] for path in folders}


def record_defaults() -> dict[str, list[Episode]]:
    import ale_py
    import gymnasium

    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    games = [
        record(f"ALE/{game}-v5", 1500) for game in ("Pong", "Breakout", "MsPacman", "Seaquest")
    ]
    return {"atari": list(itertools.chain(*games)), "acrobot": record("Acrobot-v1", 10_000)}


def record(task: str, rows: int) -> list[Episode]:
    """Whole episodes under a random policy, until there are this many rows."""
    import gymnasium

    env = gymnasium.make(task)
    env.action_space.seed(0)
    episodes: list[Episode] = []
    while rows > 0:
        obs, _ = env.reset(seed=len(episodes))
        steps, done = [_row(obs, 0, 0.0, True, False)], False
        while not done:
            action = env.action_space.sample()
            obs, reward, terminated, truncated, _ = env.step(action)
            steps.append(_row(obs, action, float(reward), False, terminated))
            done = terminated or truncated
        episodes.append({name: np.array([step[name] for step in steps]) for name in steps[0]})
        rows -= len(steps)
    env.close()
    return episodes


def tiled(episodes: list[Episode], rows: int) -> Iterator[Episode]:
    """The episodes over and over, up to this many rows.

    A repeat comes thousands of rows later, far outside any system's unit of compression, and each
    system stores it anew.
    """
    for episode in itertools.cycle(episodes):
        rows -= length(episode)
        if rows < 0:
            return
        yield episode


def single_rows(episodes: list[Episode]) -> list[Episode]:
    return [
        {name: column[row] for name, column in episode.items()}
        for episode in episodes
        for row in range(length(episode))
    ]


def length(episode: Episode) -> int:
    return len(episode["is_first"])


def row_bytes(episodes: list[Episode]) -> int:
    return sum(column[:1].nbytes for column in episodes[0].values())


def _read(path: Path) -> Episode:
    with np.load(path) as file:
        episode = {name: file[name] for name in file if name != "logprob"}
    rows = len(next(iter(episode.values())))
    return episode | {"is_first": np.arange(rows) == 0}


def _row(obs: Any, action: Any, reward: float, first: bool, terminal: bool) -> Episode:
    if obs.ndim == 3:
        from PIL import Image

        seen = {"image": np.asarray(Image.fromarray(obs).resize((64, 64), Image.Resampling.BOX))}
    else:
        seen = {"obs": obs}
    flags = {"is_first": first, "is_terminal": terminal}
    return seen | {"action": np.int64(action), "reward": np.float32(reward)} | flags
