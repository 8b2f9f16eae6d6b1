"""Servers that stop, die, freeze and come back."""

import concurrent.futures
import select
import signal
import socket
import threading
import time

import numpy as np
import pytest

import replaysvc
from replaysvc_client import StoreLocked, Unreachable, connect
from support.cells import assert_batch, assert_episode, assert_same, held, one_row, rows
from support.server import Server, flush_after_an_outage, run_cli, wait_until


def test_every_acknowledged_row_survives_kill_9(tmp_path):
    with Server(tmp_path) as server, connect(server.url) as client:
        data = client.dataset("train")
        for number in range(20):
            data.add_episode(rows(number, 100), id=str(number))
        with data.writer() as writer:
            for row in range(50):
                writer.add(one_row(77, row))
            writer.flush()
            before, batch = list(data.episodes()), data.sample(8, 16, seed=0)
            server.kill()
            server.start()
            assert list(data.episodes()) == before
            assert_same(data.sample(8, 16, seed=0), batch)
            writer.add(one_row(77, 50))
        for number in range(20):
            assert_episode(data.episode(str(number)), number, 100)
        assert_episode(data.episode(before[-1].id), 77, 51)


def test_writers_and_streams_ride_through_restarts_on_new_ports(tmp_path):
    server, done = Server(tmp_path), threading.Event()

    def write(env):
        row = 0
        with data.writer() as writer:
            while not done.wait(0.002):
                writer.add(one_row(env, row))
                row += 1
        return row

    def read():
        with data.stream(4, 16) as stream:
            while not done.wait(0.01):
                assert_batch(next(stream))
            return stream.state_dict()["index"]

    with connect(address_file=server.address_file) as client:
        data = client.dataset("train")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            writers, reader = [pool.submit(write, env) for env in range(3)], pool.submit(read)
            try:
                for how in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
                    server.start()
                    data.sample(1, 1, min_steps=1 + sum(i.steps for i in client.datasets()))
                    server.stop(how)
                    server.port = 0
                server.start()
            finally:
                done.set()
        try:
            assert reader.result() > 0
            assert data.info().episodes == 3
            for summary in data.episodes():
                arrays = data.episode(summary.id)
                env = arrays["episode"][0]
                assert_episode(arrays, env, writers[env].result())
        finally:
            server.stop()


def test_a_write_whose_reply_was_lost_is_stored_once(tmp_path):
    def swallow_one_reply():
        connection, _ = listener.accept()
        with connection, socket.create_connection(("127.0.0.1", server.port)) as onward:
            while select.select([connection, onward], [], [], 30)[0] == [connection]:
                onward.sendall(connection.recv(1 << 16))
            assert onward.recv(12) == b"HTTP/1.1 200"
            server.kill()
            server.start()

    with Server(tmp_path) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        server.address_file.write_text(f"http://127.0.0.1:{listener.getsockname()[1]}")
        with (
            concurrent.futures.ThreadPoolExecutor() as pool,
            connect(address_file=server.address_file) as client,
        ):
            swallowed = pool.submit(swallow_one_reply)
            data = client.dataset("train")
            data.add_episode(rows(1, 10), id="e")
            swallowed.result()
            assert (held(data), data.info().total_steps) == ({"e": (0, 10)}, 9)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_silent_server_raises_and_the_writer_keeps_its_rows(tmp_path, how):
    with Server(tmp_path) as server, connect(server.url, retry_seconds=0.3) as client:
        data = client.dataset("train")
        with data.writer() as writer, data.stream(2, 2, prefetch=0) as stream:
            writer.add(one_row(1, 0))
            writer.flush()
            server.process.send_signal(how)
            try:
                writer.add(one_row(1, 1))
                for call in (writer.flush, stream.__next__):
                    with pytest.raises(Unreachable, match=f"cannot reach {server.url}"):
                        call()
            finally:
                server.kill()
            server.start()
            flush_after_an_outage(writer)
            assert next(stream)["row"].tolist() == [[0, 1]] * 2


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_does_not_wait_for_clients(tmp_path, how):
    with Server(tmp_path) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        with connect(server.url) as client:
            client.dataset("train").add_episode(rows(1, 2000))
        sample = {"batch_size": 1, "length": 1}
        waiting = pool.submit(server.request, "POST", "/v1/datasets/empty/sample", sample)
        address = ("127.0.0.1", server.port)
        with (
            socket.create_connection(address) as uploader,
            socket.create_connection(address) as reader,
        ):
            post = "POST /v1/datasets/train/{} HTTP/1.1\r\nContent-Length: {}\r\n\r\n"
            uploader.sendall(post.format("episodes/e/rows", 1000).encode())
            large = '{"batch_size": 64, "length": 1000}'
            reader.sendall((post.format("sample", len(large)) + large).encode())
            assert reader.recv(12) == b"HTTP/1.1 200"
            started = time.monotonic()
            assert server.stop(how) == 0
            assert time.monotonic() - started < 5
        assert waiting.result().status == 503
    assert not list((server.store / "datasets" / "train" / "journal").iterdir())
    assert not server.address_file.exists()


def test_a_second_owner_is_refused_by_name(tmp_path):
    with Server(tmp_path) as server:
        owner = f"process {server.process.pid} on host {socket.gethostname()}"
        with pytest.raises(StoreLocked, match=owner):
            replaysvc.open(server.store)
        assert owner in run_cli("serve", "--store", server.store, "--port", 0).stderr
        server.kill()
        with replaysvc.open(server.store), pytest.raises(StoreLocked):
            replaysvc.open(server.store)


def test_downtime_does_not_count_as_idleness(tmp_path):
    with Server(tmp_path) as server, connect(server.url) as client:
        data = client.dataset("train", idle_timeout=6)
        server.request("POST", "/v1/datasets/train/episodes/e/rows", {"rows": [{"x": 1}]})
        server.kill()
        time.sleep(6)
        server.start()
        time.sleep(0.3)
        assert data.info().running_episodes == 1
        wait_until(lambda: not data.info().running_episodes)


def test_flushed_updates_outlast_kills_and_none_is_torn(tmp_path):
    latent = {"latent": {"dtype": "int32", "shape": [2000], "mutable": True}}
    with Server(tmp_path) as server, connect(server.url) as client:
        data, steps = client.dataset("train", fields=latent), np.arange(50)
        data.add_episode(rows(0, 50), id="0")
        for version in range(0, 60, 20):
            for number in range(version + 1, version + 21):
                data.update(steps, priority=number, fields={"latent": np.full((50, 2000), number)})
                if number == version + 5:
                    data.flush()
            server.kill()
            # With the server gone, the rest of the updates wait in the client.
            with replaysvc.open(server.store) as direct:
                fields = ["latent", "sample/priority"]
                values, priorities = map(
                    direct.dataset("train").episode("0", fields=fields).get, fields
                )
            assert (values == priorities[0]).all() and priorities.min() >= version + 5
            server.start()
            data.flush()
            assert (data.episode("0")["latent"] == version + 20).all()
