"""The two distributions stay in step, and the client stays light."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement

from replaysvc_core import VERSION

ROOT = Path(__file__).parents[2]
FULL, CLIENT = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, ROOT / "clients")
)


def by_name(requirements):
    return {
        re.match(r"[\w.-]+", text).group().lower().replace("_", "-"): text for text in requirements
    }


def every_requirement(project):
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    return by_name(text for group in groups for text in group)


def loaded_by(module):
    """The top-level packages in a new interpreter that has imported `module`."""
    code = f"import sys, {module}; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    return {name.partition(".")[0] for name in names.split()}


def test_the_client_loads_neither_torch_nor_the_server():
    heavy = {"torch", "zarr", "fastapi", "pydantic", "replaysvc"}
    assert not loaded_by("replaysvc_client") & heavy


def test_the_server_loads_nothing_from_the_extras():
    extras = {"torch", "gymnasium", "PIL", "zarr", "safetensors", "scipy", "tensorstore"}
    assert not loaded_by("replaysvc.cli.serve") & extras


@pytest.mark.parametrize("command", ["import_", "export"])
def test_a_reader_is_loaded_only_for_its_format(command):
    readers = {"h5py", "pyarrow", "av", "imagecodecs", "PIL", "zarr", "minari", "torch"}
    assert not loaded_by(f"replaysvc.cli.{command}") & readers


def test_the_tests_install_every_reader():
    extras = {name: by_name(group).keys() for name, group in FULL["optional-dependencies"].items()}
    for name in ("hdf5", "arrow", "lerobot", "umi"):
        assert extras[name] <= extras["test"] | extras["train"]


def test_version_and_licence_agree():
    assert FULL["dynamic"] == CLIENT["dynamic"] == ["version"]
    assert importlib.metadata.version("replaysvc") == VERSION
    assert (ROOT / "LICENSE").read_text() == (ROOT / "clients" / "LICENSE").read_text()


def test_shared_dependencies_agree():
    full, client = by_name(FULL["dependencies"]), by_name(CLIENT["dependencies"])
    assert client.keys() <= full.keys()
    # Taking an older numpy is what the client distribution is for.
    assert {name for name in client if client[name] != full[name]} == {"numpy"}
    extras = CLIENT["optional-dependencies"]
    assert extras["train"] == FULL["optional-dependencies"]["train"]
    assert set(extras["torch"]) <= set(extras["train"])


@pytest.mark.parametrize("project", [FULL, CLIENT], ids=lambda project: project["name"])
def test_neither_is_required_by_name(project):
    """Neither is published, so pip would fetch whatever a stranger had put under that name."""
    assert not every_requirement(project).keys() & {FULL["name"], CLIENT["name"]}


def test_each_system_has_one_pin_of_torch_and_macos_13_an_older_one():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if line.startswith("torch==")]

    def pinned(kernel):
        (pin,) = (pin for pin in pins if pin.marker.evaluate({"platform_version": kernel}))
        return str(pin.specifier)

    assert pinned("Darwin Kernel Version 22.6.0: Wed Jul  5") == "==2.11.0"
    assert pinned("Darwin Kernel Version 23.0.0: Fri Sep 15") == pinned("#22-Ubuntu SMP")


def test_every_requirement_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = by_name(line for line in lines if line and not line.startswith("#"))
    assert not every_requirement(FULL).keys() - pins.keys()
    # A local version, such as torch's +cpu, cannot be installed from the public index.
    assert [pin for pin in pins.values() if "==" not in pin or "+" in pin] == []
