"""Settings from YAML and from flags."""

import dataclasses
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from replaysvc_client import InvalidInput
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.presets import PRESETS
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._config.yaml_file import read_assignment, read_file
from support.released import files

DOCS = Path(__file__).parents[2] / "docs"
TEXT = """\
# a comment
steps: 1e6
seed: 010
compile: Yes
actor_optimizer: &shared
  rate: 1e-4
  clipping: none
critic_optimizer:
  <<: *shared
  rate: .5
model.hidden: "1_024"
loss:
env:
  options: {g: 9.8, name: "7", size: [8, 8], slippery: False}
"""
MEANING = {
    "steps": 1_000_000,
    "seed": 10,
    "compile": True,
    "actor_optimizer.rate": 0.0001,
    "actor_optimizer.clipping": "none",
    "critic_optimizer.rate": 0.5,
    "critic_optimizer.clipping": "none",
    "model.hidden": 1024,
    "env.options": {"g": 9.8, "name": "7", "size": [8, 8], "slippery": False},
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_file(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_as_its_author_meant_it(read, encoding, newline):
    found = read(TEXT.replace("\n", newline).encode(encoding))
    assert repr(found) == repr(MEANING)


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n"])
def test_an_empty_file_sets_nothing(read, text):
    assert read(text) == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nbatch_sise: 4", "line 2: unknown setting 'batch_sise'.*'batch_size'"),
        ("model:\n  hiden: 4", "line 2: unknown setting 'model.hiden'.*'model.hidden'"),
        ("modle:\n  hidden: 4", "line 1: unknown setting 'modle'.*'model'"),
        ("horizon: 4", "the nearest is 'behavior.horizon'"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is given twice"),
        ("model.bins: 3\nmodel: {bins: 4}", "line 2: 'model.bins' is given twice"),
        ("length: 1.5", "length: expected an integer of at least 1, got '1.5'"),
        ("length: 0", "at least 1"),
        ("length:", "got ''"),
        ("length: [1]", "expected a single value"),
        ("steps: 1e99", "too large"),
        ("seconds: .nan", "expected a number"),
        ("behavior: {discount: 1.5}", "from 0 to 1"),
        ("compile: 2", "true or false"),
        ("precision: half", "one of float32, bfloat16, float16"),
        ("model: 3", "model must hold lines"),
        ("- seed", "the file must hold lines"),
        ("model:\n\tbins: 3", "line 2: .*cannot start any token"),
        ("seed: 1\n---\nseed: 2", "single document"),
        ("env: {options: &a {b: *a}}", "nested too deeply"),
        ("&a {<<: *a}", "nested too deeply"),
        (b"task: \xe9", "not UTF-8"),
    ],
)
def test_a_mistake_is_named_in_one_line(read, text, message):
    with pytest.raises(InvalidInput, match=f"run.yaml.*{message}") as refusal:
        read(text)
    assert "\n" not in str(refusal.value)


def test_assignments():
    assert read_assignment("replay.max_steps = 2e3") == {"replay.max_steps": 2000}
    assert read_assignment("env.options={g: 1}") == {"env.options": {"g": 1}}
    for text, message in (("seed", "KEY=VALUE"), ("model=1", "is a section")):
        with pytest.raises(InvalidInput, match=message):
            read_assignment(text)


def test_later_layers_win_and_a_limit_lifts_those_under_it():
    file, flags = (
        {"preset": "crafter", "length": 7, "seed": 1, "steps": 9},
        {"seconds": 2, "seed": 3},
    )
    expected = dataclasses.replace(PRESETS["crafter"], length=7, seed=3, steps=0, seconds=2)
    assert settings.resolve(None, "cpu", [file, flags]) == expected


@pytest.mark.parametrize("preset", PRESETS)
def test_a_saved_config_reads_back(read, preset):
    config = settings.resolve(None, preset, [MEANING])
    saved = read(yaml.safe_dump(dataclasses.asdict(config)))
    assert settings.resolve(None, "cpu", [saved]) == config


def test_the_manual_lists_every_setting_and_its_example_reads(read):
    manual = (DOCS / "reference/config.md").read_text()
    keys = {re.sub(r"^\w+_optimizer\.", "", key) for key in settings.keys()}  # noqa: SIM118
    assert [key for key in keys if f"`{key}`" not in manual] == []
    assert read(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])["steps"] == 1_000_000


def test_the_defaults_are_the_published_recipe():
    assert Config() == PRESETS["size12m"]


def test_a_retired_preset_is_refused_with_the_file_that_replaces_it():
    with pytest.raises(InvalidInput, match=r"--config examples/configs/tiny\.yaml") as refusal:
        settings.resolve(None, "cpu", [read_assignment("preset=tiny")])
    file = DOCS.parent / re.search(r"examples/\S+", str(refusal.value))[0]
    config = settings.resolve(None, "cpu", [read_file(file)])
    assert (config.model.bins, config.model.blocks, config.world_optimizer.name) == (63, 0, "adam")


def test_the_settings_of_a_released_run_keep_their_meaning(read):
    with np.load(io.BytesIO(files("checkpoint-1.tar.gz")["logs/checkpoint.npz"])) as arrays:
        saved = json.loads(arrays["run/json"].tobytes())["config"]
    config = settings.restore(saved)
    assert (saved["preset"], config.model.norm, config.replay.mode) == ("tiny", "layer", "stitch")
    assert settings.resolve(None, "cpu", [read(yaml.safe_dump(saved))]) == config
