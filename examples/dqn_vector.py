"""DQN on a vector of CartPoles, in one file in the manner of CleanRL."""

import copy
import tempfile

import gymnasium
import numpy as np
import torch
from torch import nn

from replaysvc_client import connect
from replaysvc_client.torch import TransitionStream

SEED, ENVS, STEPS, LEARNING_STARTS = 0, 16, 1500, 100
BUFFER_SIZE, BATCH_SIZE, N_STEP, GAMMA, TAU = 100_000, 128, 5, 0.99, 0.02
device = "cuda" if torch.cuda.is_available() else "cpu"
rng = np.random.default_rng(SEED)
torch.manual_seed(SEED)
torch.set_num_threads(1)  # more only slow down networks this small

envs = gymnasium.make_vec(
    "CartPole-v1", ENVS, "sync", {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
)
q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
target = copy.deepcopy(q.to(device))
optimizer = torch.optim.Adam(q.parameters(), lr=2e-3)

# With a server's URL in place of the directory, actors in other processes can add to the dataset.
with tempfile.TemporaryDirectory() as directory, connect(directory) as client:
    data = client.dataset("cartpole", max_steps=BUFFER_SIZE, erase="rows")
    writer = data.writer()
    stream = TransitionStream(
        data, BATCH_SIZE, device=device, n_step=N_STEP, gamma=GAMMA, seed=SEED
    )
    batches = iter(stream)

    obs, _ = envs.reset(seed=SEED)
    for step in range(STEPS):
        with torch.no_grad():
            greedy = q(torch.as_tensor(obs, device=device)).argmax(1).cpu().numpy()
        explores = rng.random(ENVS) < max(0.05, 1 - 3 * step / STEPS)
        action = np.where(explores, rng.integers(2, size=ENVS), greedy)
        next_obs, reward, terminated, truncated, info = envs.step(action)

        # Where an episode has ended, `next_obs` is already the next one's first observation.
        arrived = next_obs.copy()
        for env in np.flatnonzero(terminated | truncated):
            arrived[env] = info["final_obs"][env]
        writer.add_transitions(obs, action, reward, arrived, terminated, truncated)
        obs = next_obs

        if step == LEARNING_STARTS:
            writer.flush()
        if step >= LEARNING_STARTS:
            batch = next(batches)
            with torch.no_grad():
                value = target(batch["next_obs"]).amax(1)
            taken = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
            loss = nn.functional.smooth_l1_loss(taken, batch["return"] + batch["discount"] * value)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for slow, fast in zip(target.parameters(), q.parameters(), strict=True):
                slow.data.lerp_(fast.data, TAU)

    writer.flush()
    scores = [episode.score for episode in data.episodes(ended=True)]

print(f"mean return: {np.mean(scores[:30]):.0f} at first, {np.mean(scores[-30:]):.0f} at last")
