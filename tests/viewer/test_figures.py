"""What the server works out for the viewer, and the plot in the terminal. Needs no browser."""

import asyncio
import gzip
import itertools
import re
import socket
import sys

import numpy as np
import pytest
from starlette.requests import Request

import replaysvc
from replaysvc.api.viewer.files import _sender
from replaysvc.cli.terminal import score_plot
from support.server import run_cli, wait_until

API = "/viewer/api/datasets/train"


def add(data, episode, score, steps=1, tags=None):
    reward = np.zeros(steps + 1)
    reward[1] = score
    data.add_episode({"reward": reward}, id=episode, tags=tags)


def test_the_files_come_with_a_strict_policy_and_nothing_else_is_served(server):
    page = server.request("GET", "/")
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "unsafe" not in page.headers["Content-Security-Policy"]
    for address in re.findall(r'(?:src|href)="([^#"]+)"', page.body.decode()):
        assert server.request("GET", f"/{address}").status == 200
    assert server.request("GET", "/", None, {"If-None-Match": page.headers["ETag"]}).status == 304
    for path in ("/viewer/../__init__.py", "/viewer/%2e%2e/__init__.py", "/viewer/"):
        assert server.request("GET", path).status == 404


def test_a_file_is_compressed_before_any_request(monkeypatch):
    content = b"text" * 500
    send = _sender(content, "text/plain")
    monkeypatch.delattr(gzip, "compress")

    def body(encoding):
        request = Request({"type": "http", "headers": [(b"accept-encoding", encoding)]})
        return asyncio.run(send(request)).body

    assert gzip.decompress(body(b"gzip")) == body(b"identity") == content


def test_pages_at_any_offset_agree_with_the_public_listing(server, data):
    for number, score in enumerate([3, 1, np.nan, 3, -np.inf, 1, np.inf, 3, 0, 1, 7]):
        add(data, f"e{number}", score, 1 + number % 3)
    data.delete_episode("e8")
    for order in (
        f"sort={s}&order={o}" for s in ("time", "score", "length") for o in ("asc", "desc")
    ):
        listed = server.request("GET", f"/v1/datasets/train/episodes?{order}").json()["episodes"]
        for asked, given in ((0, 0), (4, 4), (8, 8), (500, 9)):
            page = server.request("GET", f"{API}/episodes?{order}&limit=3&offset={asked}").json()
            assert (page["offset"], page["matches"]) == (given, 10)
            assert [e["id"] for e in page["episodes"]] == [
                e["id"] for e in listed[given : given + 3]
            ]
        ids = [None, *(episode["id"] for episode in listed), None]
        for at, backward in itertools.product(range(1, 11), (False, True)):
            found = server.request(
                "GET", f"{API}/episodes/{ids[at]}/next?{order}&backward={backward}"
            )
            assert found.json()["id"] == ids[at - 1 if backward else at + 1]
    assert server.request("GET", f"{API}/episodes?text=e1").json()["matches"] == 2


def test_a_tag_matches_by_what_its_value_means(server, data):
    tags = [
        {"a": 1},
        {"a": 1.0},
        {"a": True},
        {"a": "1"},
        ["a=1"],
        {"a=b": "c"},
        {"a": "b=c"},
        None,
    ]
    for number, given in enumerate(tags):
        add(data, str(number), 0, tags=given)
    cases = {"a=1": "0134", "a=1.0": "014", "a=true": "2", "a=b=c": "56", "a": "012346", "a=01": ""}
    for tag, expected in cases.items():
        page = server.request("GET", f"/v1/datasets/train/episodes?tag={tag}").json()
        assert "".join(episode["id"] for episode in page["episodes"]) == expected, tag


def test_the_profile_counts_each_ended_episode_once(server, data):
    with data.writer() as writer:
        for number in range(240):
            for reward in [0.0, number] + [0.0] * (number % 40):
                writer.add({"reward": float(reward)})
            writer.end_episode()
        for reward in (0.0, np.nan):
            writer.add({"reward": reward})
        writer.end_episode()
        writer.add({"reward": 0.0})
        writer.flush()
        profile = server.request("GET", f"{API}/profile").json()
    scores = [(group["low"], group["mean"], group["high"]) for group in profile["scores"]]
    assert scores == [(low, low + 0.5, low + 1) for low in range(0, 240, 2)]
    assert profile["not_finite"] == 1
    assert profile["lengths"][:2] == [
        {"low": 0, "high": 1, "episodes": 7},
        {"low": 2, "high": 3, "episodes": 12},
    ]
    assert sum(each["episodes"] for each in profile["lengths"]) == 241


@pytest.mark.parametrize(
    ("route", "body", "kind", "words"),
    [
        ("sample", b'{"batch_size": 1, "length": 2}', "sample", "there is no dataset 'typo'"),
        ("episodes/e/rows", b"{", "write", "is slow"),
    ],
)
def test_a_wait_is_listed_until_its_client_leaves(server, route, body, kind, words):
    def waits():
        status = server.request("GET", "/viewer/api/status").json()
        return [wait for wait in status["waits"] if wait["dataset"] == "typo"]

    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /v1/datasets/typo/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 30"
        connection.sendall(f"{head}\r\n\r\n".encode() + body)
        (wait,) = wait_until(waits)
        assert (wait["kind"], wait["host"], wait["requests"]) == (kind, "127.0.0.1", 1)
        assert words in wait["reason"]
    wait_until(lambda: not waits())


def test_the_terminal_plot_rises_with_the_scores():
    title, top, *_, bottom = score_plot([0, np.nan, 5, 10], "utf-8")
    assert title == "score of 3 ended episodes, oldest first, without 1 not finite"
    assert top == "10 │" + " " * 40 + "█" * 20
    assert bottom == " 0 │" + "▁" * 20 + "█" * 40
    assert score_plot([1.0], "utf-8") == []
    assert score_plot([0.1] * 1000, "utf-8")[1:] == ["0.1 │" + "▁" * 60]
    assert score_plot([-sys.float_info.max, sys.float_info.max], "utf-8")[1].endswith("█")


def test_show_plots_on_a_terminal_without_unicode(tmp_path):
    with replaysvc.open(tmp_path) as client:
        for score in range(3):
            add(client.dataset("d"), str(score), score)
    shown = run_cli(
        "show", "--store", tmp_path, "--dataset", "d", env={"PYTHONIOENCODING": "ascii"}
    )
    assert f"\n2 |{'#' * 20:>60}\n" in shown.stdout
