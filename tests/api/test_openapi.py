"""Requests generated from the OpenAPI description, valid and not, against a real server."""

import subprocess
import sys
from pathlib import Path

from hypothesis import settings

from replaysvc_client import connect
from support.cells import rows
from support.server import Server

# A sample with no timeout is meant to wait for ever, so each gets one.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if case.path.endswith("/sample") and isinstance(case.body, dict):
        case.body = {**case.body, "timeout": 0}
"""
CONFIG = """
hooks = "hooks"

[[operations]]
include-method = "DELETE"
parameters = { name = "doomed" }
"""


def test_no_request_causes_a_5xx_a_hang_or_a_traceback(tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with Server(tmp_path, "--max-batch-bytes=1e7") as server:
        with connect(server.url) as client:
            for name in ("train", "doomed"):
                client.dataset(name).add_episode(rows(1, 20), id="run-1")
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += [
            "--checks=not_a_server_error,content_type_conformance,response_schema_conformance"
        ]
        command += ["--phases=examples,coverage,fuzzing", "--seed=0", "--generation-database=none"]
        command += [f"--max-examples={settings.default.max_examples // 20}", "--request-timeout=20"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(result.stdout)
        assert result.returncode == 0, result.stderr
