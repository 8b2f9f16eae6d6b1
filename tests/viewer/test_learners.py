"""Which batch the server takes for each learner's last, and what the pages say of it."""

import re
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from replaysvc_client import Mixture, connect
from replaysvc_core.messages import decode_message
from support.cells import rows
from support.faults import PLANTED, plant
from support.server import Server, clean_environment, wait_until

from .looking import settle, shown_steps

_BAD = "/viewer/api/datasets/bad/episodes?problem=any&order=asc"


def fill(data):
    for number in range(6):
        data.add_episode(rows(number, 6), id=f"e{number}")
    return data


def learners(server):
    status = server.request("GET", "/viewer/api/status?dataset=train").json()
    return sorted(status["datasets"][0]["learners"], key=lambda learner: learner["stream"])


def positions(server):
    return [(int(learner["index"]), learner["is_last"]) for learner in learners(server)]


def steps_shown(server, learner):
    query = f"learner={learner['label']}&stream={learner['stream']}"
    reply = server.request("GET", f"/viewer/api/datasets/train/last-batch?{query}")
    return decode_message(reply.body).arrays["steps"].tolist()


@pytest.fixture
def data(server):
    with connect(server.url, label="it") as client:
        yield fill(client.dataset("train"))


@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"prefetch": 64}, {"cache_bytes": 0}])
def test_a_stream_that_is_closed_shows_the_very_batch_that_it_gave_last(server, data, options):
    with data.stream(2, 5, ids=True, **options) as stream:
        start, batch = stream.state_dict(), [next(stream) for _ in range(501)][-1]
        stream.load_state_dict(start)
        assert positions(server) == [(500, True)]
        assert steps_shown(server, learners(server)[0]) == batch["sample/step_id"].tolist()
        batch = [next(stream) for _ in range(7)][-1]
    assert positions(server) == [(6, True)]
    assert steps_shown(server, learners(server)[0]) == batch["sample/step_id"].tolist()


def test_streams_of_one_shape_and_seed_and_those_of_ranks_are_kept_apart(server, data, monkeypatch):
    streams, last = [data.stream(2, 5, seed=0, ids=True) for _ in range(3)], []
    for rank, count, stream in zip((0, 0, 1), (50, 30, 50), streams, strict=True):
        monkeypatch.setenv("RANK", str(rank))
        last.append([next(stream) for _ in range(count)][-1]["sample/step_id"].tolist())
    wait_until(lambda: positions(server) == [(49, False), (29, False), (49, False)])
    assert [learner["rank"] for learner in learners(server)] == [0, 0, 1]
    assert [steps_shown(server, learner) for learner in learners(server)] == last


def test_each_view_of_a_mixture_shows_its_part_of_the_last_batch(server, data):
    views = [data.view(episodes=ids) for ids in (["e0", "e1"], ["e4"])]
    with Mixture(dict.fromkeys(views, 1)).stream(16, 3, seed=0, ids=True) as stream:
        batch = [next(stream) for _ in range(200)][-1]
    assert positions(server) == [(199, True)] * 2
    parts = [batch["sample/step_id"][batch["sample/source"] == n].tolist() for n in range(2)]
    assert sorted(steps_shown(server, learner) for learner in learners(server)) == parts


def test_a_script_that_crashes_with_its_stream_open_shows_its_last_batch(server, data):
    script = (
        "import sys, replaysvc_client\n"
        "stream = replaysvc_client.connect(sys.argv[1]).dataset('train').stream(2, 5)\n"
        "for index, batch in enumerate(stream): assert index < 300\n"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script, server.url], capture_output=True, env=clean_environment()
    )
    assert ended.stderr.decode().endswith("AssertionError\n")
    assert positions(server) == [(300, True)]


def test_each_shard_shows_each_streams_whole_last_batch_and_all_problems(tmp_path):
    with (
        Server(tmp_path / "a") as one,
        Server(tmp_path / "b") as other,
        connect([one.url, other.url], label="it") as client,
    ):
        data = fill(client.dataset("train"))
        streams = [data.stream(4, 5, ids=True, prefetch=ahead) for ahead in (None, 0, 8)]
        last = [[next(stream) for stream in streams] for _ in range(40)][-1]
        for stream in streams:
            stream.close()
        for server in (one, other):
            assert positions(server) == [(39, True)] * 3
            shown = [steps_shown(server, learner) for learner in learners(server)]
            assert np.array_equal(shown, [batch["sample/step_id"] for batch in last])

        plant(client.dataset("bad"))
        for server in (one, other):
            while (page := server.request("GET", _BAD).json())["unread_rows"]:
                pass
            assert [episode["id"] for episode in page["episodes"]] == list(PLANTED)


def expect_batch(page, batch):
    expect(page.locator("a.frame")).to_have_count(batch["row"].size)
    settle(page)
    cells = zip(batch["episode"].flat, batch["row"].flat, strict=True)
    assert shown_steps(page) == [(f"e{episode}", row) for episode, row in cells]


def test_the_batch_before_a_crash_is_shown(page, data):
    with pytest.raises(ZeroDivisionError), data.stream(2, 5) as stream:
        for index, batch in enumerate(stream):
            len(batch) / (500 - index)
    page.goto("/#/train")
    expect(page.locator(".learners")).to_contain_text("stopped after batch 500")
    page.locator(".learners a").click()
    expect(page.get_by_text("had this batch, number 500,")).to_contain_text("stopped there")
    expect_batch(page, batch)


def test_two_streams_and_two_ranks_are_listed_each_by_itself(page, data, monkeypatch):
    streams = [data.stream(2, 5, seed=0) for _ in range(3)]
    for rank, stream in zip("001", streams, strict=True):
        monkeypatch.setenv("RANK", rank)
        last = [next(stream) for _ in range(50)][-1]
    page.goto("/#/train")
    expect(page.locator(".learners .note")).to_contain_text(["was at batch 49"] * 3)
    names = ["it, rank 0, 2 . 5$", r"it, rank 0, 2 . 5 \(2\)", "it, rank 1, 2 . 5$"]
    expect(page.locator(".learners a")).to_have_text([*map(re.compile, names)])
    page.locator(".learners a").last.click()
    expect_batch(page, last)


def test_a_workers_batch_is_said_to_be_ahead(page, data):
    torch = pytest.importorskip("torch")
    from replaysvc_client.torch import BatchStream

    loader = torch.utils.data.DataLoader(BatchStream(data, 2, 5), batch_size=None, num_workers=1)
    batches = iter(loader)
    for _ in range(10):
        next(batches)
    page.goto("/#/train")
    expect(page.locator(".learners")).to_contain_text(re.compile("worker 0.*ahead to batch 11"))
    page.locator(".learners a").click()
    expect(page.get_by_text("DataLoader worker 0 of it")).to_contain_text("may be ahead")
    del batches


@pytest.mark.parametrize(
    "address", ["learner=it", pytest.param("size=2&length=5&seed=3", marks=pytest.mark.thorough)]
)
def test_a_batch_stays_at_its_address_while_the_run_goes_on(page, data, address):
    with data.stream(2, 5, seed=3, prefetch=0) as stream:
        first = next(stream)
        page.goto(f"/#/train/batch?{address}")
        expect_batch(page, first)
        shared = page.url
        for number in range(6, 12):
            data.add_episode(rows(number, 6), id=f"e{number}")
        later = next(stream)
        page.locator("a.frame").first.click()
        expect(page.get_by_label("Go to step")).to_be_visible()
        page.go_back()
        expect_batch(page, first)
        other = page.context.new_page()
        other.goto(shared)
        expect_batch(other, first)
        if "learner" in address:
            other.get_by_role("button", name="Show its latest").click()
            expect(other.get_by_text("number 1,")).to_be_visible()
            expect_batch(other, later)


def test_a_wait_is_put_into_words(page, client):
    fill(client.dataset("train", max_steps=100))
    for query, words in (
        ("min_steps=500", "the learner waits for 500, more than its budget of 100 steps."),
        ("mode=within", "of 32 rows to hold a whole sequence"),
        ("tags=a&min_score=2&ended=true", "with the tag 'a', a score of at least 2.0, an end."),
        ("tags=a,b&split=valid", "with the tags 'a', 'b', a place in the validation split."),
        (
            "episodes=x&balance=k&min_length=9",
            "among 'x', a value for the tag 'k', at least 9 rows",
        ),
    ):
        page.goto(f"/#/train/batch?{query}")
        expect(page.get_by_text("A learner would wait")).to_contain_text(words)
