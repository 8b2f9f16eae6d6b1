"""A prefix of the test bucket, and stores in this process that archive to it."""

import json
import secrets
import time

import pytest

from replaysvc.embedded import EmbeddedStore
from replaysvc.engine.limits import Limits
from replaysvc_client import Client
from support.server import wait_until

from .proxy import Proxy
from .seaweedfs import BUCKET, KEY_ID, SECRET


class Site:
    def __init__(self, endpoint, directory):
        from obstore.store import S3Store

        self.endpoint, self.directory = endpoint, directory
        prefix = f"runs/{secrets.token_hex(6)}"
        self.url = f"s3://{BUCKET}/{prefix}"
        self.objects = S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=endpoint,
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
        )
        self.nodes, self.proxies = [], []

    def proxy(self):
        self.proxies.append(Proxy(self.endpoint))
        return self.proxies[-1]

    def open(self, disk, *, keep=None, proxy=None):
        self.nodes.append(Node(self, self.directory / disk, keep, proxy))
        return self.nodes[-1]

    def sizes(self, folder=None):
        return {item["path"]: item["size"] for item in self.objects.list(folder).collect()}

    def read(self, key):
        return bytes(self.objects.get(key).bytes())

    def index(self):
        return json.loads(self.read("index.json"))

    def segments(self):
        """The folders that hold anything of a segment."""
        keys = (key.split("/") for key in self.sizes("datasets"))
        return {"/".join(key[:5]) for key in keys if key[3] == "segments"}

    def close(self):
        for node in self.nodes:
            node.stop(0)
        for proxy in self.proxies:
            proxy.close()


class Node:
    """What `serve` runs, without HTTP."""

    def __init__(self, site, directory, keep, proxy):
        from replaysvc.archive.archiver import Archiver
        from replaysvc.archive.bucket import Bucket

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", proxy.url if proxy else site.endpoint)
            self.archive = Archiver(Bucket(site.url), keep)
        self.directory = directory
        self.store = self.archive.open_store(directory, Limits())
        self.client = Client(EmbeddedStore(self.store))
        self.data = self.client.dataset("train")

    def figure(self, name):
        return self.archive.figures()[name]

    def seal(self):
        for dataset in self.store.datasets():
            if dataset.schedule.unsealed_since:
                dataset.upkeep.seal()

    def settle(self):
        """Until the archive has everything."""
        self.seal()
        wait_until(lambda: not (self.figure("pending") or self.figure("backlog_bytes")))

    def stop(self, seconds=60):
        """With 0, the archive hears nothing more, as after a crash."""
        self.store.close(then=lambda: self.archive.close(time.monotonic() + seconds))
        self.client.close()
        self.archive._thread.join(30)

    def segments_on_disk(self):
        return list(self.directory.glob("datasets/train/segments/*"))


def contents(data):
    """Each episode's summary and arrays, in a form that `==` compares."""
    return [
        (
            (summary.id, summary.first_row, summary.score, summary.tags),
            {name: (a.dtype, a.shape, a.tobytes()) for name, a in data.episode(summary.id).items()},
        )
        for summary in data.episodes()
    ]


def ids(data):
    return [summary.id for summary in data.episodes()]


def short(number, rows=3):
    """An episode of few fields, so that its segment is few objects."""
    return {"obs": [float(number)] * rows}
