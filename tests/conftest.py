import gc
import multiprocessing
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import replaysvc
from replaysvc_client import connect
from support.effort import thorough
from support.server import Server
from support.shards import make_unequal, open_shards

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
# That of `make test-thorough`. Tests that have a longer form ask `support.effort.thorough()`.
settings.register_profile(
    "thorough", settings.get_profile("seeded"), max_examples=2000, derandomize=False
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not thorough():
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
    # The laws of sampling hold on three unequal shards too.
    items[:] = [i for i in items if not i.get_closest_marker("shards") or _is_for_shards(i)]
    # The longest start first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.name not in ("test_run.py", "test_processes.py"))


def _is_for_shards(item):
    return item.get_closest_marker("laws") and not item.get_closest_marker("one_store")


def pytest_collection_finish():
    # Otherwise every full collection walks all that torch and the others have imported.
    gc.freeze()
    # Importing TorchRL makes "spawn" the default, and other tests are about forks.
    multiprocessing.set_start_method(None, force=True)


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def server(_shared_server):
    """A running server whose store is empty. A test that stops its server makes its own."""
    yield _shared_server
    with connect(_shared_server.url) as client:
        for info in client.datasets():
            client.delete_dataset(info.name)


@pytest.fixture(params=["http", "embedded", pytest.param("shards", marks=pytest.mark.shards)])
def client(request, tmp_path):
    if request.param == "http":
        opened = connect(request.getfixturevalue("server").url)
    elif request.param == "shards":
        make_unequal(request.getfixturevalue("monkeypatch"))
        opened = open_shards(tmp_path)
    else:
        opened = replaysvc.open(tmp_path / "store")
    with opened:
        yield opened


@pytest.fixture
def data(client):
    return client.dataset("train")


@pytest.fixture
def unused_name():
    """For a test that counts on serials from 0, which a name that has been deleted may not have."""
    return f"train-{uuid.uuid4().hex}"


class Restartable:
    """A store of a test's own, with `client` as the way in."""

    def __init__(self, directory, over_http):
        self.server = Server(directory) if over_http else None
        self.directory = directory / "store"

    def start(self):
        self.client = (
            connect(self.server.start().url) if self.server else replaysvc.open(self.directory)
        )

    def stop(self):
        self.client.close()
        if self.server:
            assert self.server.stop() == 0
            assert "Traceback" not in self.server.log

    def restart(self):
        self.stop()
        self.start()
        return self.client


# The engine is the same in both, and tests/api/test_restarts.py has restarts of a server.
@pytest.fixture(params=[pytest.param("http", marks=pytest.mark.thorough), "embedded"])
def store(request, tmp_path):
    own = Restartable(tmp_path, request.param == "http")
    own.start()
    yield own
    own.stop()


@pytest.fixture
def reference():
    """Reference outputs and recordings, which some checkouts have beside them."""
    path = Path(__file__).parents[2] / "shared"
    if not path.is_dir():
        pytest.skip("the reference data is not here")
    return path
