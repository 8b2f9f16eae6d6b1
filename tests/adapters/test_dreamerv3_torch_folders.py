"""The drop-in between runs: whose datasets are whose, .npz files, and the step count."""

import shutil

import numpy as np
import pytest

from replaysvc_client import Conflict, Dataset, InvalidInput, NotFound, SchemaError, connect
from replaysvc_client.dreamerv3_torch import install


def numbers(cache):
    data = cache.data
    return [data.episode(episode.id)["where"][0, 0] for episode in data.episodes()]


def test_folders_of_one_name_never_share_a_dataset(project, tmp_path):
    names = set()
    for parent, name in [("a", None), ("b", None), ("c", "walker"), ("d", "walker")]:
        run = project.start(tmp_path / parent / "run", name=name)
        run.collect(20)
        assert (run.first_step, run.train_eps.data.info().steps) == (0, 20)
        assert run.train_eps.data.name.startswith(f"{name or 'run'}-")
        names |= {run.train_eps.data.name, run.eval_eps.data.name}
    assert len(names) == 8


def test_a_wiped_folder_starts_afresh(project, tmp_path):
    project.start(tmp_path / "run").collect(20)
    shutil.rmtree(tmp_path / "run")
    run = project.start(tmp_path / "run")
    assert (run.first_step, run.train_eps.data.info().steps) == (0, 0)


def test_a_folder_may_move_but_a_copy_may_not_resume(project, tmp_path):
    project.start(tmp_path / "run").collect(25)
    (tmp_path / "run").rename(tmp_path / "moved")
    assert project.start(tmp_path / "moved").first_step == 25
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")
    with pytest.raises(Conflict, match="is a copy of"):
        project.start(tmp_path / "copy")


@pytest.mark.parametrize("which", ["train_eps", "eval_eps"])
def test_a_missing_dataset_stops_a_resume(project, server, tmp_path, which):
    run = project.start(tmp_path, keep_npz=True)
    run.collect(20)
    name = getattr(run, which).data.name
    with connect(server.url) as client:
        client.delete_dataset(name)
        with pytest.raises(NotFound, match=name):
            project.start(tmp_path)
        assert name not in [info.name for info in client.datasets()]
    (run.traindir / "replaysvc.json").write_text("{")
    with pytest.raises(InvalidInput, match="is damaged"):
        project.start(tmp_path)
    (run.traindir / "replaysvc.json").unlink()
    assert numbers(project.start(tmp_path).train_eps) == [1, 2]


def test_files_are_imported_once_and_all_of_them_count(project, tmp_path, caplog):
    plain = project.start(tmp_path, installed=False)
    plain.collect(80)
    plain.evaluate()
    newest = max(plain.traindir.iterdir())
    newest.write_bytes(newest.read_bytes()[:200])
    run = project.start(tmp_path, limit=40)
    assert f"skipped {newest}" in caplog.text
    assert (run.first_step, project.dreamer.count_steps(run.traindir)) == (80, 80)
    assert (numbers(run.train_eps), numbers(run.eval_eps)) == ([5, 6, 7], [500_000, 500_002])
    run.collect(20)
    caplog.clear()
    run = project.start(tmp_path, limit=1000)
    assert "importing" not in caplog.text
    assert (run.first_step, numbers(run.train_eps)) == (100, [6, 7, 81, 82])
    assert len(list(run.traindir.glob("*.npz"))) == 8


def test_an_interrupted_import_is_finished(project, tmp_path, monkeypatch):
    project.start(tmp_path, installed=False).collect(40)
    add_episode = Dataset.add_episode

    def interrupt_at_the_third(data, arrays, **options):
        add_episode(data, arrays, **options)
        if arrays["where"][0, 0] == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Dataset, "add_episode", interrupt_at_the_third)
        project.start(tmp_path)
    run = project.start(tmp_path)
    assert (run.first_step, project.dreamer.count_steps(run.traindir)) == (40, 40)
    assert numbers(run.train_eps) == [1, 2, 3, 4]


def test_odd_files(project, tmp_path, caplog):
    plain = project.start(tmp_path, installed=False)
    plain.collect(20)
    first, second = sorted(plain.traindir.iterdir())
    with np.load(first) as file:
        arrays = dict(file)
    np.savez(first, **arrays | {"log_rare": np.ones(2)})
    np.savez(second, **arrays | {"notes": np.array([{}] * 11)})
    assert numbers(project.start(tmp_path).train_eps) == [1]
    assert "pickled objects, which are never loaded" in caplog.text
    np.savez(plain.traindir / "other-11.npz", **arrays | {"action": np.ones((11, 5))})
    with pytest.raises(SchemaError, match=r"other-11\.npz: field 'action'"):
        project.start(tmp_path)


def test_kept_files_are_the_projects_own_and_count_once(project, tmp_path):
    plain = project.start(tmp_path / "plain", installed=False)
    plain.collect(40)
    run = project.start(tmp_path / "run", keep_npz=True)
    run.collect(40)
    for path in plain.traindir.iterdir():
        with np.load(path) as theirs, np.load(run.traindir / path.name) as ours:
            np.testing.assert_equal(dict(ours), dict(theirs))
    # The two lines are taken out for a while, and then put back.
    project.start(tmp_path / "run", installed=False).collect(20)
    run = project.start(tmp_path / "run")
    assert (run.first_step, numbers(run.train_eps)) == (60, [1, 2, 3, 4, 41, 42])


def test_offline_episodes_are_sampled_but_not_counted(project, tmp_path):
    source = project.start(tmp_path / "source", installed=False)
    source.collect(40)
    files = sorted(source.traindir.iterdir())
    for logdir, first_step in [("a", 0), ("b", 0), ("a", 5)]:
        run = project.start(tmp_path / logdir, offline=source.traindir)
        assert (run.first_step, run.train_eps.data.info().steps) == (first_step, 40 + first_step)
        run.collect(5)
        assert project.dreamer.count_steps(run.traindir) == first_step + 5
    assert sorted(source.traindir.iterdir()) == files


def test_a_smaller_dataset_size_erases_nothing_unasked(project, server, tmp_path):
    run = project.start(tmp_path)
    run.collect(40)
    with pytest.raises(Conflict, match="max_steps=20, shrink=True"):
        project.start(tmp_path, limit=20)
    with connect(server.url) as client:
        assert client.dataset(run.train_eps.data.name).info().steps == 40
        client.dataset(run.train_eps.data.name, max_steps=20, shrink=True)
    assert project.start(tmp_path, limit=20).first_step == 40


def test_runs_share_the_files_of_one_offline_dataset(project, client, tmp_path, caplog):
    source = project.start(tmp_path / "source", installed=False, side=32)
    source.collect(40)
    for logdir in "ab":
        caplog.clear()
        run = project.start(tmp_path / logdir, offline=source.traindir, side=32)
        assert ("importing" in caplog.text) == (logdir == "a")
        run.collect(20)
        assert numbers(run.train_eps) == [1, 2, 3, 4, 1, 2]
    (shared,) = [info for info in client.datasets() if info.name.endswith("-offline")]
    assert shared.steps == 40


def test_a_directory_is_a_store(project, tmp_path):
    project.start(tmp_path / "run", store=tmp_path / "store", retry_seconds=5).collect(20)
    assert project.start(tmp_path / "run", store=tmp_path / "store").first_step == 20
    project.stop()
    with connect(tmp_path / "store") as client:
        assert sum(info.steps for info in client.datasets()) == 20


def test_a_resumed_run_that_counted_its_steps_before_install_raises(project, server, tmp_path):
    def main(logdir):
        project.start(logdir, installed=False)
        folder = logdir / "train_eps"
        project.dreamer.count_steps(folder)
        install(project.tools, server.url)
        try:
            project.tools.load_episodes(folder)
        finally:
            project.tools.load_episodes.__self__.close()

    main(tmp_path / "new")
    project.start(tmp_path / "old").collect(20)
    with pytest.raises(InvalidInput, match="install was called after count_steps"):
        main(tmp_path / "old")


def test_a_checkpoint_sets_the_rows_and_the_count_of_steps(project, tmp_path):
    run = project.start(tmp_path / "a")
    run.collect(20)
    state = project.replay.state_dict()
    run.collect(40)
    for folder in "ab":
        run = project.start(tmp_path / folder, checkpoint=state)
        assert (run.first_step, numbers(run.train_eps)) == (20, [1, 2])
        run.collect(20)
        assert project.start(tmp_path / folder).first_step == 40
