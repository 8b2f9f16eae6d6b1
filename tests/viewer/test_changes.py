"""What a page shows when its rows, its dataset or its server go away."""

import os
import re
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from replaysvc_client import connect
from support.cells import one_row, rows
from support.server import Server

from .looking import expect_step, pixels, readout, screen


def test_an_erased_step_is_called_so_and_the_page_stays_on_it(page, client):
    data = client.dataset("train", max_steps=100)
    data.add_episode(rows(1, 300), id="e")
    page.goto("/#/train/episodes/e?step=40")
    expect(page.get_by_text("Step 40 has been erased.")).to_be_visible()
    expect(readout(page, "row")).to_be_empty()
    assert not pixels(screen(page, "image").locator("canvas")).any()
    assert page.url.endswith("?step=40")

    page.keyboard.press("ArrowRight")
    expect_step(page, 199)
    client.dataset("train", max_steps=50, shrink=True)
    expect(page.get_by_text("Step 199 has been erased.")).to_be_visible()
    expect(page).to_have_url(re.compile("step=199$"))
    page.goto("/#/train/episodes/e?step=300")
    expect(page.get_by_text("Step 300 is not in this episode.")).to_be_visible()


def test_an_episode_that_is_erased_while_it_is_open_stops_the_page(page, data):
    with data.writer() as writer:
        for step in range(500):
            writer.add(one_row(1, step))
        episode = writer.episode_id()
        writer.flush()
        page.goto(f"/#/train/episodes/{episode}?step=10")
        expect_step(page, 10)
        data.delete_episode(episode)
        page.keyboard.press("End")
        expect(page.get_by_text("This episode has been erased.")).to_be_visible()
    expect(page.locator("main canvas, main input")).to_have_count(0)
    replies = []
    page.on("response", lambda reply: replies.append(reply))
    for _ in range(2):
        page.wait_for_event("response")
    assert {(reply.status, "/status?" in reply.url) for reply in replies} == {(200, True)}


def test_a_dataset_that_is_made_again_with_the_same_counts_is_shown_anew(page, client):
    def remake(number):
        if number > 1:
            client.delete_dataset("train")
        client.dataset("train").add_episode(
            rows(number, 5) | {"reward": np.eye(5)[1] * number}, id="e"
        )

    remake(1)
    page.goto("/#/train/episodes/e?step=3")
    expect_step(page, 3)
    remake(2)
    expect(page.get_by_text("deleted and made again")).to_be_visible()
    expect(readout(page, "episode")).to_have_text("2")
    expect_step(page, 3, 2)
    for number, address in ((3, "/#/train"), (4, "/#/")):
        page.goto(address)
        expect(page.get_by_role("img", name=f"from {number - 1} to {number - 1}")).to_be_visible()
        remake(number)
        expect(page.get_by_role("img", name=f"Score of 1 episode, from {number}")).to_be_visible()
    page.goto("/#/train/episodes")
    expect(page.get_by_role("rowheader")).to_have_text(["e"])
    client.delete_dataset("train")
    expect(page.get_by_text("This dataset has been deleted.")).to_be_visible()


def test_a_field_that_appears_later_gets_its_chart(page, data):
    with data.writer() as writer:
        for step in range(4):
            writer.add({"obs": float(step)})
        writer.flush()
        page.goto(f"/#/train/episodes/{writer.episode_id()}")
        expect(readout(page, "obs")).to_have_text("3")
        writer.add({"obs": 4.0, "log_late": 7.0})
        expect(readout(page, "log_late")).to_have_text("7")


@pytest.fixture
def own(tmp_path):
    """A server that the test may stop, with three episodes."""
    with Server(tmp_path) as server:
        with connect(server.url) as client:
            for number in range(3):
                client.dataset("train").add_episode(rows(number, 5), id=f"e{number}")
        yield server
        server.process.send_signal(signal.SIGCONT)


def test_a_hung_server_is_named_on_every_page_and_the_figures_are_marked_old(own, page):
    table, blank = page.context.new_page(), page.context.new_page()
    page.goto(own.url + "/#/train")
    table.goto(own.url + "/#/train/episodes")
    blank.goto(own.url + "/#/")
    writing = page.locator(".figure", has_text="Writing").locator(".value")
    expect(writing).to_have_text("0")
    expect(table.get_by_role("rowheader")).to_have_count(3)
    expect(blank.get_by_role("link", name="Batch")).to_be_visible()

    own.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, own.process.pid, os.WSTOPPED)
    table.get_by_label("Id contains").fill("e1")
    blank.get_by_role("link", name="Batch").click()
    for tab in (page, table, blank):
        expect(tab.get_by_role("alert")).to_contain_text("No answer from the server since")
    expect(writing).to_have_text("…")
    expect(page.locator(".notices")).to_contain_text("Who waits now is not known")
    expect(page.get_by_text("Nobody is waiting")).to_be_hidden()
    expect(table.get_by_role("rowheader")).to_have_count(0)
    expect(table.get_by_text("Loading…")).to_be_visible()

    own.process.send_signal(signal.SIGCONT)
    expect(page.get_by_text("Nobody is waiting")).to_be_visible()
    expect(table.get_by_role("rowheader")).to_have_text(["e1"])
    expect(blank.get_by_text("Sequence 0")).to_be_visible()
    for tab in (page, table, blank):
        expect(tab.get_by_role("alert")).to_have_count(0)


def test_the_banner_is_there_while_the_server_is_down_and_only_then(own, page):
    page.goto(own.url + "/#/train/episodes")
    page.get_by_role("link", name="e1").hover()
    for flags in ([], ["--token", "s3cret"]):
        own.kill()
        expect(page.get_by_role("alert")).to_contain_text("No answer from the server")
        own.flags = flags
        own.start()
        expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_label("Token").fill("s3cret")
    page.keyboard.press("Enter")
    expect(page.get_by_role("rowheader")).to_have_count(3)


def test_rows_stay_under_the_pointer_and_the_page_says_so(page, data):
    data.add_episode(rows(0, 3), id="old")
    page.goto("/#/train/episodes")
    page.get_by_role("link", name="old").hover()
    data.add_episode(rows(1, 3), id="new")
    expect(page.get_by_text("The list has changed")).to_be_visible()
    expect(page.get_by_role("rowheader")).to_have_text(["old"])
    page.mouse.move(0, 0)
    expect(page.get_by_role("rowheader")).to_have_text(["new", "old"])
