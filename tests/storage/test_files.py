"""Syncing on macOS, with its system calls played by stand-ins."""

import errno
import types

import pytest

from replaysvc.storage import files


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
