"""Times LeRobot's own loader, in an environment that has it. `speed.cameras` drives it.

Each line of input is `[backend, workers, seconds]`, and is answered with batches a second. An
empty line ends it.
"""

import functools
import json
import sys

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader

from benchmarks.common.timing import batches_per_second, epochs


def main(folder: str, batch_size: int, fps: int, cameras: list[str]) -> None:
    times = {f"observation.images.{name}": [-1 / fps, 0] for name in cameras}
    times |= {"observation.state": [-1 / fps, 0], "action": [step / fps for step in range(16)]}

    @functools.cache
    def batches(backend: str, workers: int):
        data = LeRobotDataset(
            "local/bench", folder, delta_timestamps=times, video_backend=backend, return_uint8=True
        )
        settings = {"num_workers": workers, "persistent_workers": workers > 0, "drop_last": True}
        # Decoders that this process has opened do not survive a fork.
        context = "spawn" if workers else None
        return epochs(
            DataLoader(data, batch_size, True, multiprocessing_context=context, **settings)
        )

    for backend, workers, seconds in map(json.loads, iter(input, "")):
        print(batches_per_second(batches(backend, workers).__next__, seconds, 5), flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
