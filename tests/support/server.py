"""A real server process."""

import http.client
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from replaysvc_client import Unreachable


def clean_environment():
    return {key: value for key, value in os.environ.items() if not key.startswith("REPLAYSVC_")}


def run_cli(*arguments, env=None, timeout=120):
    return subprocess.run(
        [sys.executable, "-m", "replaysvc", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=clean_environment() | (env or {}),
    )


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return result


def flush_after_an_outage(writer):
    """An attempt that began while the server was away may still fail. The next one must not."""
    try:
        writer.flush()
    except Unreachable:
        writer.flush()


class Reply:
    def __init__(self, response):
        self.status, self.headers, self.body = response.status, response.headers, response.read()

    def json(self):
        return json.loads(self.body)

    @property
    def message(self):
        return self.json()["error"]["message"]


class Server:
    def __init__(self, directory, *flags, before=None):
        self.directory = Path(directory)
        self.store = self.directory / "store"
        self.address_file = self.directory / "address"
        self.flags = [str(flag) for flag in flags]
        self.port = 0
        self.process = None
        self._before = before

    def start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        self.address_file.unlink(missing_ok=True)
        command = [sys.executable, "-m", "replaysvc", "serve", "--store", str(self.store)]
        command += ["--port", str(self.port), "--address-file", str(self.address_file)]
        if self._before:
            command = ["sh", "-c", f'{self._before} && exec "$@"', "sh", *command]
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                command + self.flags, stdout=log, stderr=log, env=clean_environment()
            )
        wait_until(lambda: self.address_file.exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = self.address_file.read_text().strip()
        self.port = urlsplit(self.url).port
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(how)
        return self.process.wait(30)

    def kill(self):
        self.stop(signal.SIGKILL)

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def request(self, method, path, body=None, headers=None):
        if isinstance(body, (dict, list)):
            body = json.dumps(body)
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, body, headers or {})
            return Reply(connection.getresponse())
        finally:
            connection.close()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()
        assert "Traceback" not in self.log, self.log
