"""The batch page: any sample, and the last batch that a learner has had."""

import json
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

from replaysvc_client import Mixture, connect
from replaysvc_core.messages import decode_message
from support.cells import rows
from support.server import Server, wait_until

from .looking import pixels, readout, settle, shown_steps


def fill(data, count=6, length=6):
    for number in range(count):
        terminal = {"is_terminal": np.arange(length) == length - 1}
        data.add_episode(
            rows(number, length) | terminal, id=f"e{number}", tags={"odd": number % 2 == 1}
        )


def steps_of(batch):
    cells = zip(batch["episode"].flat, batch["row"].flat, batch["sample/step_id"].flat, strict=True)
    return [(f"e{episode}", row) if step >= 0 else None for episode, row, step in cells]


def expect_cells(page, count):
    expect(page.locator("a.frame, a.cell")).to_have_count(count)
    settle(page)


def test_the_film_strip_marks_the_joins_and_spends_no_credit(page, client, server):
    data = client.dataset("train", limiter={"ratio": 1, "tolerance": 1})
    fill(data, 3)
    before = data.info().limiter
    batch = data.sample(3, 12, seed=5, limited=False)
    page.goto("/#/train/batch?size=3&length=12&seed=5")
    expect_cells(page, 36)
    assert np.array_equal(
        pixels(page.locator(".frame canvas"))[..., :3], np.concatenate(batch["image"])
    )
    flags = np.where(batch["is_first"], ["first"] + ["join"] * 11, "").astype(object)
    flags += np.where(batch["is_terminal"], "terminal", "").astype(object)
    assert page.locator(".frame .flags").all_text_contents() == flags.ravel().tolist()

    page.get_by_role("combobox", name="Field").select_option("obs")
    expect(page.locator(".cell.join")).to_have_count(int(batch["is_first"].sum()) - 3)
    expect(page.locator(".cell.terminal")).to_have_count(int(batch["is_terminal"].sum()))
    page.locator(".cell").nth(7).hover()
    values = "".join(f"[{at}] {value:g}" for at, value in enumerate(batch["obs"][0, 7]))
    expect(page.locator(".cell-values").first).to_contain_text(values)
    page.get_by_label("Mode").select_option("within")
    expect(page.get_by_text("A learner would wait")).to_contain_text("the longest has 6")
    status = server.request("GET", "/viewer/api/status?dataset=train").json()
    assert (data.info().limiter, status["datasets"][0]["rows_sampled"], status["waits"]) == (
        before,
        36,
        [],
    )

    page.go_back()
    # The sequences load in any order.
    expect_cells(page, 36)
    page.locator(".cell").nth(7).click()
    expect(readout(page, "row")).to_have_text(str(batch["row"][0, 7]))
    expect(readout(page, "episode")).to_have_text(str(batch["episode"][0, 7]))


def test_the_address_takes_every_option_of_sample(page, data):
    fill(data)
    data.update(next(data.episodes()).step_id + np.arange(6), priority=50.0)
    data.flush()
    for options in (
        {"select": "priority", "priority_exponent": 2, "priority_anchor": "any", "index": 3},
        {"select": {"recent": 1, "uniform": 1}, "recent_half_life": 4, "seed": 2**64 - 1},
        {"tags": "odd=true", "ended": True, "min_score": 1, "max_score": 99, "min_steps": 3},
        {"split": "valid", "valid_fraction": 0.5, "limited": False, "timeout": 1},
        {"mode": "pad", "context": 2},
    ):
        options = {"seed": 1} | options
        batch = data.sample(3, 4, ids=True, **options)
        query = {
            key: own if isinstance(own, str) else json.dumps(own) for key, own in options.items()
        }
        page.goto(f"/#/train/batch?size=3&length=4&field=obs&{urlencode(query)}")
        expect_cells(page, batch["row"].size)
        assert shown_steps(page) == steps_of(batch), options
    expect(page.locator(".cell.context")).to_have_count(6)
    expect(page.locator(".cell.padding")).to_have_count(int((~batch["sample/mask"]).sum()))

    options = {"mode": "pad", "context": 3, "seed": 2, "fill": "edge"}
    offsets = {"image": [-3, 5, 0]}
    batch = data.sample(4, 6, offsets=offsets, **options)
    page.goto(
        f"/#/train/batch?size=4&length=6&{urlencode(options | {'offsets': json.dumps(offsets)})}"
    )
    expect_cells(page, 12)
    assert np.array_equal(
        pixels(page.locator(".frame canvas"))[..., :3], np.concatenate(batch["image"])
    )

    page.goto("/#/train/batch?size=256&length=2")
    expect(page.locator(".sequence")).to_have_count(256)
    for query, words in (
        ("selcet=recent", "selcet: is not a known key"),
        ("mode=loop", "got 'loop'"),
        ("size=0", "batch_size"),
        ("size=100000", "the viewer shows up to 262,144 cells"),
        ("fields=typo", "has no field 'typo'"),
        ("learner=nobody", "no learner called 'nobody'"),
    ):
        page.goto(f"/#/train/batch?{query}")
        expect(page.get_by_role("alert")).to_contain_text(words)


def test_another_seed_never_shows_the_old_batch(page, data):
    fill(data)
    page.goto("/#/train/batch?size=2&length=3&seed=1")
    expect_cells(page, 6)
    held = []
    page.route("**/batch?*", lambda route: held.append(route))
    with page.expect_request("**/batch?*"):
        page.get_by_label("Seed").fill("2")
        page.keyboard.press("Enter")
    expect(page.get_by_text("Loading…")).to_be_visible()
    expect(page.locator(".frame:visible")).to_have_count(0)
    held[0].fulfill(status=500, json={"error": {"message": "the disk failed"}})
    expect(page.get_by_role("alert")).to_have_text("the disk failed")
    expect(page.locator(".frame:visible")).to_have_count(0)
    page.unroute("**/batch?*")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".frame:visible")).to_have_count(6)
    assert shown_steps(page) == steps_of(data.sample(2, 3, seed=2, ids=True))


def test_a_learners_last_batch_is_shown_and_its_stream_goes_on_unharmed(page, client, server):
    data = client.dataset("train", limiter={"ratio": 1, "tolerance": 6})
    fill(data)
    data.update(next(data.episodes()).step_id + np.arange(6), priority=1000.0)
    data.flush()
    options = {"seed": 7, "select": "priority", "ids": True}
    expected = [data.sample(2, 6, index=index, limited=False, **options) for index in range(3)]
    with (
        connect(server.url, label="léarner <1>") as own,
        own.dataset("train").stream(2, 6, prefetch=2, **options) as stream,
    ):
        for _ in range(2):
            next(stream)
        page.goto("/#/train")
        expect(page.get_by_text("1 sample from 127.0.0.1 (léarner <1>)")).to_be_visible()
        priorities = page.get_by_role("figure").filter(has_text="Priority")
        expect(priorities).to_contain_text("held, median 1drawn, median 1000")
        expect(page.get_by_role("figure").filter(has_text="Age")).to_contain_text(
            "held, median 17.5drawn, median 3"
        )
        before = data.info().limiter
        page.get_by_role("link", name="léarner <1>, 2 \N{MULTIPLICATION SIGN} 6").click()
        expect(page.get_by_text("had this batch, number 1,")).to_be_visible()
        expect_cells(page, 12)
        assert shown_steps(page) == steps_of(expected[1])
        assert (data.info().limiter, steps_of(next(stream))) == (before, steps_of(expected[2]))

        data.delete_episode("e0")
        page.get_by_role("button", name="Show its latest").click()
        expect(page.locator(".frame.erased").first).to_be_visible()


def last_batch(server, dataset, label):
    reply = server.request("GET", f"/viewer/api/datasets/{dataset}/last-batch?learner={label}")
    frame = decode_message(reply.body)
    return int(frame.header["index"]), frame.arrays


@pytest.mark.parametrize("prefetch", [0, 1, 64, None])
def test_the_batch_shown_is_one_that_the_learner_has_taken(client, server, monkeypatch, prefetch):
    fill(client.dataset("train"))
    monkeypatch.setenv("REPLAYSVC_LABEL", "it")
    with (
        connect(server.url) as own,
        own.dataset("train").stream(2, 5, ids=True, index=10, prefetch=prefetch) as stream,
    ):
        taken = []
        for count in range(1, 200):
            taken.append(next(stream))
            index, arrays = (
                last_batch(server, "train", "it")
                if count % 20 == 1 or count > 190
                else (None, None)
            )
            if arrays:
                assert np.array_equal(arrays["steps"], taken[index - 10]["sample/step_id"])
                assert np.array_equal(arrays["is_first"], taken[index - 10]["is_first"])
        wait_until(lambda: last_batch(server, "train", "it")[0] == 208)


def test_each_part_of_a_mixture_shows_its_own_sequences(client, server):
    for name in "ab":
        fill(client.dataset(name))
    with connect(server.url, label="it") as own:
        mixture = Mixture({own.dataset("a"): 1, own.dataset("b"): 1})
        batch = mixture.sample(16, 3, seed=0, index=4, ids=True)
    for source, name in enumerate("ab"):
        index, arrays = last_batch(server, name, "it")
        assert (index, arrays["number"].tolist()) == (
            4,
            np.flatnonzero(batch["sample/source"] == source).tolist(),
        )
        assert np.array_equal(arrays["steps"], batch["sample/step_id"][arrays["number"]])


def test_the_very_first_step_is_read_after_padding(tmp_path):
    with Server(tmp_path) as server, connect(server.url) as client:
        client.dataset("d").add_episode({"obs": [5.0, 6.0]})
        step = next(client.dataset("d").episodes()).step_id
        reply = server.request("GET", f"/viewer/api/datasets/d/values?field=obs&rows=-1:1,{step}:3")
    arrays = decode_message(reply.body).arrays
    assert (step, arrays["values/obs"].tolist()) == (0, [0, 5, 6, 0])
    assert arrays["states/obs"].tolist() == [1, 0, 0, 1]


def test_a_batch_that_would_wait_appears_when_its_data_does(page, client):
    data = client.dataset("train", max_steps=100)
    page.goto("/#/train/batch?size=1&length=2&min_steps=8")
    for steps in (0, 5):
        expect(page.get_by_text("A learner would wait")).to_contain_text(f"has {steps} steps")
        data.add_episode(rows(steps, 6))
    expect_cells(page, 2)
