"""The page of one episode, in a browser."""

import re
from urllib.parse import parse_qs, urlsplit

import numpy as np
import PIL.Image
import PIL.ImageSequence
from playwright.sync_api import expect

from support.cells import assert_episode, rows


def noise(*shape):
    return np.random.default_rng(len(shape)).integers(0, 256, shape, np.uint8)


def panels(page, field):
    """What the field's canvases show, as [panel, height, width, 3]."""
    screen = page.locator(".screen").filter(has=page.get_by_text(field, exact=True))
    expect(screen.locator(".panels")).to_have_attribute("aria-busy", "false")
    drawn = screen.locator("canvas").evaluate_all(
        """all => all.map(canvas => {
            const { width, height } = canvas;
            return [height, [...canvas.getContext("2d").getImageData(0, 0, width, height).data]];
        })"""
    )
    return np.array([np.reshape(data, (height, -1, 4))[..., :3] for height, data in drawn])


def readout(page, field):
    chart = page.locator(".chart").filter(has=page.get_by_text(field, exact=True))
    return chart.locator(".readout")


def expect_step(page, step):
    """For episodes made by `rows`."""
    expect(page.get_by_role("slider", name="Step")).to_have_value(str(step))
    expect(readout(page, "row")).to_have_text(f"{step:,}")
    assert np.array_equal(panels(page, "image"), rows(1, step + 1, step)["image"])


def test_every_layout_of_picture_is_drawn_exactly(page, data):
    colour, grey = noise(3, 10, 12, 3), noise(4, 10, 12)
    as_grey = np.repeat(grey[..., None], 3, -1)
    depth = np.zeros((16, 16), np.float16)
    depth[0, :4] = 5, 1, np.nan, np.inf
    shown_depth = np.zeros((1, 16, 16, 3))
    shown_depth[0, 0, :4] = [255] * 3, [51] * 3, (255, 0, 255), (255, 0, 255)
    cases = {
        "last": (colour[0], colour[:1]),
        "first": (colour[0].transpose(2, 0, 1), colour[:1]),
        "grey": (grey[0], as_grey[:1]),
        "one channel": (grey[0, ..., None], as_grey[:1]),
        "grey stack, first": (grey, as_grey),
        "grey stack, last": (grey.transpose(1, 2, 0), as_grey),
        "stack": (colour[:2], colour[:2]),
        "three, last": (colour, colour),
        "three, first": (colour.transpose(0, 3, 1, 2), colour),
        "nine channels": (colour.transpose(0, 3, 1, 2).reshape(9, 10, 12), colour),
        "unit floats": (colour[0] / 255, colour[:1]),
        "centred floats": (colour[0] / np.float32(255) - 0.5, colour[:1]),
        "depth": (depth, shown_depth),
    }
    data.add_episode({k: np.stack([np.zeros_like(v), v]) for k, (v, _) in cases.items()}, id="e")
    page.goto("/#/train/episodes/e?step=1")
    for field, (_, expected) in cases.items():
        assert np.array_equal(panels(page, field), expected), field
    page.get_by_label("Split channels").first.check()
    assert np.array_equal(panels(page, "last")[..., 0], colour[0].transpose(2, 0, 1))


def test_keys_scrubber_charts_and_url_share_one_step(page, data):
    data.add_episode(rows(1, 40), id="e")
    page.goto("/#/train/episodes/e?step=7")
    expect_step(page, 7)
    for key, step in (("ArrowRight", 8), ("Shift+ArrowRight", 18), ("End", 39), ("Home", 0)):
        page.keyboard.press(key)
        expect_step(page, step)
    area = page.get_by_role("img", name="reward from step 0 to 39").locator(".area")
    area.click(position={"x": area.bounding_box()["width"] * 30.5 / 40, "y": 5})
    expect_step(page, 30)
    expect(page).to_have_url(re.compile(r"/e\?step=30$"))
    page.get_by_role("slider").fill("35")
    page.keyboard.press("Space")
    expect_step(page, 39)
    expect(page.get_by_role("button", name="Play")).to_be_visible()


def test_charts_read_classes_and_numbers_that_are_not_finite(page, data):
    wide = np.ones((3, 20), np.float32)
    wide[1, :2] = np.nan, -2
    columns = {
        "reward": np.array([0, np.inf, 1]),
        "action/one-hot": np.eye(5, dtype=np.float32)[[0, 3, 1]],
        "action/index": np.array([0, 2, 1]),
        "wide": wide,
        "lost": np.full(3, np.nan),
        "huge": np.array([-1.7e308, 1.7e308, 0]),
    }
    data.add_episode(columns, id="e")
    page.goto("/#/train/episodes/e?step=1")
    texts = ["∞", "class 3", "class 2", "-2 to 1, not all finite", "NaN", "1.70e+308"]
    for field, text in zip(columns, texts, strict=True):
        expect(readout(page, field)).to_have_text(text)
    expect(page.locator(".flaw")).to_have_count(2)
    expect(page.locator(".facts")).to_contain_text("score ∞")


def test_a_long_trimmed_episode_is_loaded_in_windows(page, client):
    client.dataset("train", max_steps=19_000).add_episode(rows(1, 20_001), id="e")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto("/#/train/episodes/e?step=5")
    expect_step(page, 1000)
    expect(page.get_by_text("trimmed")).to_be_visible()
    page.get_by_role("slider").fill("15000")
    expect_step(page, 15_000)
    expect(page.get_by_text("The charts show steps 14,000 to 15,999")).to_be_visible()
    reads = [parse_qs(urlsplit(url).query) for url in urls if "/rows?" in url]
    sizes = [int(read["stop"][0]) - int(read.get("start", [1000])[0]) for read in reads]
    assert max(sizes) <= 1024
    assert sum(read["fields"] == ["image"] for read in reads) == 2


def test_a_running_episode_is_followed_as_it_grows_and_is_trimmed(page, client):
    data = client.dataset("train", max_steps=10)

    def write(start, stop):
        for step in range(start, stop):
            writer.add({name: column[0] for name, column in rows(1, step + 1, step).items()})
        writer.flush()

    with data.writer() as writer:
        write(0, 4)
        episode = next(data.episodes()).id
        page.goto(f"/#/train/episodes/{episode}")
        expect_step(page, 3)
        write(4, 30)
        expect_step(page, 29)
        page.keyboard.press("ArrowLeft")
        write(30, 33)
        expect(page.get_by_text("Step 28 of 32")).to_be_visible()
        page.get_by_role("button", name="Follow live").click()
        expect_step(page, 32)
        data.delete_episode(episode)
        expect(page.get_by_role("alert")).to_contain_text("it has been erased")


def download(page, button, path):
    with page.expect_download() as started:
        page.get_by_role("button", name=button).click()
    started.value.save_as(path)
    return path


def gif_frames(path):
    with PIL.Image.open(path) as gif:
        return np.array([frame.convert("RGB") for frame in PIL.ImageSequence.Iterator(gif)], int)


def test_the_downloads_hold_the_episode(page, client, data, tmp_path):
    data.add_episode(rows(1, 6), id="e")
    page.goto("/#/train/episodes/e")
    with np.load(download(page, "Download .npz", tmp_path / "e.npz")) as arrays:
        assert_episode(dict(arrays), 1, 6)

    # Noise fills the GIF's table of codes. The second frame has too many colours to be exact.
    frames = np.stack([noise(128, 128, 1).repeat(3, -1), noise(128, 128, 3)])
    client.dataset("noise").add_episode({"left": frames, "right": frames[:, ::-1]}, id="e")
    page.goto("/#/noise/episodes/e")
    expect(page.get_by_role("img", name="right")).to_be_visible()
    shown = gif_frames(download(page, "Download GIF", tmp_path / "e.gif"))
    expected = np.concatenate([frames, frames[:, ::-1]], 2).repeat(2, 1).repeat(2, 2)
    assert np.array_equal(shown[0], expected[0])
    assert np.abs(shown[1] - expected[1]).mean() < 16
