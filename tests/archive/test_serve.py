"""`replaysvc serve --archive` as a process."""

import shutil
import signal
import subprocess
import sys
import time

import pytest
import zarr

from replaysvc.cli import main
from replaysvc_client import connect
from support.cells import assert_episode, one_row, rows
from support.server import Server, clean_environment, run_cli, wait_until

from .nodes import contents, ids, short
from .seaweedfs import KEY_ID, SECRET


def metric(server, name):
    lines = server.request("GET", "/metrics").body.decode().splitlines()
    (line,) = (line for line in lines if line.startswith(f"replaysvc_archive_{name} "))
    return float(line.split()[1])


def test_a_wiped_disk_is_restored_and_plain_zarr_reads_the_bucket(site, tmp_path):
    server = Server(tmp_path, "--archive", site.url, "--archive-stop-seconds", 25)
    with server, connect(server.url) as client:
        data = client.dataset("train")
        for number in range(12):
            data.add_episode(rows(number, 40), id=f"é{number}", tags=["t"])
        expected, batch = contents(data), data.sample(4, 8, seed=1, ids=True)
        assert metric(server, "pending") == 1 or site.segments()
    assert server.process.returncode == 0
    assert "has everything" in server.log

    found = []
    for key in site.segments():
        bucket = zarr.storage.ObjectStore(site.objects, read_only=True)
        group = zarr.open_group(bucket, path=key, mode="r")
        for end in group["meta/episode_ends"][:].tolist():
            arrays = {name: array[end - 40 : end] for name, array in group["data"].arrays()}
            found.append(int(arrays["episode"][0]))
            assert_episode(arrays, found[-1], 40)
    assert sorted(found) == list(range(12))

    shutil.rmtree(server.store)
    with server, connect(server.url) as client:
        data = client.dataset("train")
        assert contents(data) == expected
        again = data.sample(4, 8, seed=1, ids=True)
        assert all((again[name] == batch[name]).all() for name in batch)
        wait_until(lambda: metric(server, "pending") == 0)
        assert (metric(server, "up"), metric(server, "lag_seconds")) == (1, 0)
        assert metric(server, "uploaded_bytes_total") > 0
    assert "restored 1 datasets" in server.log
    assert run_cli("check", "--store", server.store).returncode == 0


def test_a_silent_bucket_holds_up_neither_writers_nor_a_stop(site, tmp_path, monkeypatch):
    proxy = site.proxy()
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    with Server(tmp_path, "--archive", site.url) as server, connect(server.url) as client:
        proxy.stall()
        with client.dataset("train").writer() as writer:
            for row in range(50):
                writer.add(one_row(0, row))
        expected = contents(client.dataset("train"))
        assert metric(server, "pending") == 1
        assert metric(server, "lag_seconds") > 0
        started = time.monotonic()
        assert server.stop() == 0
        # It takes four seconds. A request's own timeout would be fifteen.
        assert time.monotonic() - started < 10
    assert "lacks the last changes" in server.log
    site.open("store").stop()
    assert contents(site.open("new").data) == expected


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_an_interrupted_restore_shows_nothing_and_goes_on(site, tmp_path, monkeypatch, how):
    first = site.open("first")
    for name in ("early", "late"):
        first.client.dataset(name).add_episode(short(1), id=name)
    first.stop()
    proxy = site.proxy()
    proxy.stall(lambda request: "/late/" in request.path and "/segments/" in request.path)
    store = tmp_path / "store"
    command = [sys.executable, "-m", "replaysvc", "serve", "--store", store, "--port", "0"]
    with subprocess.Popen(
        [*command, "--archive", site.url],
        env=clean_environment() | {"AWS_ENDPOINT_URL": proxy.url},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            wait_until(lambda: proxy.stalled)
            if how == signal.SIGKILL:
                assert any("restoring: " in line and "%)" in line for line in process.stderr)
            process.send_signal(how)
            assert "Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert not (store / "datasets").exists()

    # A file that the interruption tore must not be taken for whole.
    for path in store.glob("archive/restoring/early/state-*"):
        path.write_bytes(path.read_bytes()[:-1])
    second = site.open("store")
    for name in ("early", "late"):
        assert ids(second.client.dataset(name)) == [name]
        assert second.client.dataset(name).info().damage == []
    assert not (store / "archive" / "restoring").exists()


def refusal(capsys, tmp_path, *flags):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        assert main(["serve", "--store", str(tmp_path / "store"), "--port", "0", *flags]) == 1
    finally:
        signal.signal(signal.SIGTERM, handler)
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--archive", "/some/folder"], "s3://BUCKET/PREFIX"),
        (["--archive", "s3://replay/a/../b"], "s3://BUCKET/PREFIX"),
        (["--archive", f"s3://{KEY_ID}:{SECRET}@replay/a"], "credentials go in"),
        (["--archive", "s3://no-such-bucket/a"], "NoSuchBucket"),
        (["--archive", "s3://replay/a", "--archive-stop-seconds", "0"], "at least 5"),
        (["--archive-keep", "all"], "need --archive"),
    ],
)
def test_bad_flags_are_refused_in_one_line(site, capsys, tmp_path, flags, words):
    line = refusal(capsys, tmp_path, *flags)
    assert words in line
    assert SECRET not in line


def test_a_refusal_that_quotes_credentials_is_shown_without_them(
    site, capsys, tmp_path, monkeypatch, caplog
):
    proxy, token = site.proxy(), "session-token-77aa"
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    body = "no to {1} <Error><Code>SignatureDoesNotMatch</Code><Request>{0}</Request></Error>"
    proxy.rule = lambda request: (403, {}, body.format(request.headers, token).encode())
    shown = refusal(capsys, tmp_path, "--archive", site.url) + caplog.text
    assert "SignatureDoesNotMatch" in shown
    assert not [secret for secret in (KEY_ID, SECRET, token, "Signature=") if secret in shown]


def test_without_obstore_the_install_command_is_named(capsys, tmp_path, monkeypatch, caplog):
    # This puts the logger's level back, which `serve` changes.
    caplog.set_level("INFO", "replaysvc")
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert 'pip install ".[archive]"' in refusal(capsys, tmp_path, "--archive", "s3://replay/a")
