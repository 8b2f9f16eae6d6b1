"""The README's examples, run as they stand but for the server's port."""

import json
import subprocess
import sys

from replaysvc_client import connect
from support.pages import code_blocks

URL = "http://127.0.0.1:8765"


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_python_example(server):
    (code,) = code_blocks("README.md", "python")
    assert run(sys.executable, "-c", code.replace(URL, server.url)) == "torch.Size([16, 64, 4])\n"
    with connect(server.url) as client:
        assert client.dataset("cartpole").info().episodes == 20


def test_the_curl_example(server):
    (script,) = [block for block in code_blocks("README.md", "sh") if block.startswith("curl")]
    output = run("env", "no_proxy=*", "sh", "-ec", script.replace(URL, server.url))
    posted, end = json.JSONDecoder().raw_decode(output)
    batch = json.loads(output[end:])
    assert (posted["rows"], posted["running"]) == (2, False)
    assert (batch["reward"], batch["is_terminal"]) == ([[0, 0.5]], [[False, True]])
