"""What trainers ask for: transitions, frame stacks, r2dreamer's step and a policy's batch."""

import functools
import itertools
import tempfile
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from benchmarks.common.bench import SETTLE_SECONDS, Bench, fill, sent_bytes, serving, table_bytes
from benchmarks.common.episodes import Episode
from benchmarks.common.report import OURS
from benchmarks.common.server import own_memory
from benchmarks.common.timing import BATCH, LENGTH, drawing, in_turns
from benchmarks.peers.systems import columns
from benchmarks.speed import scale
from replaysvc_client import Dataset
from replaysvc_client.transitions import stream_transitions

_ENVS, _EPISODE_STEPS = 100, 1000


def transitions(bench: Bench) -> None:
    for numbers in ((48, 12), (17, 6)):
        _transitions(bench, *numbers)


def _transitions(bench: Bench, seen: int, acted: int) -> None:
    """cpprb and `stream_transitions` give arrays, and the two buffers of SB3 tensors."""
    import cpprb
    from gymnasium.spaces import Box
    from stable_baselines3.common import buffers

    from replaysvc_client import sb3

    steps, random = 10 * bench.rows, np.random.default_rng(0)
    spaces = Box(-1, 1, (seen,)), Box(-1, 1, (acted,))
    shapes = {"obs": seen, "next_obs": seen, "act": acted, "rew": 1, "done": 1}
    compiled = cpprb.ReplayBuffer(steps, {name: {"shape": n} for name, n in shapes.items()})
    with serving(steps) as (server, data):
        ours = sb3.ReplayBuffer(steps, *spaces, "cpu", _ENVS, store=server.url, name=data.name)
        stock = buffers.ReplayBuffer(steps, *spaces, "cpu", _ENVS)
        obs = random.random((_ENVS, seen), np.float32)
        for step in range(1, steps // _ENVS + 1):
            after, action = (random.random((_ENVS, n), np.float32) for n in (seen, acted))
            reward, done = action[:, 0], np.full(_ENVS, step % _EPISODE_STEPS == 0)
            for buffer in (ours, stock):
                buffer.add(obs, after, action, reward, done, [{}] * _ENVS)
            compiled.add(obs=obs, next_obs=after, act=action, rew=reward, done=done)
            obs = after
        ours.size()
        time.sleep(SETTLE_SECONDS)
        _saving(bench, steps, seen, {"SB3": stock, OURS: ours})
        for size in (256, 32_768):
            bench.report.section(
                f"{size:,} transitions of {steps:,}, with {seen} + {acted} numbers"
            )
            contenders = {
                label: drawing(lambda buffer=buffer, size=size: buffer.sample(size))
                for label, buffer in (
                    ("SB3", stock),
                    ("cpprb", compiled),
                    (f"{OURS}, SB3's adapter", ours),
                )
            }
            stream = stream_transitions(data, size)
            contenders[OURS] = drawing(stream.__next__)
            # Streams load their mirrors meanwhile.
            in_turns(contenders, 3, bench.seconds)
            rates = in_turns(contenders, bench.rounds, bench.seconds)
            bench.report.rates(rates, "batches/s", ("SB3", "cpprb"))
            stream.close()
        ours.close()


def adding(bench: Bench) -> None:
    envs, rows = 4096, 30 * bench.rows
    bench.report.section(f"{rows:,} rows of 245 bytes from {envs:,} environments, until flushed")

    def turn(write: Any, seconds: float) -> float:
        with serving(rows // 3) as (_, data):
            return write(data, envs, rows)

    writes = {
        "add_batch": scale.write,
        f"{OURS}, add_transitions": _write_transitions,
        f"{OURS}, with priorities": functools.partial(_write_transitions, priority=np.ones(envs)),
    }
    contenders = {label: functools.partial(turn, write) for label, write in writes.items()}
    bench.report.rates(in_turns(contenders, bench.rounds, 0), "rows/s", ("add_batch",))


def _write_transitions(data: Dataset, envs: int, rows: int, **options: Any) -> float:
    """As `scale.write`. The batches whose rows would be first mark the steps that end episodes."""
    batches, no = scale.steps(envs), np.zeros(envs, bool)
    obs, started = next(batches)["obs"], time.perf_counter()
    with data.writer() as writer:
        for batch in itertools.islice(batches, rows // envs):
            step = batch["action"], batch["reward"], batch["obs"], batch["is_first"], no
            writer.add_transitions(obs, *step, **options)
            obs = batch["obs"]
    seconds, info = time.perf_counter() - started, data.info()
    return (info.total_steps + info.total_episodes) / seconds


def _saving(bench: Bench, steps: int, seen: int, buffers: dict[str, Any]) -> None:
    """As `save_replay_buffer` does. That does not sync its file, and a snapshot is synced."""
    from stable_baselines3.common.save_util import save_to_pkl

    def turn(buffer: Any, seconds: float) -> float:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            save_to_pkl(f"{folder}/buffer.pkl", buffer)
            return 1e3 * (time.perf_counter() - started)

    bench.report.section(f"Saving a buffer of {steps:,} transitions, with {seen} numbers observed")
    contenders = {label: functools.partial(turn, buffer) for label, buffer in buffers.items()}
    bench.report.rates(in_turns(contenders, bench.rounds, 0), "ms", ("SB3",))


def stacks(bench: Bench, name: str, episodes: list[Episode]) -> None:
    """SB3's buffer gets a sixth of the rows, so that it fits in memory."""
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common import buffers

    report, learner, steps = bench.report, psutil.Process(), 3 * bench.rows
    report.section(f"32 transitions of {steps:,}, with stacks of 4 grey 84 x 84 frames of {name}")
    episodes = [episode | {"image": _grey(episode["image"])} for episode in episodes]
    with serving(steps) as (server, data):
        fill(data, episodes, steps)
        time.sleep(SETTLE_SECONDS)
        before = own_memory(learner)
        stream = stream_transitions(data, 32, obs="image", stack=4)
        for _ in range(steps // 30):
            next(stream)
        used = own_memory(learner) - before + server.memory() + server.disk()[0] + table_bytes()
        frames = columns(episodes, steps // 6)["image"]
        stock = buffers.ReplayBuffer(
            len(frames) - 4, Box(0, 255, (4, 84, 84), np.uint8), Discrete(18), "cpu"
        )
        for row in range(stock.buffer_size):
            pair = frames[None, row : row + 4], frames[None, row + 1 : row + 5]
            stock.add(*pair, *np.zeros((3, 1)), [{}])
        contenders = {"SB3": drawing(lambda: stock.sample(32)), OURS: drawing(stream.__next__)}
        report.rates(in_turns(contenders, bench.rounds, bench.seconds), "batches/s", ("SB3",))
        stream.close()
    report.figure("SB3's arrays for all rows", 2 * steps * stock.observations[0].nbytes / 1e6, "MB")
    report.figure("the server, its files, the tables and the learner's growth", used / 1e6, "MB")


def _grey(frames: np.ndarray) -> np.ndarray:
    rows, places = (np.arange(84) * size // 84 for size in frames.shape[1:3])
    return frames[:, rows[:, None], places].mean(-1).astype(np.uint8)


def latents(bench: Bench, name: str, episodes: list[Episode]) -> None:
    import torch
    from tensordict import TensorDict

    from replaysvc_client import connect, r2dreamer

    rows, shapes = bench.rows // 5, {"stoch": (32, 16), "deter": (2048,)}
    bench.report.section(f"r2dreamer's step, at {rows:,} rows of {name}")
    config = SimpleNamespace(batch_size=BATCH, batch_length=LENGTH, max_size=rows, device="cpu")
    new = {key: torch.rand(BATCH, LENGTH, *shape) for key, shape in shapes.items()}
    arrays = {key: array[:rows] for key, array in columns(episodes, 2 * rows).items()}
    with serving(rows) as (server, plain), connect(server.url) as client:
        buffer = r2dreamer.Buffer(config, server.url)
        fields = {
            key: {"dtype": "float32", "shape": s, "mutable": True} for key, s in shapes.items()
        }
        client.dataset(plain.name, fields=fields)
        with plain.writer(aligned="action") as writer:
            for tick in range(rows // BATCH):
                step = {key: array[tick :: rows // BATCH] for key, array in arrays.items()}
                step |= {key: value[:, 0].numpy() for key, value in new.items()}
                writer.add_batch(step)
                buffer.add_transition(TensorDict(step, BATCH))
        buffer.count()
        time.sleep(SETTLE_SECONDS)
        stream = plain.stream(BATCH, LENGTH, context=1, ids=True)

        def durably() -> None:
            plain.update(next(stream)["sample/step_id"][:, 1:], fields=new)

        contenders = {
            "all cells, durable": _until_stored(durably, plain.flush),
            OURS: _until_stored(lambda: buffer.update(buffer.sample()[1], **new), buffer.count),
        }
        rates = in_turns(contenders, bench.rounds, 2 * bench.seconds)
        bench.report.rates(rates, "steps/s", ("all cells, durable",))
        buffer.close()


def _until_stored(step: Any, flush: Any) -> Any:
    def rate(seconds: float) -> float:
        started = time.perf_counter()
        for count in itertools.count(1):
            step()
            if time.perf_counter() - started > seconds:
                flush()
                return count / (time.perf_counter() - started)

    return rate


def policy(bench: Bench, name: str, episodes: list[Episode]) -> None:
    report = bench.report
    report.section(f"64 windows of 2 frames and 16 actions, over a socket and uncached: {name}")
    offsets = {"image": [-1, 0], "action": range(1, 17)}
    window = {"mode": "pad", "fields": list(offsets), "cache_bytes": 0}
    with serving(0, "--no-direct-reads") as (server, data):
        fill(data, episodes, bench.rows)
        time.sleep(SETTLE_SECONDS)
        kinds = {
            "every cell": (17, window | {"context": 1}),
            OURS: (17, window | {"context": 1, "offsets": offsets}),
            "2 frames alone": (1, window | {"context": 1, "fields": ["image"]}),
        }
        for label, (length, options) in kinds.items():
            before = sent_bytes(server)
            with data.stream(64, length, seed=0, prefetch=0, **options) as stream:
                for _ in range(100):
                    next(stream)
            report.figure(f"sent for a batch, {label}", (sent_bytes(server) - before) / 1e5, "kB")
        contenders = {
            label: drawing(data.stream(64, length, **options).__next__)
            for label, (length, options) in kinds.items()
        }
        rates = in_turns(contenders, bench.rounds, bench.seconds)
        report.rates(rates, "batches/s", ("every cell", "2 frames alone"))
