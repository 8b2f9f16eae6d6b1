"""Reads what the pages show."""

import contextlib
import re

import numpy as np
from playwright.sync_api import expect

from support.cells import rows


def noise(*shape):
    return np.random.default_rng(len(shape)).integers(0, 256, shape, np.uint8)


def settle(page):
    """Waits until nothing on the page is loading, for a page that has it all in sight."""
    expect(page.locator(".pane").first).to_be_attached()
    expect(page.locator(".pane[aria-busy=true]:visible")).to_have_count(0)


def pixels(canvases):
    """As [canvas, height, width, 4]."""
    drawn = canvases.evaluate_all(
        """all => all.map(canvas => {
            const { width, height } = canvas;
            const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
            return [height, Array.from(data).join()];
        })"""
    )
    return np.array([np.fromstring(text, int, sep=",").reshape(h, -1, 4) for h, text in drawn])


def screen(page, field):
    return page.locator(".screen").filter(has=page.get_by_text(field, exact=True))


def panels(page, field):
    """What the field's canvases show, as [panel, height, width, 3]."""
    expect(page.locator(".pane[data-step]")).to_have_attribute("aria-busy", "false")
    return pixels(screen(page, field).locator("canvas"))[..., :3]


def chart(page, field):
    return page.locator(".chart").filter(has=page.get_by_text(field, exact=True))


def readout(page, field):
    return chart(page, field).locator(".readout")


def go_to(page, step):
    expect(page.get_by_label("Go to step")).to_be_visible()
    page.keyboard.type(f"g{step}")
    page.keyboard.press("Enter")
    expect(page.locator(".pane[data-step]")).to_have_attribute("data-step", str(step))


def expect_step(page, step, episode=1):
    """For episodes made by `rows`."""
    expect(page.get_by_role("slider", name="Step")).to_have_value(str(step))
    expect(readout(page, "row")).to_have_text(str(step))
    assert np.array_equal(panels(page, "image"), rows(episode, step + 1, step)["image"])


def shown_steps(page):
    """The (episode, step) that each cell of a batch links to, or None."""
    links = page.locator("a.frame, a.cell").evaluate_all("all => all.map(a => a.hash)")
    found = [re.search(r"episodes/(.*)\?step=(\d+)", link) for link in links]
    return [match and (match[1], int(match[2])) for match in found]


def download(page, button, path):
    with page.expect_download() as started:
        page.get_by_role("button", name=button).click()
    started.value.save_as(path)
    return path


def expect_seen(page, episode):
    """Waits until the episode has been shown for long enough to be marked."""
    expect(page.get_by_role("heading", level=1)).to_have_text(episode)
    expect(page.get_by_role("button", name="Failure")).to_be_enabled()


def tags_of(data):
    return {episode.id: episode.tags for episode in data.episodes()}


@contextlib.contextmanager
def held_back(page, pattern):
    """A link so slow that no such request arrives before the block ends. Gives those requests."""
    routes, is_slow = [], True
    page.route(pattern, lambda route: routes.append(route) if is_slow else route.continue_())
    yield routes
    is_slow = False
    for route in routes:
        route.continue_()
