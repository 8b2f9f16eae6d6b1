"""The Python client's private protocol: its number, and who may send which request."""

import json
import typing

import pytest

from replaysvc_client import AccessDenied, ProtocolMismatch, _http, connect
from replaysvc_core import VERSION, requests
from support.cells import rows
from support.proxy import Cut, Proxy
from support.server import Server

KINDS = typing.get_args(requests.AnyRequest)


def test_a_client_of_another_protocol_is_told_both_releases_and_changes_nothing(
    server, monkeypatch
):
    monkeypatch.setattr(_http, "PROTOCOL", 99)
    monkeypatch.setattr(_http, "RELEASE", "9.0.0 (protocol 99)")
    told = rf"client is replaysvc 9.0.0 \(protocol 99\), but the server is {VERSION} .*upgrade"
    with connect(server.url) as client, pytest.raises(ProtocolMismatch, match=told):
        client.dataset("train").add_episode(rows(0, 3))
    assert server.request("GET", "/v1/datasets").json() == {"datasets": []}


@pytest.mark.parametrize(("method", "route"), [("POST", "append"), ("GET", "schema")])
def test_a_client_from_before_the_number_is_told_too(server, method, route):
    reply = server.request(method, f"/v1/datasets/train/{route}")
    assert (reply.status, reply.json()["error"]["code"]) == (400, "protocol_mismatch")
    assert "0.1.0" in reply.message and VERSION in reply.message


def test_a_server_from_before_the_number_is_named_at_once(server):
    page = json.dumps({"error": {"code": "not_found", "message": "there is no route"}}).encode()
    refusal = b"HTTP/1.1 404 No\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page)
    with Proxy(server.address_file) as proxy, connect(proxy.url, retry_seconds=None) as client:
        proxy.rule = lambda request: Cut(refusal)
        with pytest.raises(ProtocolMismatch, match=r"the server is 0\.1\.0"):
            client.dataset("train").sample(1, 1)


def test_a_read_token_is_refused_each_write_before_its_body_is_read(tmp_path):
    with Server(tmp_path, "--token", "write", "--read-token", "read") as server:
        for kind in KINDS:
            path = f"/python/{requests.PROTOCOL}/datasets/train/{kind.operation}"
            reply = server.request(kind.method, path, b"junk", {"Authorization": "Bearer read"})
            assert reply.status == (403 if kind.writes else 400), kind
        with connect(server.url, "read") as client, pytest.raises(AccessDenied):
            client.delete_dataset("train")


def test_every_kind_of_request_is_in_the_protocol():
    def family(kind):
        return {leaf for child in kind.__subclasses__() for leaf in family(child)} or {kind}

    assert family(requests.Request) == set(KINDS)
    assert len({kind.operation for kind in KINDS}) == len(KINDS)
