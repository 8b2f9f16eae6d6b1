"""A SeaweedFS S3 server on loopback. `seaweedfs.py WEED COMMAND...` runs a command beside one."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUCKET = "replay"
KEY_ID, SECRET = "test-key-id-5f1c", "test-secret-9b27d4e0"
ENDPOINT_VARIABLE = "TEST_S3_ENDPOINT"
_SERVICES = ("master", "volume", "filer", "s3")


@contextlib.contextmanager
def seaweedfs(program):
    """Gives the endpoint of a server that has an empty bucket."""
    # Not pytest's folder, whose path can be too long for a Unix socket.
    with tempfile.TemporaryDirectory(prefix="weed") as name:
        folder = Path(name)
        identity = {
            "name": "tests",
            "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": "20MiB",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "filer.localSocket": folder / "filer.sock",
        }
        command = [program, "server", *(f"-{flag}={value}" for flag, value in flags.items())]
        # Its own logs go to TMPDIR. One volume is enough, where it would make seven.
        env = os.environ | {"TMPDIR": name, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while not _prepare(ports):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            process.kill()
            process.wait()
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def _prepare(ports):
    """To SeaweedFS a bucket is a folder.

    Version 4.18 takes one write, and holds up the rest until it is 15 s old. So this makes two.
    """
    path = f"/buckets/{BUCKET}/ready"
    try:
        written = all(_status(ports["filer.port"], "PUT", path, bytes(4096)) == 201 for _ in "12")
        return written and _status(ports["s3.port"], "GET", "/status") == 200
    except OSError:
        return False


def _status(port, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as link:
        link.request(method, path, body)
        return link.getresponse().status


if __name__ == "__main__":
    with seaweedfs(os.path.abspath(sys.argv[1])) as endpoint:
        status = subprocess.call(sys.argv[2:], env=os.environ | {ENDPOINT_VARIABLE: endpoint})
    sys.exit(status)
