"""The page of one episode, in a browser."""

import re

import numpy as np
import PIL.Image
import PIL.ImageSequence
from playwright.sync_api import expect

from support.cameras import frames as camera
from support.cells import assert_episode, rows
from support.server import run_cli

from .looking import download, expect_step, go_to, noise, panels, readout, screen, settle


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
    screen(page, "last").get_by_text("Range").click()
    screen(page, "last").get_by_label("Split channels").check()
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
    texts = ["∞", "class 3", "2", "-2 to 1, not all finite", "NaN", "1.7e+308"]
    for field, text in zip(columns, texts, strict=True):
        expect(readout(page, field)).to_have_text(text)
    expect(page.locator(".flaw")).to_have_count(3)
    expect(page.locator(".facts")).to_contain_text("score ∞")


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
        expect(page.get_by_text("of 32")).to_be_visible()
        expect_step(page, 28)
        page.get_by_role("button", name="Follow live").click()
        expect_step(page, 32)
        page.keyboard.press("Space")
        expect(page.get_by_role("button", name="Play")).to_be_visible()
        write(33, 35)
        expect(page.get_by_text("of 34")).to_be_visible()
        expect_step(page, 32)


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
    settle(page)
    shown = gif_frames(download(page, "Download GIF", tmp_path / "e.gif"))
    expected = np.concatenate([frames, frames[:, ::-1]], 2).repeat(2, 1).repeat(2, 2)
    assert np.array_equal(shown[0], expected[0])
    assert np.abs(shown[1] - expected[1]).mean() < 16


def test_a_long_episode_is_seen_whole_searched_and_zoomed(page, data):
    reward, obs = np.zeros(20_000, np.float32), np.zeros((20_000, 2), np.float32)
    reward[[7000, 19_000]], obs[12_345, 1] = 0.5, np.nan
    data.add_episode({"reward": reward, "obs": obs}, id="e")
    page.goto("/#/train/episodes/e")
    expect(page.get_by_role("img", name="obs from step 0 to 19,999")).to_be_visible()
    number = page.get_by_label("Go to step")
    for key, step in (("r", 7000), ("n", 12_345), ("r", 19_000), ("Shift+R", 7000)):
        page.keyboard.press(key)
        expect(number).to_have_value(str(step))
    page.keyboard.press("Shift+N")
    expect(page.get_by_text("No NaN or infinity before this step")).to_be_visible()
    page.get_by_role("button", name="Zoom in").click()
    expect(page.get_by_role("img", name="obs from step 4,500 to 9,499")).to_be_visible()
    go_to(page, 12_345)
    expect(readout(page, "obs")).to_have_text("0NaN")
    page.get_by_role("button", name="Whole episode").click()
    expect(page.get_by_role("img", name="obs from step 0 to 19,999")).to_be_visible()


def test_keys_work_after_a_click_on_the_speed_menu_or_a_download(page, data, tmp_path):
    data.add_episode(rows(1, 4), id="e")
    page.goto("/#/train/episodes/e")
    page.get_by_label("Speed").click()
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowRight")
    expect_step(page, 1)
    expect(page.get_by_label("Speed")).to_have_value("15")
    download(page, "Download .npz", tmp_path / "e.npz")
    page.keyboard.press("Space")
    expect_step(page, 3)


def test_a_trimmed_episodes_npz_records_its_first_row(page, client, server, tmp_path):
    client.dataset("train", max_steps=10).add_episode(rows(1, 30), id="e")
    page.goto("/#/train/episodes/e")
    with np.load(download(page, "Download .npz", tmp_path / "e.npz")) as arrays:
        assert arrays["sample/first_row"] == arrays["row"][0] == 19
    imported = run_cli("import", tmp_path / "e.npz", "--store", server.url, "--dataset", "again")
    assert (imported.returncode, client.dataset("again").info().rows) == (0, 11)


def test_a_gif_of_depth_is_what_the_screen_shows(page, client, tmp_path):
    depth = (
        800 + np.arange(48 * 64).reshape(48, 64) // 12 + 4 * np.arange(31)[:, None, None]
    ).astype(np.uint16)
    depth[:, 0, 0] = 65_535
    client.dataset("train").add_episode({"depth": depth, "top": noise(31, 48, 64, 3)}, id="e")
    page.goto("/#/train/episodes/e")
    first = panels(page, "depth")[0]
    saved = gif_frames(download(page, "Download GIF", tmp_path / "e.gif"))[:, ::5, :320:5]
    go_to(page, 30)
    assert len(saved) == 31
    assert (saved == saved[..., :1]).all()
    assert np.abs(saved[[0, 30]] - [first, panels(page, "depth")[0]]).max() <= 4

    client.dataset("train", max_steps=9, shrink=True)
    expect(page.get_by_text("trimmed")).to_be_visible()
    download(page, "Download GIF", tmp_path / "e.gif")
    expect(page.get_by_text("The GIF has 10 of the episode's 31 frames")).to_be_visible()


def test_a_robots_episode_has_its_text_jpeg_about_and_neighbours(page, client):
    data = client.dataset(
        "train", fields={"top": {"codec": "jpeg"}}, about={"fps": 20, "seed": 2**62 + 1}
    )
    with data.writer() as writer:
        for number in range(9):
            writer.add(
                {
                    "top": camera(1, first=number)[0],
                    "task": f"<b>stack</b> é{number}",
                    "is_first": number % 3 == 0,
                }
            )
    first, middle, last = (episode.id for episode in data.episodes())
    page.goto(f"/#/train/episodes/{middle}?step=1")
    expect(readout(page, "task")).to_have_text("<b>stack</b> é4")
    assert np.array_equal(panels(page, "top"), data.episode(middle, 1, 2)["top"])
    expect(page.get_by_label("Speed")).to_have_value("20")
    expect(page.locator(".facts")).to_contain_text(f"follows {first}followed by {last}")
    page.get_by_role("link", name=last).click()
    expect(readout(page, "task")).to_have_text("<b>stack</b> é6")
    page.goto("/#/train")
    expect(page.get_by_text(f'"seed": {2**62 + 1}')).to_be_visible()
