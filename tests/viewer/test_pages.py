"""The pages about datasets, the table and the batch, in a browser."""

import http.server
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
from playwright.sync_api import expect

from replaysvc_client import connect
from support.cells import rows
from support.server import Server

from .looking import settle

MARKUP = "<img src=x onerror=alert(1)>"


def test_the_snippets_of_an_empty_store_work_in_either_order_and_the_page_follows(page, client):
    page.goto("/")
    python, shell = (page.get_by_label(name).inner_text() for name in ("Python", "a shell"))
    commands = [["sh", "-c", shell], [sys.executable, "-c", python]]
    for order in (commands, commands[::-1]):
        for command in order:
            subprocess.run(command, check=True, capture_output=True, timeout=60)
        expect(page.get_by_role("region", name="example")).to_contain_text("50no limit")
        client.delete_dataset("example")
        expect(page.get_by_text("This store is empty")).to_be_visible()


def test_the_overview_gives_sizes_waits_plots_and_the_schema(page, client, server):
    limiter = {"ratio": 4, "tolerance": 8}
    fields = {"value": {"dtype": "float32", "optional": True}}
    data = client.dataset("train", max_steps=100, limiter=limiter, fields=fields)
    for number, length in enumerate([11, 11, 21]):
        data.add_episode(rows(number, length))
    page.goto("/#/train")
    expect(page.get_by_role("meter", name="Step budget")).to_have_attribute("aria-valuenow", "40")
    expect(page.get_by_text("learners are 160 rows behind")).to_be_visible()
    expect(page.get_by_role("img", name="Score of 3 episodes, from 10 to 21")).to_be_visible()
    expect(page.get_by_role("row", name="image")).to_contain_text("uint8[20, 20, 3]1.2 kB")
    expect(page.get_by_role("row", name="value")).to_contain_text("optional")

    body = {"batch_size": 1, "length": 2, "min_steps": 45, "timeout": 60}
    sample = ("POST", "/v1/datasets/train/sample", body)
    learner = threading.Thread(target=server.request, args=sample)
    learner.start()
    expect(page.get_by_text("1 sample from 127.0.0.1").locator("..")).to_contain_text("for 45")
    data.add_episode(rows(3, 6))
    learner.join()
    expect(page.get_by_text("1 sample from")).to_be_hidden()
    page.get_by_title("2 episodes of 10 steps").click()
    expect(page.get_by_role("status")).to_have_text("1\N{EN DASH}2 of 2")


def test_a_snapshot_is_browsed_like_a_dataset_but_is_read_only(page, client):
    data = client.dataset("train", fields={"value": {"dtype": "float32", "mutable": True}})
    data.add_episode(rows(1, 5), id="kept")
    data.snapshot("early")
    data.delete_episode("kept")
    page.goto("/#/train")
    expect(page.get_by_role("row", name="value")).to_contain_text("mutable")
    page.get_by_role("link", name="early").click()
    expect(page.get_by_role("img", name="Score of 1 episode")).to_be_visible()
    page.get_by_text("A snapshot of").get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("train")
    page.goto("/#/train@early/episodes/kept")
    expect(page.get_by_role("button", name="Delete")).to_be_disabled()


def test_the_table_sorts_filters_and_pages_by_keyboard(page, data):
    for number in range(30):
        columns = {"obs": np.zeros(2 + number), "reward": np.eye(2 + number)[1] * (number * 7 % 30)}
        data.add_episode(columns, id=f"e{number}", tags={"odd": number % 2 == 1})
    page.goto("/#/train/episodes")
    ids = page.get_by_role("rowheader")
    expect(ids).to_have_text([f"e{number}" for number in range(29, 4, -1)])
    page.get_by_role("button", name="Next").press("Enter")
    expect(ids).to_have_text(["e4", "e3", "e2", "e1", "e0"])
    page.get_by_role("button", name="Score").press("Enter")
    page.get_by_label("Score from").fill("25")
    expect(ids).to_have_text(["e17", "e4", "e21", "e8", "e25"])
    page.get_by_label("Tag").fill("odd=true")
    page.get_by_label("Steps to").fill("22")
    expect(ids).to_have_text(["e17", "e21"])
    page.reload()
    expect(ids).to_have_text(["e17", "e21"])
    page.get_by_label("Id contains").fill("nothing")
    expect(page.get_by_role("status")).to_have_text("No episode matches.")


def test_names_are_only_text_and_odd_ones_survive_urls(page, client):
    name, ids = f"{MARKUP} 50%?#", [MARKUP, "a b+c&d=e#f?step=1", "%2F%2e", "...", "é\\日本 🎮"]
    for episode in ids:
        columns = {field: np.arange(3.0) for field in (MARKUP, "__proto__", "a,b", "log_<script>")}
        columns["<canvas>"] = np.zeros((3, 8, 8), np.uint8)
        client.dataset(name).add_episode(columns, id=episode, tags=[MARKUP])

    def click(link, *texts):
        page.get_by_role("main").get_by_role("link", name=link, exact=True).first.click()
        for text in texts:
            expect(page.get_by_role("main")).to_contain_text(text)
        expect(page.locator("main img, main script, #trail img")).to_have_count(0)

    page.goto("/")
    click(name, "Schema", "__proto__", "<canvas>")
    click("Batch", "Sequence 0", MARKUP)
    click("Episodes", *ids)
    for episode in ids:
        page.get_by_role("rowheader").get_by_text(episode, exact=True).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(episode)
        page.keyboard.press("End")
        expect(page.locator(".chart .readout").filter(has_text="2")).to_have_count(4)
        click(MARKUP, "5 of 5")


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    light, dark = "rgb(244, 245, 248)", "rgb(15, 18, 23)"
    page.goto("/")
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Light theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


@pytest.fixture
def proxied(tmp_path):
    """A server with tokens, its address behind a prefix, and the paths that were asked for."""
    paths = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        # Chromium opens connections that it never uses.
        timeout = 30

        def relay(self):
            paths.append(self.path)
            path = self.path.removeprefix("/lab/replay")
            reply = server.request(self.command, path, None, dict(self.headers))
            self.send_response_only(reply.status)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.body)

        do_GET = do_DELETE = relay

    class Listener(http.server.ThreadingHTTPServer):
        request_queue_size = 64
        # So that closing it waits for them, before the server behind it stops.
        daemon_threads = False

    flags = ["--token", "write+s3cret", "--read-token", "read+s3cret", "--verbose"]
    with Server(tmp_path, *flags) as server, Listener(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        yield server, f"http://127.0.0.1:{proxy.server_port}/lab/replay/", paths
        proxy.shutdown()


def test_tokens_work_behind_a_prefix_and_stay_out_of_urls(proxied, page):
    server, url, paths = proxied
    with connect(server.url, "write+s3cret") as client:
        data = client.dataset("train")
        data.add_episode(rows(1, 5), id="e")
        page.goto(url + "#token=read+s3cret")
        expect(page.get_by_text("read-only")).to_be_visible()
        assert page.url == url + "#/"
        page.goto(url + "#/train/episodes/e")
        expect(page.get_by_role("button", name="Delete")).to_be_disabled()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download .npz").click()
        assert download.value.suggested_filename == "e.npz"
        expect(page.get_by_role("button", name="Success")).to_be_disabled()
        expect(page.get_by_label("Add a tag")).to_be_hidden()
        reader, api = {"Authorization": "Bearer read+s3cret"}, "/viewer/api/datasets/train/episodes"
        assert server.request("POST", f"{api}/e/tags", {"add": ["x"]}, reader).status == 403
        assert (
            server.request("DELETE", f"{api}?time=1e10&changes=99&matches=1", None, reader).status
            == 403
        )
        page.goto(url + "#/train/episodes?text=e")
        expect(page.get_by_role("rowheader")).to_have_count(1)
        expect(page.get_by_role("button", name="Delete these")).to_be_hidden()
        client.dataset("empty", max_steps=1)
        page.goto(url + "#/empty")
        expect(page.get_by_text("This dataset is empty.")).to_be_visible()
        expect(page.get_by_label("From Python")).to_be_hidden()
        page.goto(url + "#/train/episodes/e")

        page.get_by_role("button", name="Forget token").click()
        for token in ("wrong", "write+s3cret"):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            if token == "wrong":
                expect(page.get_by_text("did not accept that token")).to_be_visible()
        for answer, left in (("Keep", 1), ("Erase it", 0)):
            page.get_by_role("button", name="Delete").click()
            page.get_by_role("button", name=answer).click()
            expect(page).to_have_url(re.compile(r"/episodes/e" if left else r"/episodes$"))
            assert data.info().episodes == left
    assert all(path.startswith("/lab/replay/") for path in paths)
    assert "s3cret" not in "".join(paths) + server.log


def test_back_undoes_a_filter_or_a_page_turn_and_keeps_the_scroll(page, data):
    for number in range(60):
        data.add_episode({"obs": [0.0]}, id=f"e{number}")
    page.set_viewport_size({"width": 1280, "height": 500})
    page.goto("/#/train/episodes")
    status = page.get_by_role("status")
    page.get_by_label("Id contains").press_sequentially("e1")
    expect(status).to_contain_text("of 11")
    page.go_back()
    page.get_by_role("button", name="Next").click()
    page.get_by_role("link", name="e12").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("e12")
    page.go_back()
    expect(page.get_by_role("link", name="e12")).to_be_in_viewport()
    assert page.evaluate("scrollY") > 300
    page.go_back()
    expect(status).to_have_text("1\N{EN DASH}25 of 60")


OVERLAPS = """() => [...document.querySelectorAll(".ticks")].some(axis => {
    const shown = [...axis.children].filter(own => own.checkVisibility());
    const boxes = shown.map(own => own.getBoundingClientRect());
    return boxes.some((box, at) => at && box.left < boxes[at - 1].right);
})"""


def test_the_pages_fit_a_phone(page, client):
    data = client.dataset("a rather long name for a dataset")
    data.add_episode(rows(0, 20_000), id="plain")
    data.add_episode(
        rows(1, 1500), id="f" * 32, tags={f"a_long_key_{n}": "value" for n in range(6)}
    )
    page.set_viewport_size({"width": 360, "height": 3000})
    for address in ("", "/batch?field=obs&length=1000&size=2", "/episodes/plain", "/episodes"):
        page.goto(f"/#/{data.name}{address}")
        expect(page.locator(".tick, tbody tr a.episode").first).to_be_visible()
        settle(page)
        assert (page.evaluate("document.documentElement.scrollWidth"), page.evaluate(OVERLAPS)) == (
            360,
            False,
        ), address
