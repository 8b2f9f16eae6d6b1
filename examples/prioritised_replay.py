"""Prioritised replay: write each row's loss back, so that surprising rows are drawn more often."""

import tempfile

import numpy as np

import replaysvc

with tempfile.TemporaryDirectory() as directory, replaysvc.open(directory) as client:
    # A mutable field can be set after its row is stored, as a learner's latent states are.
    data = client.dataset("train", fields={"visits": {"dtype": "int32", "mutable": True}})
    for _ in range(20):
        reward = np.zeros(100, np.float32)
        reward[50] = 1  # one row in a hundred is rewarded
        data.add_episode({"obs": np.arange(100, dtype=np.float32), "reward": reward})

    for index in range(100):
        # With priority_anchor="any", a sequence is placed around the row that was drawn.
        batch = data.sample(
            16, 8, select="priority", priority_anchor="any", ids=True, seed=0, index=index
        )
        loss = batch["reward"] ** 2  # of a model that always predicts no reward
        data.update(
            batch["sample/step_id"], priority=loss + 0.001, fields={"visits": batch["visits"] + 1}
        )
        data.flush()  # optional: makes the next sample see this update

    for select in ({"select": "uniform"}, {"select": "priority", "priority_anchor": "any"}):
        batch = data.sample(1000, 8, seed=1, **select)
        share = batch["reward"].any(axis=1).mean()
        print(f"{select['select']}: {share:.0%} of sequences hold a reward")

    visits = np.stack([data.episode(episode.id)["visits"] for episode in data.episodes()])
    print(f"visits: {visits[:, 50].mean():.0f} to a rewarded row, {np.median(visits):.0f} to most")
