"""Roles as separate processes: several learners, signals and restarts."""

import signal
import sys
from pathlib import Path

from replaysvc.cli import main
from replaysvc_client import connect
from support.server import Server, wait_until

TRAIN = ["-m", "replaysvc", "train"]
BRIEF = ["--device=cpu", "--batch-size=4", "--length=8", "--set=behavior.horizon=3"]
FROZEN = ["--role=learner", "--set=replay.prefill=1", "--set=replay.ratio=0"]


def test_two_ranks_get_different_batches_and_keep_equal_weights(
    server, launch, moving_bar, logs, tmp_path
):
    with connect(server.url) as client:
        client.dataset("train").add_episode(moving_bar, id="trained on")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    options = [f"--store={server.url}", f"--logdir={logs().path}", "--updates=7", "--log-every=1"]
    options += ["--set=accumulate=2", "--set=behavior.gradient=dynamics"]
    options += ["--deterministic", "--set=replay.valid_fraction=0.01", "--set=replay.curious=0.5"]
    options += [f"--set=replay.{name}=true" for name in ("latents", "online", "snapshots")]
    # The ranks resume this, so that they have to agree on a fork.
    assert main(["train", *BRIEF, *FROZEN, *options, "--updates=1"]) == 0
    process = launch(
        *torchrun,
        Path(__file__).with_name("rank.py"),
        *["train", *BRIEF, *FROZEN, *options],
        NOTES=str(tmp_path),
        **({"GLOO_SOCKET_IFNAME": "lo0"} if sys.platform == "darwin" else {}),
    )
    output, errors = process.communicate(timeout=180)
    assert process.returncode == 0, errors

    notes = [(tmp_path / f"rank-{rank}").read_text().split() for rank in (0, 1)]
    assert len({*notes[0][::2], *notes[1][::2]}) == 12
    assert notes[0][1::2] == notes[1][1::2] and len(set(notes[0][1::2])) == 6
    assert [line["update"] for line in logs().metrics()] == [1, 2, 3, 4, 5, 6, 7]
    assert output.count("Training an agent") == 1
    with connect(server.url) as client:
        before, after = (
            client.dataset(info.name).episode("trained on")["dreamer/visits"].sum()
            for info in client.datasets()
        )
    # Of two ranks that visit a row in one update, only the later is counted.
    assert before == 2 * 4 * 8 and 6 * before < after <= 13 * before


def test_a_run_that_sigterm_stopped_ends_as_an_unbroken_one(server, launch, moving_bar, logs):
    options = [f"--store={server.url}", *BRIEF, *FROZEN, "--log-every=2"]
    broken, whole = logs("broken"), logs("whole")
    process = launch(*TRAIN, *options, f"--logdir={broken.path}", "--updates=0")
    assert "holds 0 steps and needs 1" in process.read_until("Waiting for data")
    with connect(server.url) as client:
        client.dataset("train").add_episode(moving_bar)
    process.read_until("update      2")
    process.terminate()
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (128 + signal.SIGTERM, "")

    done = int.from_bytes(broken.state()["updates/count"], sys.byteorder)
    for log in (broken, whole):
        assert main(["train", *options, f"--logdir={log.path}", f"--updates={done + 3}"]) == 0
    assert broken.state() == whole.state()


def test_a_run_survives_restarts_of_the_server_an_actor_and_the_learner(launch, logs, tmp_path):
    log = logs()

    def updates():
        return max([0, *(line["update"] for line in log.metrics())])

    def goes_on(learner):
        """More updates than the limiter's tolerance allows without new steps."""
        target = updates() + 40
        wait_until(lambda: updates() >= target or learner.poll() is not None, 120)
        assert learner.poll() is None, learner.stderr.read()

    with Server(tmp_path / "server") as server, connect(server.url) as client:
        store = f"--store={server.url}"
        learn = [*TRAIN, store, "--role=learner", f"--logdir={log.path}"]
        options = ["--task=gym:CartPole-v1", "--updates=0", "--log-every=5", *BRIEF]
        options += ["--set=replay.prefill=50", "--set=replay.pretrain=5", "--set=replay.ratio=4"]
        options += ["--set=checkpoint_seconds=0.2", "--set=evaluation.episodes=1"]
        actor = launch("-m", "replaysvc_dreamer", store, "--role=actor")
        evaluator = launch(*TRAIN, store, "--role=eval")
        learner = launch(*learn, *options)
        goes_on(learner)

        server.kill()
        server.start()
        goes_on(learner)

        actor.kill()
        actor = launch(*TRAIN, store, "--role=actor")
        actor.read_until("Posting")
        goes_on(learner)

        learner.kill()
        learner.wait()
        final = updates() + 40
        learner = launch(*learn, f"--updates={final}")
        assert int(learner.read_until("Resuming").split()[-1].replace(",", "")) > 40
        for process in (learner, actor, evaluator):
            _, errors = process.communicate(timeout=120)
            assert process.returncode == 0 and "Traceback" not in errors, errors

        logged = [line["update"] for line in log.metrics()]
        assert logged == sorted(set(logged)) and logged[-1] == final
        assert list(client.dataset("train-eval").episodes())[-1].tags["update"] == final
        assert client.dataset("train").info().limiter is None
