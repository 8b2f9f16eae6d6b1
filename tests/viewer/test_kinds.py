"""Each kind of field and each filter of a view, on the pages."""

import numpy as np
from playwright.sync_api import expect

from support.cells import rows

from .looking import chart, go_to, panels, pixels, readout, screen, settle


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
