"""Each kind of field and each filter of a view, on the pages."""

import json
from urllib.parse import urlencode

import numpy as np
from playwright.sync_api import expect

from replaysvc.cli import main
from support.cells import rows

from .looking import chart, go_to, noise, panels, pixels, readout, screen, settle, shown_steps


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


KINDS = {
    "goal": {"dtype": "uint8", "shape": [16, 16, 3], "per": "episode"},
    "task": {"dtype": "float32", "shape": [6], "per": "episode"},
    "points": {"dtype": "float32", "shape": [None, 3]},
    "latent": {"dtype": "bfloat16", "shape": [2]},
}


def of_each_kind(number, length=30):
    points = [np.arange(3 * (row % 7), dtype="f4").reshape(-1, 3) for row in range(length)]
    shared = {"goal": noise(16, 16, 3) + number, "task": np.arange(6, dtype="f4") + number}
    return rows(number, length) | shared | {"points": points, "latent": [[0.1, 300]] * length}


def test_episode_fields_ragged_rows_bfloat16_and_derived_fields_are_shown(page, client):
    data, given = client.dataset("train", fields=KINDS), of_each_kind(1)
    given["points"][12][4, 1] = np.nan
    data.add_episode(given, id="e")
    page.goto("/#/train/episodes/e?step=3")
    assert np.array_equal(panels(page, "goal")[0], given["goal"])
    expect(screen(page, "goal")).to_contain_text("uint8 [16, 16, 3] · per episode")
    expect(readout(page, "task")).to_have_text("1 to 6")
    expect(chart(page, "task").locator(".plot")).to_have_count(0)
    expect(readout(page, "latent")).to_have_text("0.1300")
    expect(readout(page, "points")).to_have_text("length 30 to 8")
    expect(chart(page, "points").locator("path.flaw")).to_be_attached()
    chart(page, "points").get_by_text("Elements").click()
    entries = chart(page, "points").locator(".values > span")
    expect(entries).to_have_count(9)
    page.keyboard.press("n")
    expect(page.get_by_text("points[4, 1] is NaN")).to_be_visible()
    expect(entries.last).to_have_text("[4, 2] 14")
    go_to(page, 14)
    expect(readout(page, "points")).to_have_text("length 0")
    assert np.array_equal(panels(page, "goal")[0], given["goal"])

    data.add_episode(of_each_kind(2), id="later")
    data.derive("double", lambda rows: 2 * rows["row"], inputs=["row"])
    data.add_episode(of_each_kind(3), id="last")
    expect(readout(page, "double")).to_have_text("28")
    page.goto("/#/train/episodes/last?step=4")
    expect(readout(page, "double")).to_have_text("absent")
    data.derive("double", lambda rows: 2 * rows["row"], inputs=["row"])
    expect(readout(page, "double")).to_have_text("8")

    page.goto("/#/train")
    expect(page.get_by_role("row", name="points")).to_contain_text("[any, 3]")
    expect(page.locator(".findings a")).to_have_text(["Step 12: points has NaN or infinity"])
    page.goto("/#/train/batch?size=1&length=8&seed=1&field=points&mode=within")
    batch = data.sample(1, 8, seed=1, mode="within")
    page.locator("a.cell").nth(int(batch["sample/size/points"].argmax())).hover()
    expect(page.locator(".cell-values")).to_contain_text("[5, 2] 17")
    page.get_by_role("combobox", name="Field").select_option("goal")
    expect(page.locator("a.frame")).to_have_count(8)
    settle(page)
    assert np.array_equal(pixels(page.locator(".frame canvas"))[..., :3], batch["goal"][0])


def test_the_terminal_counts_neither_padding_nor_absent_values(client, server, capsys):
    data = client.dataset("train", fields=KINDS | {"force": {"dtype": "int32", "optional": True}})
    given = of_each_kind(1)
    data.add_episode(given | {"points": [row * 0 + 5 for row in given["points"]]}, id="e")
    assert main(["show", "--store", server.url, "--dataset", "train", "e"]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert lines >= {
        "points float32 [30, 6, 3] 5 5 5 0",
        "task float32 [6] 1 3.5 6 0",
        "force int32 [30] - - - 30",
    }
