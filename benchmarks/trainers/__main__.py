"""Train with a real trainer on a CPU, kill its server, kill it, resume, and check every batch.

python -m benchmarks.trainers NAME CHECKOUT PYTHON

PYTHON is the interpreter of an environment that has the trainer's packages and the client's.
"""

import argparse
import collections
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.server import Server
from replaysvc_client import connect

_ROOT = Path(__file__).parents[2]
_CHECKED = "__import__('benchmarks.trainers.checked').trainers.checked"
_PATIENCE_SECONDS = 600


class Trainer(NamedTuple):
    # The script with its arguments, in which LOGDIR stands for the log folder.
    command: str
    # A file, a pattern and its replacement. The first is the switch, and the others are for a CPU.
    edits: list[tuple[str, str, str]]
    # How many windows to check in each of the three phases.
    windows: int


TRAINERS = {
    "r2dreamer": Trainer(
        "train.py env=crafter device=cpu model.compile=False logdir=LOGDIR batch_size=8 "
        "batch_length=12 env.env_num=3 env.eval_episode_num=0 env.time_limit=30 env.train_ratio=16 "
        "model.deter=64 model.hidden=16 model.discrete=4 model.depth=2 model.units=16",
        [
            ("train.py", r"from buffer import Buffer", f"Buffer = {_CHECKED}.r2dreamer()"),
            ("envs/parallel.py", r"\.pin_memory\(\)", ""),
        ],
        400,
    ),
    "dreamerv3": Trainer(
        "dreamerv3/main.py --configs debug --task dummy_disc --logdir LOGDIR "
        "--logger.outputs jsonl --jax.debug False --run.save_every 2 --run.train_ratio 32",
        [("dreamerv3/main.py", r"embodied\.replay\.Replay\(", f"{_CHECKED}.dreamerv3()(")],
        600,
    ),
    "dreamerv3-torch": Trainer(
        "dreamer.py --configs crafter --logdir LOGDIR --device cpu --compile False --envs 2 "
        "--prefill 200 --pretrain 2 --batch_size 8 --batch_length 12 --train_ratio 16 "
        "--time_limit 30 --eval_every 100 --eval_episode_num 1 --video_pred_log False "
        "--dyn_hidden 16 --dyn_deter 16 --dyn_stoch 4 --dyn_discrete 4 --units 16",
        [
            ("dreamer.py", r"(def main\(.*\n)", rf"\1    {_CHECKED}.dreamerv3_torch(tools)\n"),
            ("envs/crafter.py", r"-np\.inf, np\.inf(?=.*uint8)", "0, 1"),
            ("networks.py", r'"cuda"', '"cpu"'),
            ("configs.yaml", r"cnn_depth: \d+", "cnn_depth: 2"),
        ],
        400,
    ),
    "tdmpc2": Trainer(
        "tdmpc2/train.py task=mujoco-walker episodic=true model_size=1 compile=false batch_size=32 "
        "enable_wandb=false save_video=false eval_episodes=1 mpc=false hydra.run.dir=LOGDIR",
        [
            ("tdmpc2/train.py", r"from common\.buffer .*", f"Buffer = {_CHECKED}.tdmpc2()"),
            ("tdmpc2/train.py", r"assert torch\.cuda.*", ""),
            ("tdmpc2/tdmpc2.py", r"cuda:0", "cpu"),
            ("tdmpc2/tdmpc2.py", r"capturable=True", "capturable=False"),
            ("tdmpc2/common/scale.py", r"cuda:0", "cpu"),
            ("tdmpc2/envs/__init__.py", r"(seed_steps = ).*", r"\g<1>100"),
            ("tdmpc2/config.yaml", r"submitit_local", "basic"),
        ],
        5000,
    ),
}


class Run:
    def __init__(self, trainer: Trainer, checkout: Path, python: Path, folder: Path) -> None:
        self._source, self._ledger, self._log = (folder / n for n in ("source", "ledger", "output"))
        shutil.copytree(checkout, self._source, ignore=shutil.ignore_patterns(".git"))
        for name, pattern, replacement in trainer.edits:
            path = self._source / name
            text, count = re.subn(pattern, replacement, path.read_text())
            if not count:
                raise SystemExit(f"{name} has no {pattern}: is the checkout at the guide's commit?")
            path.write_text(text)
        self._ledger.touch()
        words = trainer.command.split()
        self._command = [python, *(word.replace("LOGDIR", str(folder / "run")) for word in words)]
        self._windows = trainer.windows

    @contextlib.contextmanager
    def training(self, url: str) -> Iterator[None]:
        """The trainer runs in the block, and it and its children are killed at the end."""
        added = {"REPLAYSVC_STORE": url, "LEDGER": str(self._ledger), "PYTHONUNBUFFERED": "1"}
        added["PYTHONPATH"] = os.pathsep.join(map(str, (_ROOT, _ROOT / "clients")))
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._source,
                env=os.environ | added,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def phase(self, label: str) -> None:
        """Wait until enough more windows have been checked, and print the counts of those."""
        before, deadline = self._counts(), time.monotonic() + _PATIENCE_SECONDS
        while (counts := self._counts() - before)["windows"] < self._windows:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"the trainer has stopped:\n{self._log.read_text()[-4000:]}")
            time.sleep(1)
        print(f"{label}: " + ", ".join(f"{n:,} {name}" for name, n in counts.items()), flush=True)

    def _counts(self) -> collections.Counter[str]:
        counts = collections.Counter[str]()
        for line in self._ledger.read_text().split("\n")[:-1]:
            if line.startswith('{"checked"'):
                counts.update(json.loads(line)["checked"])
        return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=TRAINERS)
    parser.add_argument("checkout", type=Path, help="of the trainer; it is copied, not changed")
    parser.add_argument("python", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Server(Path(scratch)) as server:
        run = Run(TRAINERS[args.name], args.checkout, args.python.absolute(), Path(scratch))
        with run.training(server.url):
            run.phase("from the start")
            server.stop(signal.SIGKILL)
            server.start(keep_port=True)
            run.phase("after a kill of the server")
        with run.training(server.url):
            run.phase("after a kill of the trainer")
        with connect(server.url) as client:
            for info in client.datasets():
                print(f"dataset {info.name}: {info.episodes:,} episodes, {info.rows:,} rows")
    print("Every cell was right.")


if __name__ == "__main__":
    main()
