"""Syncing on macOS, with its system calls played by stand-ins."""

import contextlib
import errno
import os
import types

import pytest

import replaysvc
from replaysvc.storage import files
from replaysvc_client import StorageError


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (None, ["full"]),
        (errno.ENOTSUP, ["full", "plain"]),
        (errno.ENOTTY, ["full", "plain"]),
        (errno.EINVAL, ["full", "plain"]),
        (errno.EIO, ["full", errno.EIO]),
        (errno.ENOSPC, ["full", errno.ENOSPC]),
    ],
)
def test_a_plain_sync_stands_in_only_where_a_full_one_is_unsupported(monkeypatch, code, expected):
    events = []

    def full_sync(descriptor, command):
        events.append(command)
        if code:
            raise OSError(code, "refused")

    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(files, "fcntl", types.SimpleNamespace(fcntl=full_sync, F_FULLFSYNC="full"))
    monkeypatch.setattr(files, "os", types.SimpleNamespace(fsync=lambda _: events.append("plain")))
    try:
        files.Files().sync(3)
    except OSError as error:
        events.append(error.errno)
    assert events == expected


@pytest.mark.parametrize(("number", "opens"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_a_store_opens_below_a_directory_that_has_no_fsync(tmp_path, monkeypatch, number, opens):
    sync = files.Files.sync

    def failing(self, descriptor):
        if os.path.samestat(os.fstat(descriptor), tmp_path.stat()):
            raise OSError(number, os.strerror(number))
        sync(self, descriptor)

    monkeypatch.setattr(files.Files, "sync", failing)
    outcome = contextlib.nullcontext() if opens else pytest.raises(StorageError, match="output")
    with outcome, replaysvc.open(tmp_path / "store") as client:
        client.dataset("train").add_episode({"x": [1, 2]})
        assert client.dataset("train").info().steps == 1


def test_a_file_that_cannot_be_synced_is_an_error(tmp_path, monkeypatch):
    def failing(self, descriptor):
        raise OSError(errno.EINVAL, "no fsync")

    monkeypatch.setattr(files.Files, "sync", failing)
    (tmp_path / "journal").touch()
    with pytest.raises(OSError, match="no fsync"):
        files.Files().sync_path(tmp_path / "journal")
