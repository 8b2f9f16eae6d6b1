"""The values, marks and pictures that are shown are those that were stored."""

import numpy as np
import pytest
from playwright.sync_api import expect

from support.server import run_cli

from .looking import chart, go_to, panels, pixels, readout, screen, settle


def test_values_are_read_with_all_their_digits(page, data):
    columns = {
        "single": np.array([1000.1, 1000.4, 0.99996], np.float32),
        "half": np.array([0.1, 6e-8, 65504], np.float16),
        "time": 1_790_000_000.25 + np.arange(3) / 1000,
        "count": 2**62 + np.arange(3),
        "unsigned": np.uint64(2**64 - 3) + np.arange(3, dtype=np.uint64),
    }
    data.add_episode(columns, id="e")
    page.goto("/#/train/episodes/e")
    settle(page)
    for step in range(3):
        go_to(page, step)
        for field, column in columns.items():
            text = readout(page, field).inner_text()
            assert column.dtype.type(text) == column[step]
            assert len(text) <= len(str(column[step])) + 1
    labels = chart(page, "time").locator(".rule").all_inner_texts()
    assert len(set(labels)) == len(labels) > 1


def test_an_element_is_found_by_its_name_read_and_charted(page, client):
    joints = np.random.default_rng(0).normal(size=(50, 376)).astype(np.float32)
    about = {"names": {"state": [f"joint {number}" for number in range(376)]}}
    client.dataset("train", about=about).add_episode({"state": joints}, id="e")
    page.goto("/#/train/episodes/e?step=40")
    page.get_by_text("Elements").click()
    page.get_by_label("Find an element of state").fill("Joint 17")
    entry = page.get_by_role("button", name="[17] joint 17 ")
    expect(entry).to_have_text(f"[17] joint 17 {joints[40, 17]!s}")
    entry.click()
    page.reload()
    expect(readout(page, "state")).to_have_text(f"[17] joint 17 {joints[40, 17]!s}")
    expect(chart(page, "state").locator("path.line")).to_have_count(1)


def marked(page, field, kind, start, stop):
    """The steps at the middle of the columns that have a mark, and a column's width in steps."""
    label = f"{field} from step {start:,} to {stop - 1:,}"
    plot = page.get_by_role("img", name=label)
    path = plot.locator(f"path.{kind}").get_attribute("d")
    places = np.array([float(part.split()[0]) for part in path.split("M")[1:]])
    return start + places * (stop - start) / 1000 - 0.5, 2.1 * (stop - start) / plot.locator(
        ".area"
    ).bounding_box()["width"]


@pytest.mark.parametrize(("value", "kind"), [(np.nan, "flaw"), (50, "spike")])
def test_each_single_nan_or_spike_is_marked_at_any_zoom(page, data, value, kind):
    random = np.random.default_rng(0)
    obs, steps = random.normal(size=(2000, 30)).astype(np.float32), 37 + 97 * np.arange(20)
    obs[steps, random.integers(30, size=20)] = value
    data.add_episode({"obs": obs}, id="e")
    for zoom, start in ((2000, 0), (500, 757), (8, 1003)):
        page.goto(f"/#/train/episodes/e?step=1007&zoom={zoom}")
        found, width = marked(page, "obs", kind, start, start + zoom)
        wanted = steps[(steps >= start) & (steps < start + zoom)]
        assert len(found) == len(wanted) > 0
        assert np.abs(found - wanted).max() <= width


def test_a_run_of_nan_in_one_of_many_elements_shows(page, data):
    obs = np.random.default_rng(0).normal(size=(200, 376)).astype(np.float32)
    obs[50:60, 3] = np.nan
    data.add_episode({"obs": obs}, id="e")
    page.goto("/#/train/episodes/e")
    assert marked(page, "obs", "flaw", 0, 200)[0].round().tolist() == list(range(50, 60))
    (heat,) = pixels(chart(page, "obs").locator("canvas"))
    bands, columns = (heat == (255, 0, 255, 255)).all(-1).nonzero()
    assert (set(bands), columns.tolist()) == ({len(heat) - 1}, list(range(50, 60)))


def test_depth_and_masks_show_their_detail_in_a_range_that_stays(page, data):
    ramp = 800 + np.arange(384).reshape(16, 24)
    depth = np.stack([ramp] * 40).astype(np.uint16)
    depth[:, 5, 5:8], depth[:, 6, 5:9], depth[37] = 65_535, 0, 5000
    mask = np.broadcast_to((ramp % 4).astype(np.uint8), depth.shape)
    data.add_episode({"depth": depth, "mask": mask}, id="e")
    page.goto("/#/train/episodes/e")
    first = panels(page, "depth")[0, ..., 0]
    assert np.abs(first - ((depth[0] - 800.0) * 255 / 383).clip(0, 255)).max() <= 0.5
    assert np.array_equal(panels(page, "mask")[0, ..., 0], 85 * mask[0])
    go_to(page, 37)
    expect(screen(page, "depth")).to_contain_text("800 to 1183 · 100% out of range")
    go_to(page, 0)
    assert np.array_equal(panels(page, "depth")[0, ..., 0], first)

    screen(page, "depth").get_by_text("Range", exact=True).click()
    screen(page, "depth").get_by_label("Value shown as white").press("ControlOrMeta+a")
    page.keyboard.type("885")
    page.keyboard.press("Enter")
    expect(screen(page, "depth")).to_contain_text("800 to 885")
    assert panels(page, "depth")[0, 0, :3, 0].tolist() == [0, 3, 6]

    page.get_by_role("img", name="depth").click()
    page.get_by_role("button", name="Zoom out").last.click()
    picture = page.get_by_role("img", name="Full size")
    side = picture.bounding_box()["width"] / 24
    picture.click(position={"x": 6.5 * side, "y": 5.5 * side})
    expect(page.get_by_role("dialog")).to_contain_text("y 5, x 6: 65535")
    page.get_by_label("y", exact=True).press("ControlOrMeta+a")
    page.keyboard.type("1")
    expect(page.get_by_role("dialog")).to_contain_text("y 1, x 6: 830")


def test_a_large_frame_is_averaged_down_to_the_size_shown(page, data):
    stripes = np.zeros((2, 1081, 1921), np.float32)
    stripes[..., ::2], stripes[:, 500, 1000] = 1, np.nan
    data.add_episode({"image": stripes}, id="e")
    page.goto("/#/train/episodes/e")
    (shown,) = panels(page, "image")
    width = page.get_by_role("img", name="image").bounding_box()["width"]
    assert 0.75 < shown.shape[1] / width < 1.5
    grey = shown[:, :-1][shown[:, :-1, 0] == shown[:, :-1, 1]]
    assert 100 < grey.min() <= grey.max() < 155
    assert (shown == (255, 0, 255)).all(-1).sum() == 1


def test_a_mutable_field_is_unset_until_it_is_set_and_priorities_get_a_chart(page, client):
    data = client.dataset("train", fields={"value": {"dtype": "float32", "mutable": True}})
    data.add_episode({"obs": np.arange(6.0)}, id="e")
    step = next(data.episodes()).step_id + 2
    page.goto("/#/train/episodes/e?step=2")
    expect(readout(page, "value")).to_have_text("unset")
    expect(chart(page, "value")).to_contain_text("grey: no value")
    data.update([step], fields={"value": [0.0]})
    expect(readout(page, "value")).to_have_text("0")
    data.update([step], priority=2.5)
    expect(readout(page, "sample/priority")).to_have_text("2.5")
    page.keyboard.press("ArrowRight")
    expect(readout(page, "value")).to_have_text("unset")
    expect(readout(page, "sample/priority")).to_have_text("1")


def test_a_score_is_filtered_as_it_is_shown(page, data):
    for number, rewards in enumerate([[0, 5, -0.9], [0, 3, -0.9], [0, 2.1, 0], [0, 2.099, 0]]):
        data.add_episode({"reward": np.array(rewards, np.float32)}, id=f"e{number}")
    assert next(data.episodes()).score != 4.1
    page.goto("/#/train/episodes?sort=score")
    scores = page.locator("tbody td:nth-child(3)")
    expect(scores).to_have_text(["4.1", "2.1", "2.1", "2.099"])
    page.get_by_label("Score from").fill("2.1")
    expect(scores).to_have_text(["4.1", "2.1", "2.1"])
    page.get_by_label("Score to").fill("2.1")
    expect(scores).to_have_text(["2.1", "2.1"])


def test_the_recorded_crafter_scores_are_filtered_as_they_are_shown(page, server, reference):
    source = reference / "recordings" / "crafter"
    assert run_cli("import", source, "--store", server.url, "--dataset", "train").returncode == 0
    for low, count in ((4.1, 1), (2.1, 16)):
        page.goto(f"/#/train/episodes?min_score={low}")
        expect(page.get_by_role("rowheader")).to_have_count(count)


def test_each_badge_finds_its_episodes(page, data):
    data.add_episode({"obs": [0.0]}, id="it", tags={"eps": 1.0, "lr": 1e-5, "seed": 2**62 + 1})
    data.add_episode({"obs": [0.0]}, id="other", tags={"eps": 0.5, "lr": 1e-4, "seed": 2**62})
    for badge in ("eps=1.0", "lr=1e-05", f"seed={2**62 + 1}"):
        page.goto("/#/train/episodes")
        page.get_by_role("link", name=badge).click()
        expect(page.get_by_role("rowheader")).to_have_text(["it"])
