"""The command line."""

import json

import numpy as np
import pytest

import replaysvc
from support.cells import assert_same, held, rows
from support.server import Server, run_cli


def episode(length, **changes):
    arrays = {
        "image": rows(length, length)["image"],
        "action": np.ones((length, 2), np.float32),
        "reward": np.ones(length, np.float32),
        "discount": np.float32([1] * (length - 1) + [0]),
    }
    return arrays | changes


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "train eps"
    path.mkdir()
    np.savez_compressed(path / "t1-a-11.npz", **episode(11))
    np.savez_compressed(path / "t2-b-20.npz", **episode(21, logprob=np.ones(21, np.float32)))
    variant = {"image": episode(31)["image"].transpose(0, 3, 1, 2), "reward": np.ones((31, 1))}
    np.savez_compressed(path / "t3-c-31.npz", **episode(31, is_first=np.zeros(31, bool), **variant))
    (path / "metrics.jsonl").write_text("{}")
    return path


def test_import_twice_then_ls_and_show(folder, tmp_path):
    store = ["--store", tmp_path / "store"]
    for words in ("imported 3 episodes (60 steps)", "3 were imported before"):
        result = run_cli("import", folder, *store, "--dataset", "d")
        assert (result.returncode, words in result.stdout) == (0, True), result.stderr
    with replaysvc.open(tmp_path / "store") as client:
        ends = np.arange(31) == 30
        flags = {"is_first": np.arange(31) == 0, "is_last": ends, "is_terminal": ends}
        expected = episode(31, logprob=np.zeros(31, np.float32), **flags)
        assert_same(client.dataset("d").episode("t3-c-31"), expected)
    assert run_cli("ls", *store).stdout.splitlines()[1].split()[:2] == ["d", "60"]
    listing = run_cli("ls", "--json", env={"REPLAYSVC_STORE": str(tmp_path / "store")})
    assert json.loads(listing.stdout)["datasets"][0]["fields"]["image"]["dtype"] == "uint8"
    assert "t2-b-20" in run_cli("show", *store, "--dataset", "d").stdout
    assert "[21, 20, 20, 3]" in run_cli("show", *store, "--dataset", "d", "t2-b-20").stdout
    assert (
        json.loads(run_cli("show", *store, "--dataset", "d", "t1-a-11", "--json").stdout)["score"]
        == 11
    )


def test_an_import_over_the_budget_keeps_the_newest_and_says_so(folder, tmp_path):
    result = run_cli(
        "import", folder, "--store", tmp_path / "s", "--dataset", "d", "--max-steps", "5e1"
    )
    assert "oldest 10 steps were erased" in result.stdout
    with replaysvc.open(tmp_path / "s") as client:
        assert list(held(client.dataset("d"))) == ["t2-b-20", "t3-c-31"]
        assert client.dataset("d").info().total_steps == 60


def test_a_cut_off_or_foreign_file_is_skipped_by_name(folder, tmp_path):
    (folder / "t0-cut-9.npz").write_bytes((folder / "t1-a-11.npz").read_bytes()[:200])
    np.savez(folder / "20260101T000000_0_10.npz", **episode(11))
    result = run_cli("import", folder, "--store", tmp_path / "s", "--dataset", "d")
    assert result.returncode == 1
    assert "t0-cut-9.npz" in result.stderr
    assert "DrQ-v2" in result.stderr
    assert "imported 3 episodes" in result.stdout


def test_a_directory_that_a_server_owns_is_reached_through_it(folder, tmp_path):
    with Server(tmp_path, "--token", "secret") as server:
        arguments = ["import", folder, "--store", server.store, "--dataset", "d"]
        assert "needs a bearer token" in run_cli(*arguments).stderr
        assert run_cli(*arguments, env={"REPLAYSVC_TOKEN": "secret"}).returncode == 0
        assert "60" in run_cli("ls", "--store", server.url, "--token", "secret").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("ls --store {tmp}/nowhere", "no store"),
        ("ls", "--store"),
        ("show --store {url} --dataset nope", "no dataset 'nope'"),
        ("import {tmp} --store {url} --dataset d", "no .npz files"),
        ("export {tmp}/out --store {tmp}/nowhere --dataset d", "no store"),
        ("serve --store {tmp}/s --host 0.0.0.0", "--token"),
        ("serve --store {tmp}/s --port {port}", "cannot listen"),
        ("serve --store {url}", "needs a directory"),
        ("serve --store {tmp}/s --port 0 --tls-cert {tmp}/none.pem", "TLS certificate"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_failure_is_one_line(server, tmp_path, arguments, words):
    result = run_cli(*arguments.format(tmp=tmp_path, url=server.url, port=server.port).split())
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert words in result.stderr
    assert not (tmp_path / "nowhere").exists()
