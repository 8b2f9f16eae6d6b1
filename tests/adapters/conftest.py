import importlib.util
import sys
from pathlib import Path

import pytest

from replaysvc_client import connect
from replaysvc_client.dreamerv3_torch import install


class Project:
    """The stand-in for dreamerv3-torch. Each `start` is as a new process would be."""

    folder = Path(__file__).with_name("standin")

    def __init__(self, url, monkeypatch):
        self._url, self._monkeypatch = url, monkeypatch
        self._hooks = None

    def start(
        self,
        logdir,
        *,
        installed=True,
        limit=1000,
        offline=None,
        side=4,
        checkpoint=None,
        **options,
    ):
        self.stop()
        self.tools, self.dreamer = self._load("tools"), self._load("dreamer")
        if installed:
            self.replay = self._hooks = install(self.tools, self._url, **options)
            if checkpoint:
                self.replay.load_state_dict(checkpoint)
        return self.dreamer.Run(logdir, limit, offline, side)

    def stop(self):
        if self._hooks:
            self._hooks.close()
            self._hooks = None

    def _load(self, name):
        spec = importlib.util.spec_from_file_location(name, self.folder / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        self._monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module


@pytest.fixture
def client(server):
    """Over HTTP only: the integrations see no difference, and the contract's tests cover both."""
    with connect(server.url) as opened:
        yield opened


@pytest.fixture
def project(server, monkeypatch):
    standin = Project(server.url, monkeypatch)
    yield standin
    standin.stop()
