"""A real Ray on loopback. It is slow to start, so one test takes it through every stage.

The quick run leaves out the two stages that load torch in every process again.
"""

import contextlib
import http.client
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from replaysvc_client import AccessDenied, connect
from support import cells
from support.effort import thorough
from support.server import clean_environment, wait_until

HERE = Path(__file__).parent
PATIENCE = 300
TOKEN = "only-in-variables"
TRAIN = ["--task=gym:slow_pole:SlowPole-v0", "--batch-size=4", "--length=8", "--log-every=1"]
TRAIN += ["--set=preset=cpu"]
TRAIN += ["--set=behavior.horizon=3", "--set=replay.prefill=20", "--set=replay.pretrain=1"]
TRAIN += ["--set=evaluation.episodes=0"]


class Program:
    def __init__(self, log, arguments, variables):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=variables,
            )

    @property
    def output(self):
        return self._log.read_text()

    def says(self, pattern, after=0):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output[after:])
            assert match or not ended, self.output
            return match

        return wait_until(found, PATIENCE)

    def trains_on(self):
        """More updates than the batches that were fetched ahead could feed."""
        self.says(r"(?s)(update +\d+ [^\n]*loss.*?){8}", after=len(self.output))

    def ends(self):
        self.process.stdin.close()
        return self.process.wait(PATIENCE)

    def close(self):
        self.process.terminate()
        self.ends()


class Launcher:
    def __init__(self, folder, cleanup):
        self._folder, self._cleanup, self.programs = folder, cleanup, []
        # Short, because it holds Ray's sockets.
        self.ray_folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        # Any HTTP request of Ray's would come here instead of leaving the machine.
        self.proxy = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        proxy = f"http://127.0.0.1:{self.proxy.getsockname()[1]}"
        self.variables = {
            name: value
            for name, value in clean_environment().items()
            if not name.startswith("RAY_") and not name.lower().endswith("_proxy")
        }
        self.variables |= {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1"}
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        self.variables |= {"RAY_TMPDIR": str(self.ray_folder), "PYTHONPATH": path}

    def __call__(self, *arguments):
        log = self._folder / f"program-{len(self.programs)}.log"
        self.programs.append(Program(log, arguments, self.variables))
        self._cleanup.callback(self.programs[-1].close)
        return self.programs[-1]


class Scribe:
    """Writes rows that can be checked, until it is stopped, and counts those that it flushed."""

    def __init__(self, data):
        self._data, self.stop, self.flushed = data, threading.Event(), 0

    def run(self):
        with self._data.writer() as writer:
            while not self.stop.wait(0.02):
                for episode in range(4):
                    writer.add(cells.one_row(episode, self.flushed), env=episode)
                writer.flush()
                self.flushed += 1

    def goes_on(self, future):
        wanted = self.flushed + 5
        wait_until(lambda: self.flushed >= wanted or (future.done() and future.result()), PATIENCE)


def processes(naming):
    """The parent and command line of each process whose arguments name this path, by pid."""
    table = subprocess.check_output(["ps", "-axww", "-o", "pid=,ppid=,args="], text=True)
    rows = (line.split(None, 2) for line in table.splitlines() if str(naming) in line)
    return {int(pid): (int(parent), command) for pid, parent, command in rows}


def server(shard):
    return json.loads((shard / "lock").read_text())["pid"]


def contents(data):
    """Without the latents, which learners go on writing back."""
    fixed = [name for name, field in data.info().fields.items() if not field.mutable]
    return {one.id: data.episode(one.id, fields=fixed) for one in data.episodes()}


def held_cells(urls):
    """Each of the scribe's episodes, with the shard that holds it."""
    with connect(urls, TOKEN) as client:
        whole, held = contents(client.dataset("cells")), {}
    for number, url in enumerate(urls):
        # The public routes tell of a shard's own part.
        with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as link:
            link.request(
                "GET", "/v1/datasets/cells/episodes", headers={"Authorization": f"Bearer {TOKEN}"}
            )
            for arrays in (whole[one["id"]] for one in json.load(link.getresponse())["episodes"]):
                assert held.setdefault(int(arrays["episode"][0]), (number, arrays))[1] is arrays
    return held


def urls_of(run):
    return [run.says(rf"Started shard-{number} at (\S+)\n")[1] for number in range(2)]


def saved_updates(logdir):
    with np.load(logdir / "checkpoint.npz") as checkpoint:
        return int(checkpoint["updates/count"])


def test_training_on_ray_survives_kills_and_resumes(tmp_path):
    with ExitStack() as cleanup:
        launch = Launcher(tmp_path, cleanup)
        owner = launch(HERE / "own_code.py", tmp_path / "own")
        facts = json.loads(owner.says(r"Facts (.*)\n")[1])
        check_own_shards(facts)

        launch.variables |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": facts["ray_token"],
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "REPLAYSVC_TOKEN": TOKEN,
        }
        store, logdir = tmp_path / "store", tmp_path / "run"

        def command(*flags):
            places = [f"--address={facts['address']}", f"--store={store}", f"--logdir={logdir}"]
            return launch("-m", "replaysvc", "ray", *places, "--cpus=0", "--shards=2", *flags)

        named = "--serve-flags=--allow-host name-{shard}"
        first = command(*TRAIN, "--learners=2", "--updates=0", named)
        if thorough():
            kill_a_learner(first, logdir)
        flushed, held = check_kills(first, store, logdir)
        check_stop(first, store, logdir)
        if thorough():
            check_resume(command, logdir, flushed, held)

        check_wiped_disk(owner, tmp_path / "own")
        assert owner.ends() == 0
        wait_until(lambda: not processes(launch.ray_folder), PATIENCE)
        assert not select.select([launch.proxy], [], [], 0)[0], "Ray tried to reach another host"
        logs = [*tmp_path.rglob("*.log"), *launch.ray_folder.glob("ray/session_2*/logs/*.*")]
        assert not [log for log in logs if log.is_file() and TOKEN.encode() in log.read_bytes()]
        assert not [program.output for program in launch.programs if "Traceback" in program.output]


@pytest.mark.thorough
def test_ranks_see_each_others_gpus_and_no_other_jobs(tmp_path):
    with ExitStack() as cleanup:
        launch = Launcher(tmp_path, cleanup)
        launch.variables |= {"RAY_OVERRIDE_RESOURCES": '{"GPU": 3}'}
        launch.variables |= {"CUDA_VISIBLE_DEVICES": "5,6,7"}
        run = launch(HERE / "logical_gpus.py", tmp_path)
        assert run.ends() == 0, run.output
    told = [(tmp_path / f"learner-{rank}.log").read_text().split() for rank in range(2)]
    assert told == [[told[0][0], "0"], [told[0][0], "1"]]
    assert sorted([*told[0][0].split(","), run.says(r"Taken (\d)")[1]]) == ["5", "6", "7"]


@pytest.mark.thorough
def test_gpu_nodes_that_are_scaled_to_zero_count(tmp_path):
    with ExitStack() as cleanup:
        launch = Launcher(tmp_path, cleanup)
        launch.variables |= {"CUDA_VISIBLE_DEVICES": ""}
        launch(HERE / "logical_gpus.py", tmp_path).says("Could scale up: True")


def check_own_shards(facts):
    assert facts["address"].startswith("127.0.0.1:")
    assert facts["home"] == str(Path.home())
    with connect(facts["url"], facts["token"]) as client:
        assert client.dataset("own").episode("from-a-task")["x"].tolist() == [1, 2, 3]
    with connect(facts["url"]) as client, pytest.raises(AccessDenied):
        client.datasets()


def check_kills(run, store, logdir):
    urls = urls_of(run)
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
    shards = [store / "shard-0", store / "shard-1"]
    with connect(urls, TOKEN, retry_seconds=PATIENCE) as client, ThreadPoolExecutor() as pool:
        run.trains_on()
        assert "so the learners use the CPU" in run.output
        limiter = client.dataset("train").info().limiter
        assert limiter["sampled_rows"] and abs(limiter["lead"]) <= 2 * limiter["tolerance"]
        assert json.loads((logdir / "run.json").read_text())["learners"] == 2
        running = processes(store.parent)
        assert not [command for _, command in running.values() if TOKEN in command]
        assert running[server(shards[1])][1].endswith("--allow-host name-1")
        train = client.dataset("train")
        acted = contents(train)

        scribe = Scribe(client.dataset("cells"))
        writing = pool.submit(scribe.run)
        try:
            # A server, and then the Ray worker under the other one.
            for shard, victim in zip(
                shards, (server(shards[0]), running[server(shards[1])][0]), strict=True
            ):
                scribe.goes_on(writing)
                old = server(shard)
                os.kill(victim, signal.SIGKILL)
                wait_until(lambda shard=shard, old=old: old not in processes(shard), PATIENCE)
                scribe.goes_on(writing)
                steps = train.info().total_steps
                run.trains_on()
                wait_until(lambda steps=steps: train.info().total_steps > steps, PATIENCE)
                assert list(processes(shard)) == [server(shard)] != [old]
        finally:
            scribe.stop.set()
        writing.result()
        assert acted
        for episode, arrays in acted.items():
            cells.assert_same(
                train.episode(episode, stop=len(arrays["reward"]), fields=list(arrays)), arrays
            )

    held = held_cells(urls)
    assert sorted(number for number, _ in held.values()) == [0, 0, 1, 1]
    for episode in range(4):
        cells.assert_episode(held[episode][1], episode, scribe.flushed)

    return scribe.flushed, held


def kill_a_learner(run, logdir):
    """As soon as there is one, which spares loading torch twice."""
    urls_of(run)

    def ranks():
        return [pid for pid, (_, line) in processes(logdir).items() if "--role=learner" in line]

    os.kill(wait_until(ranks, PATIENCE)[-1], signal.SIGKILL)
    run.says("was killed, so the learners start again")


def check_stop(run, store, logdir):
    reported = int(re.findall(r"update +(\d+) .*loss", run.output)[-1])
    run.process.terminate()
    assert run.ends() == 128 + signal.SIGTERM, run.output
    assert saved_updates(logdir) >= reported
    assert not processes(store) and not processes(logdir)
    for number in range(2):
        assert (store / f"shard-{number}" / "server.log").read_text().endswith("stopped\n")


def check_resume(command, logdir, flushed, held):
    """The task and the other settings come from the checkpoint."""
    done = saved_updates(logdir)
    run = command(f"--updates={done + 3}", "--set=evaluation.episodes=1")
    again = held_cells(urls_of(run))
    for episode in range(4):
        assert again[episode][0] == held[episode][0]
        cells.assert_episode(again[episode][1], episode, flushed)
    assert run.ends() == 0, run.output
    assert "Resuming 2 shards" in run.output
    assert f"Resuming after update {done:,}" in run.output
    assert saved_updates(logdir) == done + 3
    lines = map(json.loads, (logdir / "metrics.jsonl").read_text().splitlines())
    assert [line["update"] for line in lines if "eval/return" in line][-1] == done + 3


def check_wiped_disk(owner, store):
    pid = server(store / "shard-0")
    (store / "shard-0").rename(store / "elsewhere")
    os.kill(pid, signal.SIGKILL)
    owner.says("shard-0 is not started on an empty disk")
    assert not (store / "shard-0").exists()
