"""Reviewing episodes while writers go on, on a slow link, and on a small screen."""

import re
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

from replaysvc_client import connect
from support.cells import one_row, rows
from support.faults import PLANTED, plant
from support.server import Server

from .looking import expect_seen, expect_step, held_back, tags_of


def add(data, *tags):
    for number, own in enumerate(tags):
        data.add_episode(rows(number, 3), id=f"e{number}", tags=own)


@pytest.fixture
def grow(data):
    """Adds a row to a running episode, and gives that episode's id."""
    with data.writer() as writer:
        steps = iter(range(10_000))

        def one_more(**more):
            writer.add(one_row(1, next(steps)) | more)
            writer.flush()
            return writer.episode_id()

        yield one_more


@pytest.mark.parametrize("how", ["keyboard", pytest.param("pointer", marks=pytest.mark.thorough)])
def test_a_row_of_a_running_episode_keeps_the_focus_and_a_click(page, grow, how):
    episode = grow()
    page.goto("/#/train/episodes")
    row = page.get_by_role("link", name=episode)
    if how == "keyboard":
        page.get_by_role("button", name="Started").focus()
        page.keyboard.press("Tab")
    else:
        row.hover()
        page.mouse.down()
    grow()
    expect(page.get_by_role("cell").first).to_have_text("1")
    page.keyboard.press("Enter") if how == "keyboard" else page.mouse.up()
    expect(page.get_by_role("heading", level=1)).to_have_text(episode)


def test_a_second_press_marks_no_unseen_episode_and_a_mark_can_be_undone(page, data):
    add(data, None, {"success": 1, "seed": 3}, None)
    page.goto("/#/train/episodes/e2")
    expect_seen(page, "e2")
    # The page's own timers keep their order, however busy the machine is.
    page.evaluate(
        """async () => {
            const key = { key: "f", bubbles: true };
            const press = () => document.body.dispatchEvent(new KeyboardEvent("keydown", key));
            press();
            await new Promise((later) => setTimeout(later, 350));
            press();
        }"""
    )
    expect_seen(page, "e1")
    before = {"e0": [], "e1": {"success": 1, "seed": 3}, "e2": {"success": False}}
    assert tags_of(data) == before

    with held_back(page, "**/tags"):
        page.keyboard.press("s")
        expect(page.get_by_text("Waiting for the server")).to_be_visible()
        page.keyboard.press("f")
    expect(page.get_by_text("Marked e1 as a success.")).to_be_visible()
    expect(page.get_by_role("heading", level=1)).to_have_text("e0")
    assert tags_of(data)["e1"]["success"] is True
    for episode in ("e1", "e2"):
        page.keyboard.press("u")
        expect(page.get_by_role("heading", level=1)).to_have_text(episode)
    assert repr(tags_of(data)) == repr(before | {"e1": {"seed": 3, "success": 1}, "e2": []})


def test_deleting_is_off_while_the_list_is_not_the_filters_and_asks_once(page, data):
    add(data, ["bad"], ["good"])
    page.goto("/#/train/episodes?tag=bad")
    button = page.get_by_role("button", name="Delete these", include_hidden=True)
    expect(button).to_be_enabled()
    with held_back(page, "**/episodes?*"):
        page.get_by_label("Tags").fill(" ")
        expect(button).to_be_disabled()
        button.dispatch_event("click")
    expect(page.get_by_role("rowheader")).to_have_count(2)
    expect(button).to_be_hidden()
    expect(page.get_by_role("dialog")).to_have_count(0)

    page.get_by_label("Tags").fill("bad")
    page.get_by_label("Score from").fill("-1")
    page.get_by_role("combobox", name="State").select_option("ended")
    expect(button).to_be_enabled()
    with held_back(page, "**/episodes?*limit=1"):
        button.dblclick()
    words = "the episodes that have the tag “bad”, score at least -1 and have ended."
    expect(page.locator("dialog")).to_contain_text(words)
    page.get_by_role("button", name="Erase 1 episode").click()
    expect(page.get_by_text("Erased 1 episode.")).to_be_visible()
    expect(page.locator("dialog")).to_have_count(0)
    assert list(tags_of(data)) == ["e1"]


def test_a_mark_that_was_not_saved_is_named_on_every_page_until_it_is(page, tmp_path):
    with Server(tmp_path) as server, connect(server.url) as client:
        add(data := client.dataset("train"), None, None)
        page.goto(server.url + "/#/train/episodes/e1")
        expect_seen(page, "e1")
        server.kill()
        page.keyboard.press("f")
        unsaved = page.get_by_text("Not saved: e1 as a failure.")
        expect(unsaved).to_be_visible()
        server.start()
        page.keyboard.press("j")
        expect(page.get_by_role("heading", level=1)).to_have_text("e0")
        expect(page.get_by_role("alert")).to_contain_text("Not saved")
        page.get_by_role("button", name="Save again").click()
        page.get_by_role("link", name="episodes").click()
        expect(page.get_by_role("link", name="success=false")).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)
        assert tags_of(data) == {"e0": [], "e1": {"success": False}}


def test_a_review_keeps_its_list_by_the_breadcrumb_and_past_an_erased_episode(page, data):
    add(data, ["new"], ["new"], ["old"], ["new"], ["new"])
    page.goto("/#/train/episodes?tag=new&sort=time&order=asc")
    page.get_by_role("link", name="e1").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("e1")
    data.delete_episode("e1")
    expect(page.get_by_text("This episode has been erased.")).to_be_visible()
    page.keyboard.press("j")
    expect(page.get_by_role("heading", level=1)).to_have_text("e3")
    page.get_by_role("link", name="episodes").click()
    expect(page.get_by_role("rowheader")).to_have_text(["e0", "e3", "e4"])

    page.goto("/#/train/episodes/e1?tag=new")
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("e4")


def test_tags_are_found_as_people_type_them(page, data):
    task = {"task": "pick up, then drop"}
    add(data, ["a", "success=true"], {"a": True, "success": False}, ["success"], task | {"a": 1})
    page.goto("/#/train/episodes?order=asc")
    for typed, ids in (
        ("a success", ["e0"]),
        ("success ", ["e0", "e2"]),
        (" a, success = false,", ["e1"]),
        ("task=pick up, then drop ", ["e3"]),
        (",", []),
    ):
        page.get_by_label("Tags").fill(typed)
        expect(page.get_by_role("rowheader")).to_have_text(ids)
    expect(page.get_by_text("No episode matches.")).to_be_visible()


def test_a_followed_episode_stays_at_its_end_when_that_brings_a_new_field(page, grow):
    (episode,) = {grow() for _ in range(5)}
    page.goto(f"/#/train/episodes/{episode}")
    expect_step(page, 4)
    grow(is_last=True)
    expect(page.get_by_text("is_last", exact=True)).to_be_visible()
    expect_step(page, 5)
    expect(page).to_have_url(re.compile("step=5$"))


def test_the_search_names_each_nan_by_field_and_element(page, data):
    obs, torque = np.zeros((9, 376), np.float32), np.zeros(9, np.float32)
    obs[0, 5], obs[4, 301], obs[7, :6], torque[7] = np.nan, np.nan, np.nan, -np.inf
    data.add_episode({"obs": obs, "torque": torque}, id="e")
    page.goto("/#/train/episodes/e")
    several = ", ".join(f"obs[{at}] is NaN" for at in range(4))
    for step, words in (
        (0, "obs[5] is NaN"),
        (4, "obs[301] is NaN"),
        (7, f"{several}, and 2 more; torque is -∞"),
        (7, "No NaN or infinity after this step"),
    ):
        page.get_by_role("button", name="Next NaN").click()
        expect(page.locator(".tools").get_by_role("status")).to_have_text(words)
        expect(page.get_by_label("Go to step")).to_have_value(str(step))


def test_depth_is_fitted_without_its_holes_and_a_range_that_is_set_is_kept(page, data):
    random = np.random.default_rng(0)
    depth = random.integers(500, 1070, (60, 96, 96)).astype(np.uint16)
    depth[random.random(depth.shape) < 0.02] = 0
    depth[37, 5, 5], depth[22, 7, 1] = 496, 1078
    for id in "ab":
        data.add_episode({"depth": depth}, id=id)
    page.goto("/#/train/episodes/b")
    caption = page.locator("figcaption")
    expect(caption).to_contain_text("496 to 1078")
    page.get_by_text("Range", exact=True).click()
    page.get_by_label("Value shown as black").fill("600")
    page.keyboard.press("Enter")
    expect(caption).to_contain_text("600 to 1078")
    page.reload()
    expect(caption).to_contain_text("600 to 1078")
    page.keyboard.press("j")
    expect(page.get_by_role("heading", level=1)).to_have_text("a")
    expect(caption).to_contain_text("600 to 1078")
    page.get_by_text("Range", exact=True).click()
    page.get_by_role("button", name="Fit").click()
    expect(caption).to_contain_text("496 to 1078")


def test_on_a_phone_the_table_and_its_dialog_are_all_in_view(page, data):
    tag = "checkpoint=" + "x" * 200
    data.add_episode(rows(0, 3), id="9f" * 24, tags=[tag, "success", "seed=12"])
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(f"/#/train/episodes?tag={tag}")
    expect(page.locator(".tag")).to_have_count(3)
    outside = """all => all.filter(element => {
        const { left, right } = element.getBoundingClientRect();
        return left < 0 || right > 390 || element.scrollWidth > element.clientWidth + 1;
    }).map(element => element.outerHTML)"""
    assert page.locator("html, .scroll, .badge, td, button").evaluate_all(outside) == []
    page.get_by_role("button", name="Delete these").click()
    expect(page.get_by_role("button", name="Erase 1 episode")).to_be_in_viewport(ratio=1)
    assert page.locator("dialog, dialog *").evaluate_all(outside) == []


def test_problems_are_listed_lead_to_their_steps_and_are_tagged_and_deleted(page, data):
    plant(data)
    page.goto("/#/train")
    expect(page.locator(".findings .code")).to_have_text(list(PLANTED)[::-1])
    page.get_by_role("link", name="Step 10: image froze for 25 frames").click()
    expect(page.get_by_role("button", name="Step 10: image froze")).to_be_visible()
    expect(page.get_by_label("Go to step")).to_have_value("10")
    page.keyboard.press("j")
    page.get_by_role("button", name="Step 12: image is black").click()
    expect(page.get_by_label("Go to step")).to_have_value("12")

    page.get_by_role("link", name="episodes").click()
    expect(page.get_by_role("rowheader")).to_have_count(len(PLANTED))
    page.get_by_role("button", name="Tag these").click()
    page.get_by_label("The tag to add").fill("suspect")
    page.keyboard.press("Enter")
    expect(page.get_by_text(f"Tagged {len(PLANTED)} episodes.")).to_be_visible()
    assert [episode.id for episode in data.episodes(tags="suspect")] == list(PLANTED)

    page.get_by_label("Problem").select_option("nan")
    expect(page.get_by_role("rowheader")).to_have_text(["infinite", "nan"])
    page.get_by_role("button", name="Delete these").click()
    expect(page.get_by_role("dialog")).to_contain_text("that have NaN or infinity")
    page.get_by_role("button", name="Erase 2 episodes").click()
    expect(page.get_by_text("Erased 2 episodes.")).to_be_visible()
    assert len(tags_of(data)) == 12 + len(PLANTED) - 2


def test_an_episode_that_turns_into_an_outlier_after_the_count_is_not_deleted(server, data):
    for number, length in enumerate([60] * 4 + [3] + [400] * 3):
        data.add_episode({"x": np.arange(length) % 7}, id=f"e{number}")
    path = "/viewer/api/datasets/train/episodes?problem=length"
    page = server.request("GET", path).json()
    assert [episode["id"] for episode in page["episodes"]] == ["e4"]
    for id in ("e4", "e5", "e6"):
        data.delete_episode(id)
    assert [problem.episode for problem in data.problems()] == ["e7"]
    assert server.request("DELETE", f"{path}&{urlencode(page['counted'], True)}").status == 409
    assert "e7" in tags_of(data)
