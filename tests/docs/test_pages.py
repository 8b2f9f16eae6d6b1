"""The code in the READMEs and the manual runs as it stands, but for the server's address."""

import json
import re
import shlex
import subprocess
import sys

import h5py
import numpy as np
import pytest

import replaysvc
import replaysvc_client
from replaysvc_client import connect
from support.pages import ROOT, code_blocks
from support.server import run_cli

URL = "http://127.0.0.1:8765"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_python(page, server=None, **names):
    """Run a page's Python blocks from top to bottom, and return the names that they leave."""
    blocks = code_blocks(page, "python")
    assert blocks
    for number, block in enumerate(blocks, 1):
        code = block.replace(URL, server.url) if server else block
        exec(compile(code, f"{page}, Python block {number}", "exec"), names)
    return names


def run_command(page, start):
    """Run the page's one `replaysvc` command that starts with these words."""
    lines = "".join(code_blocks(page, "sh")).splitlines()
    (line,) = [line for line in lines if line.startswith(f"replaysvc {start}")]
    result = run_cli(*shlex.split(line, comments=True)[1:])
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_readme(server, capsys):
    run_python("README.md", server)
    assert capsys.readouterr().out == "torch.Size([16, 64, 4])\n"
    with connect(server.url) as client:
        assert client.dataset("cartpole").info().episodes == 20


def test_the_clients_readme(server, capsys):
    run_python("clients/README.md", server)
    assert capsys.readouterr().out == "(16, 64, 4)\n"


def test_the_tutorial_prints_what_it_shows(server, capsys):
    run_python("docs/tutorial.md", server)
    assert capsys.readouterr().out == "".join(code_blocks("docs/tutorial.md", "text"))


def test_the_guide_to_switching_a_trainer(server, capsys):
    names = run_python("docs/guides/switch-trainer.md", server)
    assert capsys.readouterr().out == "torch.Size([16, 64, 3])\n" * 3
    assert names["batches"].state_dict() == {"seed": 0, "index": 3}
    with connect(server.url) as client:
        assert client.dataset("train").info().steps == 5 * 200
        recorded = client.dataset("cartpole")
        assert recorded.info().running_episodes == 0
        assert recorded.sample(2, 8)["obs"].shape == (2, 8, 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("page", "steps"), [("sb3", 120), ("torchrl", 100)])
def test_the_guides_to_libraries(server, page, steps):
    run_python(f"docs/guides/trainers/{page}.md", server)
    with connect(server.url) as client:
        assert [info.steps for info in client.datasets()] == [steps]


def test_the_guide_to_sweeps(server):
    assert run_python("docs/guides/sweep.md", server)["best"] > 0
    with connect(server.url) as client:
        found = sorted((info.about["seed"], info.steps) for info in client.datasets())
    assert found == [(0, 40), (0, 40), (2, 40)]


def test_the_guide_to_checkpoints(server):
    run_python("docs/guides/checkpoint.md", server)
    with connect(server.url) as client:
        assert sorted(info.steps for info in client.datasets()) == [40, 99, 120]


def test_the_guide_to_jax(server):
    """In a process of its own, since one that has started JAX must not fork."""
    code = "".join(code_blocks("docs/guides/jax.md", "python")).replace(URL, server.url)
    command = [sys.executable, "-c", code + "print(weights.tolist())"]
    weights = json.loads(subprocess.check_output(command, timeout=120))
    assert weights == pytest.approx([2, 0, 0], abs=0.01)


def test_the_guide_to_replay():
    names = run_python("docs/guides/replay.md")
    assert abs(names["obs"].std() - 1) < 0.1
    with replaysvc.open("replay") as client:
        assert [info.name for info in client.datasets()] == ["demos", "resumed", "train"]
        data = client.dataset("train")
        assert data.snapshots() == []
        batch = data.sample(64, 64, seed=0)
        assert batch["latent"][batch["sample/set/latent"]].any()


def test_the_guide_to_latents():
    assert run_python("docs/guides/latents.md")["batch"]["latent"].shape == (16, 8, 128)


def test_the_guide_to_tasks(capsys):
    assert np.bincount(run_python("docs/guides/tasks.md")["batch"]["sample/source"]).tolist() == [
        4,
        4,
        8,
    ]
    assert "667 steps in 23 episodes" in capsys.readouterr().out


def test_the_guide_to_importing():
    page, rows = "docs/guides/import.md", 3000
    with h5py.File("hopper.hdf5", "w") as file:
        file["observations"] = np.arange(rows * 11, dtype=np.float32).reshape(rows, 11)
        file["actions"] = np.ones((rows, 3), np.float32)
        file["rewards"] = np.ones(rows, np.float32)
        file["terminals"] = np.zeros(rows, bool)
        file["timeouts"] = np.arange(rows) % 1000 == 999
    assert [run_command(page, "import hopper.hdf5 --dry-run")] == code_blocks(page, "text")
    run_command(page, "import hopper.hdf5 --store")
    run_python(page)
    run_python(page)  # the guide says that this is safe
    with replaysvc.open("replay") as client:
        sizes = {info.name: (info.steps, info.max_steps) for info in client.datasets()}
        assert sizes == {"hopper": (3000, 0), "mine": (100, 0)}
        mine = client.dataset("mine").episode("file-0001")
        assert (mine["obs"].dtype, mine["reward"][:2].tolist()) == (np.float32, [0, 1])


def test_the_reference_on_datasets():
    with replaysvc.open("replay") as client:
        names = run_python("docs/reference/datasets.md", client=client, np=np)
        info = client.dataset("train").info()
    assert (info.fields["action"].classes, info.limiter["ratio"]) == (18, 512)
    assert (names["version"], names["arrays"]["layer"].tolist()) == (1, [1, 1, 1])


def test_the_reference_on_transitions():
    with replaysvc.open("replay") as client:
        data = client.dataset("train")
        data.add_episode({"obs": np.ones((9, 4)), "action": np.ones(9), "reward": np.ones(9)})
        batch = run_python("docs/reference/sampling.md", data=data)["batch"]
    assert set(batch) == {"obs", "action", "return", "discount", "next_obs", "sample/step_id"}


def test_the_http_example(server):
    (script,) = code_blocks("docs/reference/http.md", "sh")
    command = ["env", "no_proxy=*", "sh", "-ec", script.replace(URL, server.url)]
    output = subprocess.check_output(command, text=True, timeout=120)
    posted, end = json.JSONDecoder().raw_decode(output)
    batch = json.loads(output[end:])
    assert (posted["rows"], posted["running"]) == (2, False)
    assert (batch["reward"], batch["is_terminal"]) == ([[0, 0.5]], [[False, True]])


def test_the_api_page_has_every_name_of_the_client():
    page = (ROOT / "docs/reference/python.md").read_text()
    generated = re.findall(r"^::: replaysvc_client\.(\w+)$", page, re.M)
    errors = re.findall(r"^\| (?:↳ )?`(\w+)` \| `(\w+)` \|", page, re.M)
    assert sorted(generated + [name for name, _ in errors]) == sorted(replaysvc_client.__all__)
    assert errors == [(name, getattr(replaysvc_client, name).code) for name, _ in errors]


def test_the_readmes_links_lead_somewhere():
    """MkDocs checks the manual's own links, but does not see the README."""
    links = re.findall(r"\]\(([^):#]+)#?([^)]*)\)", (ROOT / "README.md").read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
