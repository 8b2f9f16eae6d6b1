"""Cut replies, slow links, and proxies that take only small bodies."""

import http.server
import itertools
import threading
import time

import numpy as np
import pytest

from replaysvc_client import NotFound, TooLarge, Unreachable, _http, connect
from support.cells import assert_same
from support.proxy import Cut, Proxy
from support.server import Server

REFUSAL = b"HTTP/1.1 413 Too Large\r\nContent-Type: text/html\r\nContent-Length: 6\r\n\r\n<html>"
NOISE = np.random.default_rng(0).integers(0, 256, (300, 64, 64, 3), np.uint8)


@pytest.fixture
def proxy(server):
    with Proxy(server.address_file) as running:
        yield running


def behind_a_limit(proxy, then=None):
    """As nginx by default: a body over 1 MiB is refused."""
    proxy.rule = lambda request: (
        Cut(REFUSAL) if len(request) > 1 << 20 else (then or proxy.forward)(request)
    )


def test_a_reply_that_is_cut_at_any_byte_is_retried(proxy, monkeypatch):
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    with connect(proxy.url) as client:
        data = client.dataset("train")
        data.add_episode({"x": [1, 2]}, id="a")
        data.put_weights({"w": 7})
        lengths = iter(())

        def cut(request):
            reply, length = proxy.forward(request), next(lengths)
            return Cut(reply[:length]) if length < len(reply) else reply

        proxy.rule, lengths = cut, itertools.count()
        assert data.get_weights()[1]["w"] == 7
        lengths = itertools.count()
        assert data.put_weights({"w": 8}) == 2
        lengths = itertools.count()
        with pytest.raises(NotFound, match="has no episode 'b'"):
            data.episode("b")


def test_large_things_pass_a_proxys_limit(proxy):
    behind_a_limit(proxy)
    with connect(proxy.url) as client:
        data = client.dataset("train")
        data.add_episode({"image": NOISE}, id="a")
        assert data.put_weights({"w": NOISE}) == 1
        assert np.array_equal(data.episode("a")["image"], NOISE)
        assert np.array_equal(data.get_weights()[1]["w"], NOISE)


def test_parts_that_stop_coming_store_nothing(proxy, server):
    parts = itertools.count()
    behind_a_limit(proxy, lambda request: proxy.forward(request) if next(parts) < 2 else Cut())
    with connect(proxy.url, retry_seconds=0) as client, pytest.raises(Unreachable):
        client.dataset("train").add_episode({"image": NOISE})
    assert server.request("GET", "/v1/datasets").json() == {"datasets": []}


def test_parts_are_sent_again_to_a_restarted_server(tmp_path):
    limits = "--max-request-bytes", 1 << 20, "--max-decoded-bytes", 5 << 20
    with Server(tmp_path, *limits) as server, Proxy(server.address_file) as proxy:
        parts = itertools.count()

        def rule(request):
            if request.startswith(b"PUT /v1/parts") and next(parts) == 2:
                server.kill()
                server.start()
            # The server hangs up on the rest of a body that it refuses.
            return Cut(REFUSAL) if len(request) > 1 << 20 else proxy.forward(request)

        proxy.rule = rule
        with connect(proxy.url) as client:
            data = client.dataset("train")
            assert data.put_weights({"w": NOISE}) == 1
            assert_same(data.get_weights()[1], {"w": NOISE})
        with connect(server.url) as client, pytest.raises(TooLarge, match="max_decoded_bytes"):
            client.dataset("train").put_weights({"w": NOISE, "v": NOISE})


def test_a_transfer_may_outlast_the_silence_that_is_allowed(monkeypatch):
    class Slow(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            left = int(self.headers["content-length"])
            while left:
                left -= len(self.rfile.read(min(left, 1 << 15)))
                # This is the link's speed, and no wait for anything.
                time.sleep(0.025)
            self.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 12\r\n\r\n{"value": 1}')

    monkeypatch.setattr(_http, "_SHORTEST_SILENCE", 1.5)
    with http.server.HTTPServer(("127.0.0.1", 0), Slow) as link:
        threading.Thread(target=link.handle_request, daemon=True).start()
        with connect(f"http://127.0.0.1:{link.server_port}", retry_seconds=0) as client:
            assert client.dataset("train").put_weights({"w": NOISE}) == 1


@pytest.mark.parametrize("status", [408, 425, 429, 500, 502, 503, 504, 524])
@pytest.mark.parametrize("page", [b"<html>", b'{"error": {"code": 1, "message": "later"}}'])
def test_a_proxys_passing_refusal_is_retried(proxy, status, page):
    refusals = [b"HTTP/1.1 %d No\r\nContent-Length: %d\r\n\r\n%s" % (status, len(page), page)]
    proxy.rule = lambda request: Cut(refusals.pop()) if refusals else proxy.forward(request)
    with connect(proxy.url) as client:
        client.dataset("train").add_episode({"x": [1, 2]})
        assert not refusals and client.dataset("train").info().steps == 1


@pytest.mark.parametrize("arrives", [False, True])
def test_a_deletion_whose_connection_is_cut_tells_the_truth(proxy, arrives):
    cut = set()

    def cut_each_once(request):
        if not request.startswith(b"DELETE") or request in cut:
            return proxy.forward(request)
        cut.add(request)
        return Cut(proxy.forward(request)[:0] if arrives else b"")

    with connect(proxy.url) as client:
        data = client.dataset("train")
        data.add_episode({"x": [1, 2]}, id="a")
        data.snapshot("a")
        proxy.rule = cut_each_once
        deletions = {data.delete_episode: "a", data.delete_snapshot: "a"}
        for delete, name in (deletions | {client.delete_dataset: "train"}).items():
            with pytest.raises(NotFound, match="typo"):
                delete("typo")
            delete(name)
        assert len(cut) == 6 and client.datasets() == []
