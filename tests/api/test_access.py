"""Tokens, TLS, proxies, and other sites' pages."""

import contextlib
import http.server
import socket
import subprocess
import sys
import threading

import gymnasium
import pytest
import trustme

from replaysvc_client import AccessDenied, ReplayError, Unreachable, connect
from replaysvc_client.sb3 import ReplayBuffer
from support.cells import assert_batch, assert_episode, rows
from support.proxy import Proxy as Relay
from support.server import Server, run_cli

WRITE, READ = "write-s3cret", "read-s3cret"


def test_tokens_guard_every_route_and_are_never_logged(tmp_path):
    with Server(tmp_path, "--token", WRITE, "--read-token", READ, "--verbose") as server:
        with connect(server.url, WRITE) as client:
            client.dataset("train").add_episode(rows(1, 10), id="e")
            assert WRITE not in repr(client.dataset("train"))
        paths = server.request("GET", "/openapi.json").json()["paths"]
        for path in ("/healthz", "/", "/viewer/main.js"):
            assert server.request("GET", path).status == 200
        del paths["/healthz"]
        for template, methods in paths.items():
            path = template.format(name="train", id="e", episode="e", weights="w", snapshot="s")
            for method in map(str.upper, methods):
                for token in ("", "Bearer", f"Bearer {WRITE[:-1]}", f"Basic {WRITE}", "Bearer é"):
                    assert (
                        server.request(method, path, None, {"Authorization": token}).status == 401
                    )
                reply = server.request(method, path, None, {"Authorization": f"bearer  {READ}"})
                reads = method == "GET" or path.endswith("sample")
                assert (reply.status == 403) != reads, (method, path)
        with connect(server.url, READ) as client:
            data = client.dataset("train")
            with data.stream(2, 4) as stream:
                assert_batch(next(stream))
            with pytest.raises(AccessDenied, match="read-only"), data.writer() as writer:
                writer.add({name: column[0] for name, column in rows(2, 1).items()})
            assert data.info().total_episodes == 1
    assert "s3cret" not in server.log + (server.store / "lock").read_text()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "other.example:{port}", "Origin": "http://other.example:{port}"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "["}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ({"Origin": "http://127.0.0.1:{port}", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "LOCALHOST:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:{port}"}, 200),
    ],
)
def test_without_a_token_other_sites_can_neither_read_nor_write(server, headers, status):
    headers = {key: value.format(port=server.port) for key, value in headers.items()}
    post = server.request("POST", "/v1/datasets/d/episodes/e/rows", {"rows": [{"x": 1}]}, headers)
    get = server.request("GET", "/v1/datasets", None, headers)
    assert (post.status, get.status) == (status, status)
    assert "Access-Control-Allow-Origin" not in get.headers
    assert len(server.request("GET", "/v1/datasets").json()["datasets"]) == (status == 200)


def test_allow_host_adds_a_name(tmp_path):
    with Server(tmp_path, "--allow-host", "Replay.example") as server:
        assert server.request("GET", "/v1/datasets", None, {"Host": "replay.example"}).status == 200


def test_tls_with_the_same_settings_at_every_entry_point(tmp_path, monkeypatch):
    authority, ca_file = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca_file)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    flags = ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]
    with Server(tmp_path, *flags, "--token", WRITE) as server:
        with connect(server.url, WRITE, ca_file=ca_file) as client:
            data = client.dataset("train")
            assert_episode(data.episode(data.add_episode(rows(1, 3000))), 1, 3000)
        with connect(server.url) as client, pytest.raises(Unreachable, match="not trusted"):
            client.datasets()
        space = gymnasium.spaces.Box(0, 1)
        given = {"store": server.url, "name": "sb3", "token": WRITE, "ca_file": ca_file}
        variables = {"STORE": server.url, "TOKEN": WRITE, "CA_FILE": str(ca_file)}
        variables = {f"REPLAYSVC_{name}": value for name, value in variables.items()}
        assert "train" in run_cli("ls", env=variables).stdout
        for settings in (given, {"name": "sb3"}):
            with contextlib.closing(ReplayBuffer(10, space, space, **settings)) as buffer:
                assert buffer._connection.data.info().max_steps == 10
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
        actor = [sys.executable, "-m", "replaysvc_dreamer.actor", "--dataset=actor", "--steps=5"]
        subprocess.run(actor, check=True, capture_output=True)
        with connect() as client:
            assert client.dataset("actor").info().steps == 5


def test_a_copy_does_not_send_its_sources_token_to_the_other_store(server, tmp_path):
    with connect(tmp_path / "store") as client:
        client.dataset("train").add_episode(rows(1, 3))
    with Relay(server.address_file) as relay:
        seen = []
        relay.rule = lambda request: seen.append(request) or relay.forward(request)
        places = "--store", tmp_path / "store", "--to-store", relay.url
        done = run_cli("cp", "--dataset=train", *places, env={"REPLAYSVC_TOKEN": WRITE})
    assert done.returncode == 0 and seen and WRITE.encode() not in b"".join(seen)


def test_a_proxy_is_used_only_when_asked_for(server, monkeypatch):
    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(self.path)
            self.send_error(418)

    seen = []
    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
                monkeypatch.delenv(name, raising=False)
            monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
            with connect(server.url) as client:
                assert client.datasets() == []
            with (
                connect(server.url, trust_env=True) as client,
                pytest.raises(ReplayError, match="418"),
            ):
                client.datasets()
        finally:
            proxy.shutdown()
    assert seen == [f"{server.url}/python/1/list_datasets"]


def test_a_request_that_is_not_http_does_no_harm(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"\x16\x03\x01 nonsense\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert server.request("GET", "/healthz").status == 200


def test_a_store_that_is_served_with_a_token_is_private(tmp_path):
    (tmp_path / "store").mkdir(0o755)
    with Server(tmp_path, "--token", "secret") as server:
        assert server.store.stat().st_mode & 0o777 == 0o700
