import contextlib

import pytest

from replaysvc_client import connect
from support.server import Server
from support.shards import part


@pytest.fixture(scope="module")
def _servers(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Server(tmp_path_factory.mktemp("shard"))) for _ in range(3)]


@pytest.fixture
def shards(_servers):
    """Three running servers whose stores are empty."""
    yield _servers
    for server in _servers:
        if server.process.poll() is not None:
            server.start()
    with connect([server.url for server in _servers]) as client:
        for info in client.datasets():
            client.delete_dataset(info.name)


@pytest.fixture
def urls(shards):
    return [server.url for server in shards]


@pytest.fixture
def client(urls):
    with connect(urls) as opened:
        yield opened


@pytest.fixture
def parts(client):
    """Dataset "train" as each shard has it."""
    return [part(client, "train", number) for number in range(3)]
