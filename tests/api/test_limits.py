"""Each limit refuses before the memory is spent, and the client works within them."""

import concurrent.futures
import io
import socket
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from crc32c import crc32c
from prometheus_client.parser import text_string_to_metric_families

from replaysvc.api.server import listen
from replaysvc_client import SchemaError, StorageFull, TooLarge, connect
from replaysvc_core.codecs import CODECS, PackedChunks
from replaysvc_core.messages import encode_message
from replaysvc_core.requests import PROTOCOL, Append
from replaysvc_core.schema import Table
from replaysvc_core.upload import Run, Runs, Upload
from replaysvc_core.wire import to_message
from support.cells import assert_batch, assert_episode, one_row, rows
from support.server import Server, wait_until

D = "/v1/datasets/train"
APPEND = f"/python/{PROTOCOL}/datasets/train/append"
LIMITS = {
    "request-bytes": 200_000,
    "json-bytes": 20_000,
    "decoded-bytes": 400_000,
    "batch-bytes": 300_000,
    "fields": 10,
    "name-bytes": 40,
    "json-depth": 6,
    "running-episodes": 3,
    "waiting-requests": 2,
}


@pytest.fixture(scope="module")
def _tight_server(tmp_path_factory):
    flags = [f"--max-{name}={value}" for name, value in LIMITS.items()]
    with Server(tmp_path_factory.mktemp("tight"), *flags) as running:
        yield running


@pytest.fixture
def tight(_tight_server):
    yield _tight_server
    _tight_server.request("DELETE", D)


def metrics(server):
    families = text_string_to_metric_families(server.request("GET", "/metrics").body.decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def zip_bomb(claimed_size=None):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, x=np.zeros((1000, 50_000), np.uint8))
    data = bytearray(buffer.getvalue())
    if claimed_size:
        struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, claimed_size)
    return bytes(data)


def bzip2_npz():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", bytes(1000))
    return buffer.getvalue()


def blosc_bomb(rows, claimed_size=None):
    chunk = bytearray(CODECS["blosc"].encode(np.zeros((1, 200_000), np.uint8), sealed=False)[:-4])
    if claimed_size:
        struct.pack_into("<I", chunk, 4, claimed_size)
    chunks = PackedChunks.pack([bytes(chunk) + crc32c(chunk).to_bytes(4, "little")] * rows)
    table = Table(rows, {"x": np.zeros((0, 200_000), np.uint8)}, chunks={"x": chunks})
    upload = Upload([table], Runs.of([Run("e", 0, 0, rows, True)]))
    return b"".join(encode_message(to_message(Append(upload))))


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("episodes/e/rows", lambda: bytes(200_001), 413, "max_request_bytes"),
        ("episodes/e/rows", lambda: iter([bytes(100_000)] * 3), 413, "max_request_bytes"),
        ("episodes/e/rows", lambda: {"rows": [{"x": 1}] * 3000}, 413, "max_json_bytes"),
        ("episodes/e/rows", lambda: "[" * 10_000, 413, "max_json_depth"),
        ("episodes/e/rows", zip_bomb, 413, "max_decoded_bytes"),
        ("episodes/e/rows", lambda: zip_bomb(claimed_size=1000), 400, "not a readable .npz"),
        ("episodes/e/rows", bzip2_npz, 400, "numpy does not write"),
        (APPEND, lambda: blosc_bomb(100), 413, "max_decoded_bytes"),
        (APPEND, lambda: blosc_bomb(1, claimed_size=2**30), 400, "wrong size"),
        ("episodes/e/rows", lambda: {"rows": [dict.fromkeys("abcdefghij", 1)]}, 413, "max_fields"),
        ("episodes/e/rows", lambda: {"rows": [{"x" * 41: 1}]}, 400, "max_name_bytes"),
        (f"episodes/{'e' * 41}/rows", lambda: {"rows": [{"x": 1}]}, 400, "max_name_bytes"),
        ("sample", lambda: {"batch_size": 100, "length": 100}, 413, "max_batch_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_comes_a_refusal_that_names_it(tight, route, body, status, words):
    reply = tight.request("POST", route if route == APPEND else f"{D}/{route}", body())
    assert (reply.status, words in reply.message) == (status, True), reply.message
    assert tight.request("GET", D).status == 404


def test_brackets_in_strings_are_not_nesting(tight):
    assert (
        tight.request("POST", f"{D}/episodes/e/rows", {"rows": [{'"[[[[[[[[\\': 1}]}).status == 200
    )


def test_a_huge_body_is_refused_before_any_of_it_is_sent(tight):
    with socket.create_connection(("127.0.0.1", tight.port)) as connection:
        connection.sendall(f"POST {APPEND} HTTP/1.1\r\nContent-Length: {10**12}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_the_client_splits_uploads_and_pages_reads(tight):
    with connect(tight.url) as client:
        data = client.dataset("train")
        with pytest.raises(SchemaError, match="row 2999"):
            data.add_episode(rows(1, 3000) | {"is_first": np.arange(3000) == 2999})
        assert client.datasets() == []
        for _ in range(2):
            data.add_episode(rows(1, 3000), id="whole")
        with data.writer() as writer:
            for row in range(2000):
                writer.add(one_row(2, row))
        for number, summary in enumerate(data.episodes(), 1):
            assert_episode(data.episode(summary.id), number, 4000 - 1000 * number)
            assert not summary.running
        assert data.info().total_steps == 2999 + 1999
        with data.stream(4, 32) as stream:
            for _ in range(50):
                assert_batch(next(stream))
        with pytest.raises(TooLarge, match="max_decoded_bytes"):
            client.dataset("wide").add_episode({"x": np.zeros((2, 500_000), np.uint8)})


def test_running_episodes_are_limited(tight):
    def post(episode, end="false"):
        return tight.request("POST", f"{D}/episodes/{episode}/rows?end={end}", {"rows": [{"x": 1}]})

    assert [post(episode).status for episode in "abcda"] == [200, 200, 200, 413, 200]
    assert [post("d", "true").status, post("a", "true").status, post("e").status] == [200] * 3


def test_waiting_samples_are_limited_and_one_that_leaves_frees_its_place(tight):
    body = '{"batch_size": 1, "length": 1}'
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(tight.request, "POST", f"{D}/sample", body)
        try:
            with socket.create_connection(("127.0.0.1", tight.port)) as leaver:
                head = f"POST {D}/sample HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
                leaver.sendall((head + body).encode())
                wait_until(lambda: metrics(tight)["replaysvc_waiting", "samples"] == 2)
                reply = tight.request("POST", f"{D}/sample", body)
                assert (reply.status, "max_waiting_requests" in reply.message) == (503, True)
            wait_until(lambda: metrics(tight)["replaysvc_waiting", "samples"] == 1)
        finally:
            tight.request("POST", f"{D}/episodes/e/rows", {"rows": [{"x": 1}, {"x": 2}]})
        assert waiting.result().status == 200
    assert metrics(tight)["replaysvc_sample_wait_seconds_total",] > 0


def test_metrics_count_what_happened(tmp_path):
    name = 'a "b"\\'
    with Server(tmp_path) as server, connect(server.url) as client:
        data = client.dataset(name, max_steps=20)
        for number in range(3):
            data.add_episode(rows(number, 11))
        data.sample(4, 8)
        found = metrics(server)
    expected = {"steps": 20, "episodes": 2, "rows_written_total": 33, "rows_sampled_total": 32}
    expected |= {"rows_erased_total": 11, "episodes_erased_total": 1}
    assert {key: found[f"replaysvc_{key}", name] for key in expected} == expected
    assert found["replaysvc_fsync_seconds_count",] == 4
    assert found["replaysvc_request_seconds_count", "append", "200"] == 3


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "store").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path / "store"]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs root on Linux")
    yield tmp_path / "store"
    subprocess.run(["umount", tmp_path / "store"], check=True)


def test_a_really_full_disk(small_disk, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (100, 2000), np.uint8)
    (small_disk / "ballast").write_bytes(bytes(7_000_000))
    with Server(tmp_path) as server, connect(server.url) as client:
        data, stored = client.dataset("train"), []
        with pytest.raises(StorageFull, match="the disk is full"):
            for _ in range(50):
                stored.append(data.add_episode({"noise": noise}))
        server.stop()
        server.start()
        buffer = io.BytesIO()
        np.savez(buffer, noise=noise)
        assert server.request("POST", f"{D}/episodes/e/rows", buffer.getvalue()).status == 507
        assert np.array_equal(data.sample(1, 100, mode="within")["noise"][0], noise)
        with data.writer() as writer:
            writer.add_batch({"noise": noise})
            with pytest.raises(StorageFull):
                writer.flush()
            (small_disk / "ballast").unlink()
        assert [summary.id for summary in data.episodes()][:-100] == stored
        assert data.info().rows == 100 * len(stored) + 100


@pytest.mark.skipif(sys.platform != "linux", reason="the option's number is Linux's")
def test_unsent_bytes_are_bounded_on_a_python_that_cannot_name_the_option(monkeypatch):
    monkeypatch.delattr(socket, "TCP_NOTSENT_LOWAT", raising=False)
    with listen("127.0.0.1", 0) as listener:
        assert listener.getsockopt(socket.IPPROTO_TCP, 25) == 1 << 19
