"""Tagging and deleting episodes from the viewer."""

import json
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from support.cells import rows

from .looking import expect_seen, tags_of

API = "/viewer/api/datasets/train/episodes"


def test_one_key_marks_an_episode_and_goes_to_the_next_of_the_list(page, data):
    for number, tags in enumerate([["new"], {"new": True, "seed": 2**62 + 1}, ["old"], ["new"]]):
        data.add_episode(rows(number, 3), id=f"e{number}", tags=tags)
    page.goto("/#/train/episodes?tag=new")
    page.get_by_role("link", name="e3").click()
    for episode, key in (("e3", "s"), ("e1", "f"), ("e0", "k"), ("e1", "j"), ("e0", "s")):
        expect_seen(page, episode)
        page.keyboard.press(key)
    expect(page.get_by_text("This is the last episode of the list.")).to_be_visible()

    page.get_by_label("Add a tag").fill("success=false")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="success=false")).to_be_visible()
    page.get_by_role("button", name="Remove new").click()
    expect(page.get_by_role("link", name="new", exact=True)).to_be_hidden()
    assert tags_of(data) == {
        "e0": ["success=false"],
        "e1": {"new": True, "seed": 2**62 + 1, "success": False},
        "e2": ["old"],
        "e3": ["new", "success=true"],
    }
    assert [episode.id for episode in data.episodes(tags={"success": False})] == ["e0", "e1"]


def test_the_filtered_episodes_are_deleted_as_they_were_counted(page, data):
    for number in range(6):
        data.add_episode(rows(number, 3), id=f"e{number}", tags={"bad": number < 3})
    page.goto("/#/train/episodes")
    expect(page.get_by_role("rowheader")).to_have_count(6)
    expect(page.get_by_role("button", name="Delete these")).to_be_hidden()
    page.get_by_label("Tags").fill("bad=true")
    for answer in ("Keep", "Erase 3 episodes"):
        page.get_by_role("button", name="Delete these").click()
        expect(page.get_by_role("dialog")).to_contain_text("that have the tag “bad=true”")
        if answer != "Keep":
            data.add_episode(rows(6, 3), id="later", tags={"bad": True})
            data.set_tags("e0", {"bad": False})
            data.set_tags("e5", {"bad": True})
        page.get_by_role("button", name=answer).click()
    expect(page.get_by_text("Erased 2 episodes. The others have changed")).to_be_visible()
    expect(page.get_by_role("rowheader")).to_have_text(["later", "e5"])
    assert list(tags_of(data)) == ["e0", "e3", "e4", "e5", "later"]


@pytest.mark.parametrize(
    ("before", "edit", "after"),
    [
        (
            None,
            {"add": ["lr=1e-5", "ok=true", "name=a=b"]},
            {"lr": 1e-5, "ok": True, "name": "a=b"},
        ),
        (None, {"add": ["demo"]}, ["demo"]),
        (["a", "a=1", "b=2"], {"add": ["a=2"], "remove": ["b=2"]}, ["a=2"]),
        (
            {"v": "1.10", "eps": 1.0},
            {"add": ["demo"], "remove": ["eps=1.0"]},
            {"v": "1.10", "demo": True},
        ),
    ],
)
def test_an_edit_keeps_the_other_tags_as_they_are(server, data, before, edit, after):
    data.add_episode(rows(0, 2), id="e", tags=before)
    assert server.request("POST", f"{API}/e/tags", edit).status == 200
    assert json.dumps(tags_of(data)["e"]) == json.dumps(after)


def test_a_snapshot_takes_no_edit(server, data):
    data.add_episode(rows(0, 2), id="e")
    snapshot, path = data.snapshot("s"), API.replace("train", "train@s")
    counted = server.request("GET", path).json()["counted"]
    assert server.request("DELETE", f"{path}?{urlencode(counted, True)}").status == 409
    assert server.request("POST", f"{path}/e/tags", {"add": ["x"]}).status == 409
    assert tags_of(snapshot) == {"e": []}
