"""Slow links, a slow disk, and who is waiting."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from playwright.sync_api import expect

from replaysvc_client import connect
from support.cameras import frames
from support.cells import rows
from support.server import Server, clean_environment
from support.slow_link import SlowLink

from .looking import expect_step, panels, readout

CAMERAS = ["top", "left", "right"]
IN_SIGHT_IS_LOADED = """() => [...document.querySelectorAll(".pane[aria-busy=true]")].every(pane =>
    !pane.checkVisibility() || pane.getBoundingClientRect().top > innerHeight)"""


def camera(count, first=0):
    """Noisy, so that no lossless codec makes it small."""
    grain = np.random.default_rng(0).integers(0, 5, (480, 640, 3), np.uint8)
    return frames(count, 480, 640, first) + grain


def test_each_page_of_a_robots_dataset_opens_in_under_3_mb_and_follows_a_writer(
    page, client, server
):
    data = client.dataset("train", fields={name: {"codec": "jpeg"} for name in CAMERAS[1:]})
    pictures, state = camera(34), np.random.default_rng(0).normal(size=(34, 376)).astype(np.float32)
    data.add_episode(dict.fromkeys(CAMERAS, pictures) | {"state": state}, id="e")
    page.set_viewport_size({"width": 1280, "height": 720})
    with SlowLink(server.port) as link:
        for address, sign in (
            ("train/batch", page.locator(".frame canvas:not([width='1'])")),
            ("train/episodes", page.locator("canvas[width='40']")),
            ("train/episodes/e", page.locator("canvas[width='320']")),
        ):
            before = link.received
            page.goto(f"{link.url}/#/{address}")
            expect(sign.first).to_be_visible()
            page.wait_for_function(IN_SIGHT_IS_LOADED)
            assert link.received - before < 3e6, address

        with data.writer() as writer:
            for step in range(3):
                writer.add(
                    dict.fromkeys(CAMERAS, pictures[10 * step]) | {"state": state[step] * 0 + step}
                )
                if not step:
                    page.goto(f"{link.url}/#/train/episodes/{writer.episode_id()}")
                expect(readout(page, "state")).to_have_text(f"{step} to {step}")
                assert (
                    abs(panels(page, "left")[..., 2].mean() - pictures[10 * step, ..., 2].mean())
                    < 4
                )

        page.goto(f"{link.url}/#/train/episodes/e")
        page.get_by_role("button", name="Download .npz").click()
        button = page.get_by_role("button", name=re.compile(r"\d+% of 94.\d MB · Cancel"))
        with page.expect_event("requestfailed", lambda request: request.url.endswith("/npz")):
            button.click()
        expect(page.get_by_role("button", name="Download .npz")).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)


def test_clients_at_two_addresses_are_listed_apart_until_they_leave(page, client, server):
    client.dataset("train", max_steps=100)
    body = json.dumps({"batch_size": 1, "length": 2, "min_steps": 45})
    head = "POST /v1/datasets/train/sample HTTP/1.1\r\nHost: localhost\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}"
    page.goto("/#/train")
    notices = page.locator(".notices li")
    with contextlib.ExitStack() as stack:
        for host in ("127.0.0.1", "127.0.0.2", "127.0.0.2"):
            try:
                link = socket.create_connection(
                    ("127.0.0.1", server.port), source_address=(host, 0)
                )
            except OSError:
                pytest.skip("this system has only one loopback address")
            stack.enter_context(link).sendall(request.encode())
        expect(notices).to_have_text(
            [
                re.compile(r"1 sample from 127.0.0.1 has .* waits for 45"),
                re.compile(r"2 samples from 127.0.0.2 have"),
            ]
        )
    expect(notices).to_have_text(["Nobody is waiting."])


PACED = """
import sys
from replaysvc_client import connect
with connect(sys.argv[1], label="actor").dataset("train").writer(pace=True) as writer:
    for _ in range(1000):
        writer.add({"obs": 0.0})
"""


def test_a_paced_writer_is_listed_while_it_is_held(page, client, server):
    client.dataset("train", limiter={"ratio": 4, "tolerance": 8})
    page.goto("/#/train")
    notices = page.locator(".notices li")
    with subprocess.Popen(
        [sys.executable, "-c", PACED, server.url], env=clean_environment()
    ) as actor:
        try:
            held = r"1 paced writer from 127.0.0.1 \(actor\) has waited [1-9]\d* s: learners are"
            expect(notices).to_have_text([re.compile(held)])
        finally:
            actor.kill()
    expect(notices).to_have_text(["Nobody is waiting."])
    expect(page.get_by_text(re.compile(r"learners are \d+ rows behind"))).to_be_visible()


# Each sync waits for as long as a file exists.
SLOW_DISK = """
import os, time
def slowed(sync):
    def wait_and_sync(descriptor):
        while os.path.exists(os.path.dirname(__file__) + "/stalled"):
            time.sleep(0.01)
        sync(descriptor)
    return wait_and_sync
for name in {"fsync", "fdatasync"} & set(dir(os)):
    setattr(os, name, slowed(getattr(os, name)))
"""


def test_a_slow_disk_holds_up_its_writer_and_not_the_pages(page, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with (
        Server(tmp_path, before=f"export PYTHONPATH={shlex.quote(path)}") as server,
        connect(server.url, label="actor") as client,
    ):
        data = client.dataset("train")
        data.add_episode(rows(1, 5), id="e")
        (tmp_path / "stalled").touch()
        writer = threading.Thread(target=data.add_episode, args=[rows(2, 5)])
        writer.start()
        try:
            page.goto(server.url + "/#/train")
            expect(page.locator(".notices")).to_contain_text(
                re.compile(r"1 write from 127.0.0.1 \(actor\) .* the disk, is slow")
            )
            page.goto(server.url + "/#/train/episodes/e?step=2")
            expect_step(page, 2)
            expect(page.get_by_role("alert")).to_have_count(0)
        finally:
            (tmp_path / "stalled").unlink()
            writer.join()
        page.goto(server.url + "/#/train")
        expect(page.get_by_text("Nobody is waiting.")).to_be_visible()
