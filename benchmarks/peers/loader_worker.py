"""Times another tool's loader, in an environment that has it. `speed.cameras` drives it.

Each line of input is `[backend, workers, seconds]`, and is answered with batches a second. An
empty line ends it.
"""

import functools
import json
import sys

from torch.utils.data import DataLoader

from benchmarks.common.timing import batches_per_second, epochs


def lerobot(folder: str, backend: str, fps: int, cameras: list[str]):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    times = {f"observation.images.{name}": [-1 / fps, 0] for name in cameras}
    times |= {"observation.state": [-1 / fps, 0], "action": [step / fps for step in range(16)]}
    return LeRobotDataset(
        "local/bench", folder, delta_timestamps=times, video_backend=backend, return_uint8=True
    )


def stable_worldmodel(folder: str, backend: str):
    from stable_worldmodel.data.formats.lance import LanceDataset

    return LanceDataset(folder, frameskip=5, num_steps=4)


def main(tool: str, folder: str, batch_size: int, *more: object) -> None:
    @functools.cache
    def batches(backend: str, workers: int):
        data = globals()[tool](folder, backend, *more)
        settings = {"num_workers": workers, "persistent_workers": workers > 0, "drop_last": True}
        # Decoders that this process has opened do not survive a fork.
        context = "spawn" if workers else None
        return epochs(
            DataLoader(data, batch_size, True, multiprocessing_context=context, **settings)
        )

    for backend, workers, seconds in map(json.loads, iter(input, "")):
        print(batches_per_second(batches(backend, workers).__next__, seconds, 5), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *json.loads(sys.argv[2]))
