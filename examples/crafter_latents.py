"""Encode Crafter's frames once with a frozen network, and train a world model on the latents alone.

It needs `pip install crafter`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import crafter
import numpy as np
import torch

import replaysvc

torch.manual_seed(0)
# Stands in for a pretrained encoder: 64 x 64 x 3 bytes become 4 x 4 x 8 numbers.
encoder = torch.nn.Sequential(
    torch.nn.Conv2d(3, 16, 4, stride=4), torch.nn.GELU(), torch.nn.Conv2d(16, 8, 4, stride=4)
)


@torch.no_grad()
def encode(rows):
    return 20 * encoder(torch.from_numpy(rows["image"]).permute(0, 3, 1, 2) / 255 - 0.5).flatten(1)


with tempfile.TemporaryDirectory() as folder:
    with replaysvc.open(Path(folder, "replay")) as client:
        fields = {
            "action": {"dtype": "int64", "classes": 17},
            "latent": {"dtype": "bfloat16", "shape": [128], "optional": True},
        }
        data, env, chance = (
            client.dataset("frames", fields=fields),
            crafter.Env(seed=0),
            np.random.default_rng(0),
        )
        with data.writer() as writer:
            writer.add({"image": env.reset()})
            for action in chance.integers(17, size=200):
                image, reward, done, _ = env.step(action)
                writer.add(
                    {"image": image, "action": action, "reward": reward, "is_terminal": done}
                )
                if done:
                    break

        print(f"encoded {data.derive('latent', encode, inputs=['image'])} frames")
        # A fork shares the files, and the frames stay in the first dataset.
        latents = data.fork("latents")
        latents.drop_field("image")
        print(latents)

    options = ["--dataset", "latents", "--preset", "cpu", "--updates", "40", "--logdir", "run"]
    command = [sys.executable, "-m", "replaysvc", "train", "--store", "replay", *options]
    subprocess.run(command, cwd=folder, check=True)
    print(Path(folder, "run", "metrics.jsonl").read_text().splitlines()[-1])
