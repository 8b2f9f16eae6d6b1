"""Each kind of field and each filter of a view, on the pages."""

import json
from urllib.parse import urlencode

import numpy as np
from playwright.sync_api import expect

from support.cells import rows

from .looking import chart, go_to, panels, pixels, readout, screen, settle, shown_steps


def test_what_a_row_lacks_is_shown_as_absent_and_never_as_zero(page, client):
    data = client.dataset("train", fields={"force": {"dtype": "float32", "optional": True}})
    given = rows(1, 4) | {"action": np.arange(1.0, 5)}
    data.add_episode(given, id="e", aligned="from")
    page.goto("/#/train/episodes/e")
    expect(readout(page, "force")).to_have_text("absent")
    expect(chart(page, "force")).to_contain_text("grey: no value")
    go_to(page, 4)
    expect(readout(page, "action")).to_have_text("4")
    expect(readout(page, "obs")).to_have_text("absent")
    expect(screen(page, "image")).to_contain_text("absent")
    assert not pixels(screen(page, "image").locator("canvas")).any()

    page.goto("/#/train/episodes")
    expect(page.locator("tbody canvas")).to_have_attribute("width", "20")
    assert np.array_equal(pixels(page.locator("tbody canvas"))[0, ..., :3], given["image"][-1])
    page.goto("/#/train/batch?size=1&length=2&field=force")
    expect(page.locator(".cell-values")).to_contain_text("absent")


def test_video_shows_the_pixels_that_a_learner_gets(page, client):
    data = client.dataset("train", fields={"image": {"codec": "video"}})
    data.add_episode(rows(1, 20, image=(32, 32, 3)), id="e")
    page.goto("/#/train/episodes/e?step=13")
    assert np.array_equal(panels(page, "image")[0], data.episode("e")["image"][13])
    page.goto("/#/train/batch?size=1&length=12&seed=1")
    expect(page.locator("a.frame")).to_have_count(12)
    settle(page)
    shown = pixels(page.locator(".frame canvas"))[..., :3]
    assert np.array_equal(shown, data.sample(1, 12, seed=1)["image"][0])


def test_the_table_and_the_batch_page_take_a_views_filters(page, data):
    for number in range(12):
        tags = {"task": ["pick up", "push", 3][number % 3], "a<b": True} if number else None
        helped = (np.arange(4 + number % 2) == 2) & (number > 7)
        data.add_episode(rows(number, len(helped)) | {"helped": helped}, id=f"e{number}", tags=tags)
    for view, typed in (
        ({"tags": {"task": ["pick up", 3]}, "min_length": 5}, {}),
        ({"tags": {"task": ["pick up", 3]}}, {"tags": "a<b, task=pick up|3"}),
        ({"episodes": ["e1", "e9", "e10"], "where": "helped"}, {"episodes": "e1, e9,e10"}),
        ({"split": "valid", "valid_fraction": 0.6, "balance": "task", "ended": True}, {}),
    ):
        query = {k: v if isinstance(v, str) else json.dumps(v) for k, v in view.items()}
        query, part = urlencode(query | typed), data.view(**view)
        ids = [episode.id for episode in part.episodes()]
        assert 1 < len(ids) < 11
        page.goto(f"/#/train/episodes?order=asc&{query}")
        expect(page.get_by_role("rowheader")).to_have_text(ids)
        page.goto(f"/#/train/batch?size=3&length=2&seed=1&{query}")
        expect(page.locator("a.frame")).to_have_count(6)
        batch = part.sample(3, 2, seed=1)
        cells = zip(batch["episode"].flat, batch["row"].flat, strict=True)
        assert shown_steps(page) == [(f"e{episode}", row) for episode, row in cells]

    page.goto("/#/train/episodes?tag=task=push|3&where=helped&episodes=e8,e9")
    page.get_by_role("button", name="Delete these").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        "tag “task=3” or “task=push”, are among “e8” and “e9” and have a step with “helped” true."
    )
    page.get_by_role("button", name="Erase 1 episode").click()
    expect(page.get_by_text("Erased 1 episode.")).to_be_visible()
    page.get_by_label("Tags").fill("score > 3")
    expect(page.get_by_role("alert")).to_contain_text("compares or negates")
