"""A real S3 server: the one at TEST_S3_ENDPOINT, or one that is started here if `weed` is found.

REQUIRE_S3 makes its absence a failure.
"""

import importlib.util
import logging
import os
import shutil

import pytest

from support.pages import ROOT

from .nodes import Site
from .seaweedfs import ENDPOINT_VARIABLE, KEY_ID, SECRET, seaweedfs


@pytest.fixture(scope="session")
def endpoint():
    give_up = pytest.fail if os.environ.get("REQUIRE_S3") else pytest.skip
    if importlib.util.find_spec("obstore") is None:
        give_up('the archive\'s tests need obstore: pip install ".[archive]"')
    if running := os.environ.get(ENDPOINT_VARIABLE):
        assert running.startswith("http://127.0.0.1:")
        yield running
        return
    program = shutil.which("weed") or shutil.which(ROOT / ".seaweedfs" / "bin" / "weed")
    if program is None:
        give_up("the archive's tests need SeaweedFS: put `weed` on PATH, or run .ci/run once")
    with seaweedfs(program) as started:
        yield started


@pytest.fixture
def site(endpoint, tmp_path, monkeypatch, caplog):
    # Nothing may lead to the developer's own buckets, or to a search for credentials.
    for name in list(os.environ):
        if name.upper().startswith("AWS_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    # Only waits for what will not come are shortened, so a slow machine changes no outcome.
    monkeypatch.setattr("replaysvc.archive.archiver._TICK_SECONDS", 0.02)
    monkeypatch.setattr("replaysvc.archive.archiver._PROBLEM_SECONDS", 0.05)
    monkeypatch.setattr("replaysvc.archive.archiver._CHECK_SECONDS", 60)
    monkeypatch.setattr("replaysvc.archive.bucket._LONGEST_PAUSE", 0.05)
    monkeypatch.setattr("replaysvc.archive.ownership.LISTEN_SECONDS", 0.1)
    monkeypatch.setattr("replaysvc.archive.ownership.ANSWER_SECONDS", 0.1)
    caplog.set_level(logging.INFO, "replaysvc")
    made = Site(endpoint, tmp_path)
    yield made
    made.close()
    assert not [record for record in caplog.get_records("call") if record.exc_info]
