"""Train on Ray nodes that share no address and no folder, and kill nodes meanwhile.

    sudo python benchmarks/soak/ray_nodes.py

Each node has network, mount and process namespaces of its own. A bridge joins the nodes to each
other and to this script, which is in a network namespace with no route out. A node is killed as by
a power cut: its link goes silent first, so that no peer is told. It needs Linux, root, `ip`,
`unshare` and `nsenter`, and exits with an error if a check fails.
"""

import argparse
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from replaysvc_client import Dataset, connect

T = TypeVar("T")
NETWORK = "10.77.0"
HEAD = f"{NETWORK}.1:6379"
PATIENCE = 400
RATIO, BATCH_SIZE, LENGTH, LEARNERS, SHARDS = 8, 4, 8, 2, 2
SETTINGS = {
    "preset": "cpu",
    "task": "gym:CartPole-v1",
    "updates": 0,
    "actors": 1,
    "batch_size": BATCH_SIZE,
    "length": LENGTH,
    "log_every": 1,
    "behavior.horizon": 3,
    "replay.ratio": RATIO,
    "replay.prefill": 100,
    "replay.pretrain": 1,
    "evaluation.episodes": 0,
}
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def wait_for(what: str, condition: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: waited {PATIENCE} s for {what}")
        time.sleep(0.2)
    return result


def check(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")


class Node:
    """A machine with one address, and a disk that it alone sees, at the path `folder/disk`."""

    def __init__(self, folder: Path, number: int, cpus: int) -> None:
        self.address, self.disk = f"{NETWORK}.{number}", folder / f"node-{number}"
        self._mount, self._number, self._cpus = folder / "disk", number, cpus
        for name in ("home", "tmp"):
            (self.disk / name).mkdir(parents=True)
        # Without this file, Ray asks the clouds' metadata addresses where it runs.
        (self.disk / "home/ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def boot(self) -> None:
        # The shell is the namespace's first process, and reaps the orphans there.
        script = 'mount --bind "$0" "$1" && mount -t tmpfs shm /dev/shm && echo up && read _'
        self._holder = subprocess.Popen(
            [*UNSHARE, "bash", "-c", script, self.disk, self._mount],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        check(self._holder.stdout and self._holder.stdout.readline(), "a node boots")
        pid, name = self._holder.pid, f"nic{self._number}"
        self._link = f"to-{pid}"
        # Interfaces have another name on each node, and keep their hardware address over a boot.
        peer = ["name", name, "address", f"02:00:00:00:00:{self._number:02x}", "netns", pid]
        run("ip", "link", "add", self._link, "type", "veth", "peer", *peer)
        run("ip", "link", "set", self._link, "master", "bridge0", "up")
        inside = ["nsenter", f"--net=/proc/{pid}/ns/net", "ip"]
        run(*inside, "address", "add", f"{self.address}/24", "dev", name)
        run(*inside, "link", "set", name, "up")
        run(*inside, "link", "set", "lo", "up")
        role = ["--head", "--include-dashboard=false"] if self._number == 1 else ["--address", HEAD]
        flags = [f"--node-ip-address={self.address}", f"--num-cpus={self._cpus}", "--num-gpus=0"]
        flags += [f"--object-store-memory={128 << 20}", "--disable-usage-stats"]
        with (self.disk / "ray.log").open("a") as log:
            status = self.python(["-m", "ray.scripts.scripts", "start", *role, *flags], log).wait()
        check(status == 0, f"Ray starts: {(self.disk / 'ray.log').read_text()}")

    def python(self, arguments: list[str], log: IO[str]) -> subprocess.Popen[bytes]:
        spaces = f"/proc/{self._holder.pid}/ns"
        enter = [f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        own = {"HOME": f"{self._mount}/home", "TMPDIR": f"{self._mount}/tmp"}
        return subprocess.Popen(
            ["nsenter", *enter, sys.executable, *arguments],
            stdout=log,
            stderr=log,
            env=os.environ | own | {"RAY_TMPDIR": own["TMPDIR"]},
        )

    def kill(self) -> None:
        run("ip", "link", "set", self._link, "nomaster")
        self._holder.kill()
        self._holder.communicate()

    def runs(self) -> list[str]:
        """The names of the run's processes that have ever been here."""
        logs = [*self.disk.glob("run/*.log"), *self.disk.glob("store/shard-*")]
        return sorted(path.stem for path in logs)


class Training:
    """`replaysvc ray` on the head node."""

    def __init__(self, folder: Path, head: Node) -> None:
        self._log = folder / "launcher.log"
        flags = [f"--store={folder}/disk/store", f"--logdir={folder}/disk/run", f"--address={HEAD}"]
        flags += [f"--shards={SHARDS}", f"--learners={LEARNERS}"]
        flags += [f"--set={key}={value}" for key, value in SETTINGS.items()]
        with self._log.open("w") as log:
            self._process = head.python(["-m", "replaysvc", "ray", *flags], log)

    @property
    def output(self) -> str:
        return self._log.read_text()

    @property
    def updates(self) -> int:
        return int([0, *re.findall(r"update +([\d,]+) .*loss", self.output.replace(",", ""))][-1])

    def says(self, pattern: str, after: int = 0) -> re.Match[str]:
        def found() -> re.Match[str] | None:
            check(self._process.poll() is None, f"the run goes on:\n{self.output[-3000:]}")
            return re.search(pattern, self.output[after:])

        return wait_for(repr(pattern), found)

    def trains(self, updates: int) -> None:
        for _ in range(updates):
            self.says(r"update +[\d,]+ .*loss", len(self.output))

    def stop(self) -> int:
        # nsenter passes on its child's status, but no signal.
        pid = self._process.pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGTERM)
        return self._process.wait(PATIENCE)


def check_ratio(training: Training, data: Dataset) -> None:
    """Over more updates than the tolerance could feed."""
    before = data.info().total_steps
    training.trains(40)
    info = data.info()
    limiter: dict[str, Any] = info.limiter or {}
    check(limiter and info.total_steps > before, "the actor writes under a limiter")
    achieved = limiter["sampled_rows"] / limiter["written_steps"]
    print(
        f"  update {training.updates}: {limiter['sampled_rows']} rows for "
        f"{limiter['written_steps']} steps, a ratio of {achieved:.2f} for {RATIO}; "
        f"lead {limiter['lead']:.0f}, tolerance {limiter['tolerance']}"
    )
    bound = 2 * limiter["tolerance"] + SHARDS * BATCH_SIZE * LENGTH
    check(abs(limiter["lead"]) <= bound, "the lead is within its bounds")


def scenario(folder: Path) -> None:
    run("ip", "link", "add", "bridge0", "type", "bridge")
    run("ip", "address", "add", f"{NETWORK}.254/24", "dev", "bridge0")
    run("ip", "link", "set", "bridge0", "up")
    (folder / "disk").mkdir()
    # Each process reserves one CPU, so these numbers and the order of booting decide who is where.
    head, storage, worker, spare = (Node(folder, n + 1, c) for n, c in enumerate((2, 1, 2, 2)))
    head.boot()
    storage.boot()
    training = Training(folder, head)
    training.says("Waiting for Ray to place the learners")
    worker.boot()
    urls = [training.says(rf"Started shard-{n} at (\S+)\n")[1] for n in range(SHARDS)]
    data = connect(urls, os.environ["REPLAYSVC_TOKEN"], retry_seconds=PATIENCE).dataset("train")
    training.trains(1)
    for node in (head, storage, worker):
        print(f"{node.address} runs {', '.join(node.runs())}")
    check(worker.runs() == ["actor-0", "learner-1"], "one node has just an actor and a learner")
    check(len(storage.runs()) == 1, "one node has just a shard")
    check_ratio(training, data)

    print(f"Killing {worker.address}, and booting {spare.address} in its place")
    began, mark, updates = time.monotonic(), len(training.output), training.updates
    worker.kill()
    spare.boot()
    training.says("the learners start again", mark)
    noticed = time.monotonic() - began
    resumed = training.says(r"Resuming after update (\d+)|update +1 .*loss", mark)[1] or 0
    training.trains(1)
    print(f"  noticed after {noticed:.0f} s, and training after {time.monotonic() - began:.0f} s")
    print(f"  killed at update {updates}, and resumed after update {resumed}")
    check(int(resumed) >= updates, "no update is lost")
    check_ratio(training, data)

    print(f"Killing {storage.address}, and booting it again once Ray has given it up")
    mark, held = len(training.output), {episode.id: episode.rows for episode in data.episodes()}
    storage.kill()
    training.says(r"marked dead|is lost", mark)
    began = time.monotonic()
    storage.boot()
    training.trains(10)
    print(f"  training {time.monotonic() - began:.0f} s after the boot began")
    now = {episode.id: episode.rows for episode in data.episodes()}
    check(all(now.get(id, 0) >= rows for id, rows in held.items()), "no stored row is lost")
    check_ratio(training, data)

    check(training.stop() == 128 + signal.SIGTERM, "the run stops when asked to")
    check((head.disk / "run/checkpoint.npz").exists(), "the leader's node has the checkpoint")
    check(not any((folder / "disk").iterdir()), "nothing is written outside the nodes")
    print("All checks hold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", action="store_true", help="keep the nodes' disks and the logs")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        check(os.getpid() == 1, "--inside is only for this script's own namespaces")
        scenario(args.inside)
        return
    tools = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    if not tools or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        sys.exit("This needs ip, unshare and nsenter, and the right to make namespaces")
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "REPLAYSVC_", "GLOO_")) and "proxy" not in name.lower()
    }
    variables |= {"REPLAYSVC_TOKEN": secrets.token_hex(16), "RAY_USAGE_STATS_ENABLED": "0"}
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # Short, because it holds Ray's sockets.
    folder = tempfile.mkdtemp(prefix="n", dir="/tmp")
    # As an exception, it has `subprocess.run` kill its child.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        # Every process of every node ends with the first one in these namespaces.
        command = [*UNSHARE, sys.executable, "-u", __file__, f"--inside={folder}"]
        sys.exit(subprocess.run(command, env=variables, check=False).returncode)
    finally:
        if args.keep:
            print(f"The disks and logs are in {folder}")
        else:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
