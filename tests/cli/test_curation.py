import io

import numpy as np
import pytest

import replaysvc
from replaysvc.cli import main
from replaysvc_client import connect
from support.server import run_cli


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    with replaysvc.open(tmp_path / "store") as client:
        data = client.dataset("d")
        for number in range(4):
            rows = {
                "reward": [0, number],
                "shaped": [0, 9.0],
                "task": ["wipe"] * 2,
                "x": np.zeros(2),
            }
            data.add_episode(rows, id=str(number), tags={"ok": number > 1})
        data.snapshot("s")

    def command(name, *flags, typed="", store="store"):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return main([name, "--store", str(tmp_path / store), *map(str, flags)]), "".join(
            capsys.readouterr()
        )

    return command


def held(store):
    with replaysvc.open(store) as client:
        return {
            i.name: {e.id: e.score for e in client.dataset(i.name).episodes()}
            for i in client.datasets()
        }


def test_cp_within_a_store_and_into_another(run, tmp_path):
    flags = "--tag", "ok=True", "--fields", "task", "--rename", "shaped=reward"
    assert "copied 2 episodes" in run("cp", "--dataset", "d", "--to", "good", *flags)[1]
    assert held(tmp_path / "store")["good"] == {"2": 9, "3": 9}
    for copied in (4, 0):
        status, said = run("cp", "--dataset", "d@s", "--to-store", tmp_path / "other")
        assert (status, f"copied {copied} episodes to 'd'" in said) == (0, True)
    assert held(tmp_path / "other") == {"d": held(tmp_path / "store")["d"]}
    assert run("cp", "--dataset", "nothing", "--to-store", tmp_path / "third")[0] == 1
    assert not (tmp_path / "third").exists()


def test_rm_says_how_many_and_asks(run, tmp_path):
    for typed in ("", "n\n"):
        status, said = run("rm", "--dataset", "d", "--max-score", 1, typed=typed)
        assert (status, "2 of 4 episodes match" in said, "--yes" in said) == (1, True, True)
    assert run("rm", "--dataset", "d", "--sort", "score", "--yes")[0] == 1
    assert run("rm", "--dataset", "d", "--min-score", 0, "--tag", "never", "--yes")[0] == 0
    assert len(held(tmp_path / "store")["d"]) == 4
    assert run("rm", "--dataset", "d", "--max-score", 0, typed="y\n")[0] == 0
    assert run("rm", "--dataset", "d", "--tag", "ok=true", "--yes")[0] == 0
    assert held(tmp_path / "store") == {"d": {"1": 1}}
    assert "has 1 snapshots" in run("rm", "--dataset", "d")[1]
    assert run("rm", "--dataset", "d@s", "--yes")[0] == run("rm", "--dataset", "d", "--yes")[0] == 0
    assert held(tmp_path / "store") == {}
    assert run("rm", "--dataset", "d", "--yes", store="mistyped")[0] == 1
    assert not (tmp_path / "mistyped").exists()


def test_show_has_an_episodes_text(run):
    assert "wipe" in run("show", "--dataset", "d", "0")[1]


def test_rm_by_score_spares_a_running_episode_unless_told(server):
    def remove(*flags):
        return main(["rm", "--store", server.url, "--dataset", "d", "--max-score", "0", *flags])

    with connect(server.url) as client, client.dataset("d").writer() as writer:
        for env in (0, 0, 1, 1):
            writer.add({"x": 0.0, "reward": 0.0}, env)
        writer.end_episode(1)
        writer.flush()
        assert remove("--yes") == 0
        assert [episode.running for episode in client.dataset("d").episodes()] == [True]
        assert (remove("--yes", "--running"), client.dataset("d").info().episodes) == (0, 0)


def test_an_error_line_cannot_steer_the_terminal(run, tmp_path):
    for name, *flags in (("ls", "--\x1b[2J"), ("import", tmp_path / "\x1b[2J", "--dataset", "d")):
        result = run_cli(name, "--store", tmp_path / "store", *flags)
        assert ("\\x1b[2J" in result.stderr, "\x1b" in result.stderr) == (True, False)
