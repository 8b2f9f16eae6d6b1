"""The drop-in while a run goes on: what it stores, samples, reports and holds in memory."""

import gc
import json
import subprocess
import sys
import tracemalloc
import types

import numpy as np
import pytest

from adapters.standin import tools as untouched
from adapters.standin.tools import row
from replaysvc_client import InvalidInput, connect
from replaysvc_client.dreamerv3_torch import install

DTYPES = {
    **dict.fromkeys(("reward", "discount", "action", "logprob"), "float32"),
    **dict.fromkeys(("is_first", "is_terminal"), "bool"),
    "where": "int32",
    "image": "uint8",
}


def assert_true_rows(batch):
    assert {key: column.dtype.name for key, column in batch.items()} == DTYPES
    for b, t in np.ndindex(16, 6):
        truth = row(*batch["where"][b, t].tolist())
        for key in DTYPES.keys() - {"is_first"}:
            assert (batch[key][b, t] == np.asarray(truth.get(key, 0), DTYPES[key])).all(), key
        assert batch["is_first"][b, t] == (t == 0 or truth["is_first"])
        if not batch["is_first"][b, t]:
            assert (batch["where"][b, t] - batch["where"][b, t - 1]).tolist() == [0, 1]


def test_batches_hold_true_rows_from_files_and_from_the_run(project, tmp_path):
    project.start(tmp_path, installed=False).collect(40)
    run = project.start(tmp_path)
    run.collect(46)
    batches = [next(run.train_batches) for _ in range(6)]
    for batch in batches:
        assert_true_rows(batch)
    numbers = np.unique([batch["where"][..., 0] for batch in batches])
    assert numbers.tolist() == [1, 2, 3, 4, 41, 42, 43, 44, 45, 46]


def test_logprob_may_first_appear_in_a_later_episode(project, tmp_path):
    run = project.start(tmp_path)
    for number in (2, 3):
        for t in range(8):
            project.tools.add_to_cache(run.train_eps, str(number), row(number, t))
        project.tools.save_episodes(run.traindir, {str(number): run.train_eps[str(number)]})
    assert_true_rows(next(run.train_batches))


def test_what_is_logged_and_the_budget(project, tmp_path):
    reports = project.start(tmp_path / "plain", installed=False).collect(80)
    run = project.start(tmp_path / "served", limit=45)
    sizes = [(19, 2), (20, 2), (39, 4), (40, 4), (39, 4), (40, 4), (39, 4), (40, 4)]
    assert run.collect(80) == [
        report | {"size": size, "episodes": episodes}
        for report, (size, episodes) in zip(reports, sizes, strict=True)
    ]
    assert project.dreamer.count_steps(run.traindir) == 80
    assert not list(run.traindir.glob("*.npz"))
    logs = {"log_hits": 6.5, "envlog_level": 22}
    assert [(e.running, e.logs) for e in run.train_eps.data.episodes()] == [(False, logs)] * 4


def test_evaluation_erases_nothing_and_samples_its_newest_rows(project, tmp_path):
    run = project.start(tmp_path, limit=5)
    for rounds in (1, 2):
        assert [report["frames"] for report in run.evaluate()] == [5, 5]
        assert len(run.eval_eps) == 1
        info = run.eval_eps.data.info()
        assert (info.steps, info.running_episodes) == (15 * rounds, 0)
        batch = next(run.eval_batches)
        assert_true_rows(batch)
        assert batch["where"][..., 0].max() == 500_000 + 3 * rounds - 1
    for t in range(200):
        project.tools.add_to_cache(run.eval_eps, "running", row(7, t))
    assert 7 in next(run.eval_batches)["where"][..., 0]
    assert project.dreamer.count_steps(run.traindir) == 0


def test_an_empty_dataset_raises_instead_of_waiting(project, tmp_path):
    with pytest.raises(InvalidInput, match="has no steps to sample"):
        next(project.start(tmp_path).train_batches)


def test_sampling_does_not_wait_for_a_limiter(project, server, tmp_path):
    run = project.start(tmp_path)
    with connect(server.url) as client:
        client.dataset(run.train_eps.data.name, limiter={"ratio": 1, "tolerance": 1000})
    run.collect(20)
    next(run.train_batches)
    assert run.train_eps.data.info().limiter["sampled_rows"] == 0


def test_other_uses_of_the_functions_still_work(project, tmp_path):
    run, tools = project.start(tmp_path), project.tools
    run.collect(20)
    assert next(tools.sample_episodes(run.train_eps, 7))["image"].shape == (7, 4, 4, 3)
    assert tools.load_episodes(run.traindir, limit=1000) is run.train_eps
    demos = tools.load_episodes(tmp_path)
    assert tools.simulate([tools.Env(iter([9]), 3)], demos, tmp_path, steps=3)[0]["size"] == 3
    assert next(tools.from_generator(tools.sample_episodes(demos, 2), 5))["reward"].shape == (5, 2)
    assert [project.dreamer.count_steps(folder) for folder in (tmp_path, run.traindir)] == [3, 20]


def test_a_second_install_starts_another_run(project, server, tmp_path):
    first = project.start(tmp_path / "first")
    first.collect(5)
    install(project.tools, server.url)
    second = project.dreamer.Run(tmp_path / "second")
    second.collect(7)
    project.tools.load_episodes.__self__.close()
    with connect(server.url) as client:
        sizes = {i.name.split("-")[0]: i.steps for i in client.datasets() if "train" in i.name}
    assert sizes == {"first": 5, "second": 7}


def test_memory_does_not_grow_with_the_dataset(project, tmp_path):
    run = project.start(tmp_path, limit=0, side=64)
    # Small batches, so that the client's fixed pool of buffers is small beside the frames.
    sequences = project.tools.sample_episodes(run.train_eps, 6)

    def held_after(steps):
        run.collect(steps)
        run.evaluate()
        for _ in range(100):
            next(sequences)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = held_after(100)
        grown = held_after(1200) - before
    finally:
        tracemalloc.stop()
    # The frames are 14.7 MB.
    assert grown < 4e6


def test_misuse_is_named(server):
    with pytest.raises(InvalidInput, match=r"lacks \['add_to_cache'"):
        install(types.ModuleType("tools"), server.url)
    with pytest.raises(InvalidInput, match=r"call install inside main\(\)"):
        install(untouched, server.url)
    assert untouched.load_episodes.__module__ == untouched.__name__


def test_as_a_script_with_a_spawned_worker_and_a_resume(project, server, tmp_path):
    command = [sys.executable, project.folder / "dreamer.py", server.url, tmp_path, "55"]
    for steps in ([0, 75], [75, 130]):
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout) == {"steps": steps, "shape": [16, 6, 4, 4, 3], "worker": 0}
        assert result.stderr.count("erase their oldest steps") == 1
    with connect(server.url) as client:
        assert [(i.total_steps, i.running_episodes) for i in client.datasets()] == [
            (30, 0),
            (130, 0),
        ]
