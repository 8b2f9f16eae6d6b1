"""What reaches the bucket and what leaves it, also when the bucket is slow or away."""

import asyncio
import collections
import re
import types

import numpy as np
import pytest

import replaysvc
from replaysvc_client import StorageError
from support.pages import code_blocks
from support.server import wait_until

from .nodes import contents, ids, short


def churn(node, numbers):
    """Each episode is sealed, and erases the one before."""
    data = node.client.dataset("train", max_steps=3)
    for number in numbers:
        data.add_episode(short(number), id=str(number))
        node.seal()


def kept(site):
    """The episodes in the bucket, by the recipe in the docs."""
    recipe = {}
    exec(code_blocks("docs/reference/archive.md", "python")[0], recipe)
    pieces = recipe["read_pieces"](site.objects, "train")
    return {id: (first_row, arrays["obs"].tolist()) for id, first_row, arrays in pieces}


def test_erasure_and_deletion_reach_the_bucket(site):
    node = site.open("disk")
    churn(node, [0])
    node.data.snapshot("s")
    node.data.put_weights({"w": np.zeros(2)})
    node.settle()
    churn(node, [1])
    node.settle()
    assert sorted(kept(site)) == ["0", "1"]
    node.data.delete_snapshot("s")
    wait_until(lambda: len(site.segments()) == 1)
    assert sorted(kept(site)) == ["1"]
    site.objects.put("datasets/notes.txt", b"not a server's")
    node.stop()
    node = site.open("disk")
    node.client.delete_dataset("train")
    wait_until(lambda: sorted(site.sizes()) == ["datasets/notes.txt", "index.json"])
    node.stop()
    assert site.open("new").client.datasets() == []


def test_a_dataset_made_again_during_an_outage_replaces_the_old_one_and_its_snapshots(site):
    proxy = site.proxy()
    node = site.open("disk", proxy=proxy)
    node.data.add_episode(short(0), id="old")
    node.data.snapshot("s").fork("fork")
    node.settle()
    proxy.stall(lambda request: request.writes("/segments/"))
    node.data.add_episode(short(1), id="half uploaded")
    node.seal()
    wait_until(lambda: proxy.stalled)
    node.client.delete_dataset("train")
    node.data.add_episode({"other": [1.0, 2.0]}, id="new")
    proxy.heal()
    node.stop()
    new = site.open("new")
    assert (ids(new.data), new.data.snapshots()) == (["new"], [])
    assert ids(new.client.dataset("fork")) == ["old"]


def test_an_outage_shows_pins_little_and_loses_nothing(site, caplog, monkeypatch):
    proxy = site.proxy()
    node = site.open("disk", proxy=proxy)
    churn(node, [0])
    node.settle()
    proxy.cut()
    churn(node, range(1, 10))
    wait_until(lambda: not node.figure("up"))
    assert min(map(node.figure, ("pending", "lag_seconds", "failures_total"))) > 0
    assert caplog.text.count("cannot reach the archive") == 1
    # The live segment, and at most the one that is being uploaded.
    assert len(node.segments_on_disk()) <= 2
    with pytest.raises(StorageError, match="cannot reach the archive"):
        site.open("empty", proxy=proxy)

    node.stop(0)
    with monkeypatch.context() as patch:
        patch.setattr("replaysvc.archive.archiver._CHECK_SECONDS", 0)
        node = site.open("disk", proxy=proxy)
    churn(node, [10])
    assert node.figure("pending") and not node.figure("up")
    proxy.heal()
    node.settle()
    assert (node.figure("up"), node.figure("lag_seconds")) == (1, 0)
    node.stop()
    assert len(site.segments()) == 1
    assert ids(site.open("new").data) == ["10"]


def test_checkpoints_get_out_though_each_is_erased_before_it_is_uploaded(site):
    proxy = site.proxy()
    node = site.open("disk", proxy=proxy)
    proxy.stall(lambda request: request.writes("/segments/"))
    churn(node, [0])
    wait_until(lambda: proxy.stalled)
    churn(node, range(1, 5))
    slow = proxy.stalled[0].path.split("/segments/")[1].split("/")[0]
    proxy.stall(lambda request: request.writes("/segments/") and slow not in request.path)
    wait_until(lambda: proxy.stalled)
    churn(node, range(5, 8))
    # The first has been let go, and only the one in flight is held beside the live one.
    assert len(node.segments_on_disk()) == 2
    node.stop(0)
    data = site.open("new").data
    assert (ids(data), data.info().damage) == (["0"], [])


def test_a_restart_uploads_nothing_twice(site, monkeypatch):
    proxy = site.proxy()
    with monkeypatch.context() as patch:
        # Its stop has no time to upload, and all that it needs to say how far it came.
        patch.setattr("replaysvc.archive.archiver._RELEASE_SECONDS", 60)
        node = site.open("disk", proxy=proxy)
    node.data.add_episode(short(0), id="a")
    node.settle()
    proxy.stall(lambda request: request.writes("record.json"))
    node.data.add_episode(short(1), id="b")
    node.seal()
    wait_until(lambda: proxy.stalled)
    node.stop(60)
    proxy.heal()
    proxy.requests.clear()
    site.open("disk", proxy=proxy).stop()
    written = [path for method, path in proxy.requests if method == "PUT" and "/datasets/" in path]
    assert [path.rpartition("-")[2] for path in written] == ["record.json"]
    assert ids(site.open("new").data) == ["a", "b"]


def test_what_the_bucket_has_lost_is_uploaded_again_at_a_start(site):
    node = site.open("disk")
    node.data.add_episode(short(0))
    expected = contents(node.data)
    node.stop()
    site.objects.delete([key for key in site.sizes() if "/data/obs/" in key])
    site.open("disk").stop()
    assert contents(site.open("new").data) == expected


def test_a_dataset_that_cannot_be_read_keeps_its_copy_and_holds_up_no_other(site, caplog):
    proxy = site.proxy()
    node = site.open("disk", proxy=proxy)
    for name in ("broken", "holed"):
        node.client.dataset(name).add_episode(short(0), id="a")
    node.settle()
    proxy.cut()
    node.client.dataset("holed").add_episode(short(1), id="b")
    node.stop(0)
    for path in node.directory.glob("datasets/broken/manifest*"):
        path.write_text("")
    proxy.stall(lambda request: "list-type" in request.path)
    node = site.open("disk", proxy=proxy)
    for path in node.directory.glob("datasets/holed/segments/*/zarr.json"):
        path.unlink()
    proxy.heal()
    node.data.add_episode(short(2), id="c")
    wait_until(lambda: "cannot archive holed" in caplog.text)
    node.stop()
    assert not node.figure("up")
    new = site.open("new")
    assert [ids(new.client.dataset(name)) for name in ("broken", "holed")] == [["a"], ["a"]]
    assert ids(new.data) == ["c"]


def test_weights_are_uploaded_at_first_then_seldom_and_at_a_stop(site, monkeypatch):
    monkeypatch.setattr("replaysvc.archive.uploader.WEIGHTS_SECONDS", 3600)
    node = site.open("disk")
    node.client.dataset("train", max_steps=10).put_weights({"w": np.zeros(1)})
    node.settle()
    node.data.put_weights({"w": np.ones(1)})
    node.data.add_episode(short(0))
    node.seal()
    wait_until(site.segments)
    assert node.figure("pending") == 1
    assert not [key for key in site.sizes() if key.endswith("-2")]
    node.stop()
    assert site.open("new").data.get_weights()[1]["w"] == 1


def test_keeping_all_keeps_what_is_erased_during_an_outage_and_a_restart(site):
    proxy = site.proxy()
    node = site.open("disk", keep="all", proxy=proxy)
    churn(node, [0])
    node.settle()
    proxy.cut()
    churn(node, range(1, 4))
    assert node.figure("backlog_bytes") > 0
    node.stop(0)
    # Leaving the flag out must not erase what was kept.
    node = site.open("disk")
    node.settle()
    node.stop()
    assert kept(site) == {str(number): (0, [number] * 3) for number in range(4)}
    assert not list(node.directory.glob("archive/backlog/*/*/*"))
    node = site.open("new")
    assert ids(node.data) == ["3"]
    node.stop()
    assert len(kept(site)) == 4
    site.open("new", keep="live").stop()
    assert (list(kept(site)), len(site.segments())) == (["3"], 1)


def test_the_backlog_leaves_the_disk_to_the_writers(site, monkeypatch, caplog):
    proxy = site.proxy()
    node = site.open("disk", keep="all", proxy=proxy)
    proxy.cut()
    churn(node, range(3))
    held = node.figure("backlog_bytes")
    usage = collections.namedtuple("usage", "free")(3 * held)
    disk = types.SimpleNamespace(disk_usage=lambda path: usage)
    monkeypatch.setattr("replaysvc.archive.pending.shutil", disk)
    churn(node, range(3, 6))
    assert node.figure("backlog_bytes") == held > 0
    assert node.figure("skipped_segments_total") >= 2
    assert caplog.text.count("without reaching the archive") == 1
    proxy.heal()
    wait_until(lambda: "answers again" in caplog.text)


def test_a_part_or_a_page_that_is_told_to_slow_down_is_retried_alone(site, monkeypatch):
    from replaysvc.archive.bucket import PART_BYTES, Bucket

    proxy, refused = site.proxy(), set()

    def rule(request):
        step = re.search("partNumber=2|continuation-token", request.path)
        if step and step[0] not in refused:
            refused.add(step[0])
            return 503, {}, b"<Error><Code>SlowDown</Code></Error>"
        # The first page says that there is another, which is empty.
        reply = request.forward()
        if "list-type" in request.path and not step:
            more = (
                b"<IsTruncated>true</IsTruncated><NextContinuationToken>z</NextContinuationToken>"
            )
            return *reply[:2], reply[2].replace(b"<IsTruncated>false</IsTruncated>", more)
        return reply

    proxy.rule = rule
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    bucket, size = Bucket(site.url), 2 * PART_BYTES + 1
    asyncio.run(bucket.write("big/file", size, lambda: [bytes(size)]))
    assert asyncio.run(bucket.sizes("big")) == {"big/file": size}
    steps = ("partNumber=1", "partNumber=2", "list-type", "continuation-token")
    assert [sum(step in path for _, path in proxy.requests) for step in steps] == [1, 2, 3, 2]


def test_a_segment_that_was_damaged_before_its_upload_is_reported(site):
    obs = np.random.default_rng(0).random((3000, 4), np.float32)
    with replaysvc.open(site.directory / "first") as client:
        client.dataset("train").add_episode({"obs": obs}, id="a")
    (path,) = site.directory.glob("first/datasets/train/segments/*/data/obs/c*")
    with path.open("r+b") as file:
        file.write(b"\xff" * 16)
    node = site.open("first")
    wait_until(lambda: node.data.info().damage)
    node.settle()
    node.stop()
    assert site.open("second").data.info().damage
