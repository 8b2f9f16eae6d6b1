"""One server at a time writes a prefix, and only from a disk that is not behind it."""

import concurrent.futures
import shutil

import pytest

import replaysvc
from replaysvc_client import StorageError, StoreLocked
from support.server import wait_until

from .nodes import contents, ids, short


def test_a_second_server_is_refused_while_the_first_answers(site, monkeypatch):
    monkeypatch.setattr("replaysvc.archive.ownership.ANSWER_SECONDS", 60)
    first = site.open("first")
    with pytest.raises(StoreLocked, match=r"is being written by process \d+ on host"):
        site.open("second")
    first.data.add_episode(short(0), id="a")
    first.stop()
    # After a clean stop there is nobody to wait for.
    site.objects.delete("knock")
    assert ids(site.open("second").data) == ["a"]
    assert "knock" not in site.sizes()


def test_of_two_servers_that_find_a_prefix_empty_one_gets_it(site, monkeypatch):
    monkeypatch.setattr("replaysvc.archive.ownership.ANSWER_SECONDS", 60)
    proxy = site.proxy()
    proxy.stall(lambda request: request.writes("index.json"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        slow = pool.submit(site.open, "slow", proxy=proxy)
        wait_until(lambda: proxy.stalled)
        quick = site.open("quick")
        proxy.heal()
        assert isinstance(slow.exception(), StoreLocked)
    quick.data.add_episode(short(0))
    quick.settle()


@pytest.mark.parametrize(
    "moment",
    [
        lambda request: request.writes("/segments/"),
        lambda request: request.writes("index.json"),
        lambda request: "?delete" in request.path,
    ],
    ids=["uploading", "committing", "deleting"],
)
def test_a_replaced_server_that_wakes_up_cannot_harm_the_archive(site, caplog, moment):
    proxy = site.proxy()
    old = site.open("old", proxy=proxy)
    old.data.add_episode(short(0), id="a")
    old.settle()
    wait_until(lambda: not old.archive._uploader._untidy)
    # It is frozen as it replaces the segment that its successor may need.
    proxy.stall(lambda request: moment(request) or request.path.endswith("/knock"))
    old.data.add_episode(short(1), id="b")
    old.seal()
    wait_until(lambda: any(map(moment, proxy.stalled)) and not all(map(moment, proxy.stalled)))

    new = site.open("new")
    new.data.add_episode(short(2, 1), id="c")
    new.settle()
    proxy.heal()
    old.client.delete_dataset("train")
    wait_until(lambda: old.figure("fenced"))
    assert not old.figure("up")
    wait_until(lambda: "this server archives no more" in caplog.text)
    old.client.dataset("other").add_episode(short(3))
    old.stop()

    expected = contents(new.data)
    assert {"a", "c"} <= set(ids(new.data))
    assert not new.figure("fenced")
    new.stop()
    third = site.open("third")
    assert [info.name for info in third.client.datasets()] == ["train"]
    assert (contents(third.data), third.data.info().damage) == (expected, [])
    with pytest.raises(StorageError, match="is behind the archive"):
        site.open("old")


def test_a_replaced_server_that_was_about_to_clean_up_spares_its_successor(site):
    site.open("old").stop()
    proxy = site.proxy()

    def unheard(request):
        claimed = any(method == "PUT" and "index.json" in path for method, path in proxy.requests)
        return claimed and request.path.endswith("/knock")

    proxy.stall(lambda request: "list-type" in request.path)
    stalling = proxy.rule
    proxy.rule = lambda request: None if unheard(request) else stalling(request)
    old = site.open("old", proxy=proxy)
    wait_until(lambda: any("list-type" in request.path for request in proxy.stalled))
    new = site.open("new")
    new.data.add_episode(short(0), id="a")
    new.stop()
    sizes = site.sizes()
    # It now sees objects that its own index lacks, and does not know yet that it was replaced.
    proxy.release()
    old.stop()
    assert site.sizes() == sizes


def test_a_disk_that_is_behind_or_unrelated_is_refused_and_nothing_changes(site, tmp_path):
    node = site.open("disk")
    node.data.add_episode(short(0), id="a")
    node.stop()
    shutil.copytree(tmp_path / "disk", tmp_path / "copy")
    node = site.open("disk")
    node.data.add_episode(short(1), id="b")
    node.stop()
    with replaysvc.open(tmp_path / "stranger") as client:
        client.dataset("train").add_episode(short(2), id="c")
    shutil.rmtree(tmp_path / "disk/datasets/train")
    shutil.copytree(tmp_path / "copy/datasets/train", tmp_path / "disk/datasets/train")
    before = site.index(), site.sizes()
    for disk, words, held in (
        ("copy", "is behind", "a"),
        ("disk", "later state of dataset 'train'", "a"),
        ("stranger", "another store", "c"),
    ):
        with pytest.raises(StorageError, match=words):
            site.open(disk)
        with replaysvc.open(tmp_path / disk) as client:
            assert ids(client.dataset("train")) == [held]
    assert (site.index(), site.sizes()) == before


def test_a_store_that_was_used_without_its_archive_catches_up(site, tmp_path):
    for name in ("before", "between"):
        with replaysvc.open(tmp_path / "disk") as client:
            client.dataset("train").add_episode(short(0), id=name)
        site.open("disk").stop()
    assert ids(site.open("new").data) == ["before", "between"]


@pytest.mark.parametrize("part", ["datasets", "datasets/train"])
def test_a_disk_that_is_wiped_under_its_server_does_not_empty_the_archive(site, tmp_path, part):
    old = site.open("disk")
    old.data.add_episode(short(0), id="a")
    old.data.snapshot("s")
    old.settle()
    (tmp_path / "disk" / part).rename(tmp_path / "gone")
    old.stop()
    new = site.open("new")
    assert ids(new.data) == ids(new.client.dataset("train@s")) == ["a"]


def test_a_write_of_the_index_whose_reply_is_lost_is_not_taken_for_a_rivals(site):
    proxy, lost = site.proxy(), set()

    def rule(request):
        reply = request.forward()
        if request.writes("index.json") and request.body not in lost:
            lost.add(request.body)
            return None
        return reply

    proxy.rule = rule
    node = site.open("first", proxy=proxy)
    node.data.add_episode(short(0), id="a")
    node.stop()
    assert len(lost) >= 3
    assert not node.figure("fenced")
    assert ids(site.open("second").data) == ["a"]


def test_a_crash_as_the_index_is_written_does_not_make_the_disk_look_behind(site):
    proxy = site.proxy()
    node = site.open("disk", proxy=proxy)
    proxy.stall(lambda request: request.writes("index.json"))
    node.data.add_episode(short(0), id="a")
    wait_until(lambda: proxy.stalled)
    node.stop(0)
    proxy.heal()
    wait_until(lambda: site.index()["entries"])
    site.open("disk").stop()
    assert ids(site.open("new").data) == ["a"]


def test_a_bucket_that_ignores_conditions_is_refused(site):
    proxy = site.proxy()

    def rule(request):
        status, headers, body = request.forward()
        return (200, {"ETag": '"1"'}, b"") if status == 412 else (status, headers, body)

    proxy.rule = rule
    with pytest.raises(StorageError, match="ignores If-Match"):
        site.open("disk", proxy=proxy)
    assert site.sizes() == {}
