"""Measurements of the viewer: its requests on a large dataset, and its pages on a slow link."""

import os
import shutil
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from benchmarks.common.bench import SETTLE_SECONDS, Bench, serving
from benchmarks.common.episodes import Episode
from benchmarks.common.scenes import camera
from replaysvc_client import Dataset, connect
from replaysvc_core.requests import Append
from replaysvc_core.schema import Table
from replaysvc_core.upload import Run, Runs, Upload
from support.slow_link import SlowLink

_CAMERAS, _RATE = ("top", "left", "right"), 5
# Notes when each picture is drawn, and when each step of an episode is.
_WATCH = """
const draw = CanvasRenderingContext2D.prototype.drawImage;
window.drawn = [];
window.steps = [];
CanvasRenderingContext2D.prototype.drawImage = function (...given) {
  drawn.push(performance.now());
  return draw.apply(this, given);
};
new MutationObserver((changes) =>
  changes.forEach(({ target }) => steps.push([Date.now() / 1000, Number(target.dataset.step)])),
).observe(document, { subtree: true, attributeFilter: ["data-step"] });
"""
_PAGES = (
    "episodes?sort=score",
    "episodes?sort=length&offset={middle}",
    "episodes?text=abc",
    "episodes?tag=worker=3",
    "profile",
    "problems",
    "episodes?problem=any",
)


def viewer(bench: Bench) -> None:
    count, at_once, random = 4 * bench.rows, bench.rows // 25, np.random.default_rng(0)
    bench.report.section(f"The viewer's requests, at {count:,} episodes")
    with serving(0) as (server, data):
        for _ in range(count // at_once):
            runs = [
                Run(uuid.uuid4().hex, 0, 0, rows, True, tags={"worker": n % 16, "task": "walk"})
                for n, rows in enumerate(random.integers(2, 20, at_once).tolist())
            ]
            rewards = random.random(sum(run.rows for run in runs), np.float32)
            data._channel.send(
                Append(Upload([Table(len(rewards), {"reward": rewards})], Runs.of(runs)))
            )
        time.sleep(SETTLE_SECONDS)
        data.problems()
        for page in (page.format(middle=count // 2) for page in _PAGES):
            path = f"/viewer/api/datasets/{data.name}/{page}"
            bench.milliseconds(page, lambda path=path: server.get(path), 9)


def problems(bench: Bench) -> None:
    """How fast rows are looked through, and what that does to a writer's flushes meanwhile."""
    random = np.random.default_rng(0)
    for name, column, count in (
        ("64 x 64 frames", camera(500, 64, 64, 0), bench.rows),
        ("376 numbers", random.normal(size=(500, 376)).astype(np.float32), 4 * bench.rows),
    ):
        bench.report.section(f"Finding problems in {count:,} rows of {name}")
        with serving(0) as (_, data), ThreadPoolExecutor(1) as thread:
            for _ in range(count // len(column)):
                data.add_episode({"x": column})
            sealed, started = data.snapshot("sealed"), time.perf_counter()
            sealed.problems()
            bench.report.figure("alone", count / (time.perf_counter() - started), "rows/s")
            for when, job in (("before", lambda: time.sleep(2)), ("meanwhile", data.problems)):
                running, started, spent = thread.submit(job), time.perf_counter(), []
                with data.writer() as writer:
                    while not running.done():
                        began = time.perf_counter()
                        writer.add({"x": column[len(spent) % len(column)]})
                        writer.flush()
                        spent.append(1e3 * (time.perf_counter() - began))
                        time.sleep(0.01)
                running.result()
                bench.report.figure(f"a flush {when}, median", statistics.median(spent), "ms")
                bench.report.figure(f"a flush {when}, longest", max(spent), "ms")
            bench.report.figure("beside it", count / (time.perf_counter() - started), "rows/s")


def slow_link(bench: Bench) -> None:
    from playwright.sync_api import sync_playwright

    rows = {name: camera(60, 480, 640, seed) for seed, name in enumerate(_CAMERAS)}
    rows["depth"] = 800 + rows["top"][..., 0].astype(np.uint16)
    rows["state"] = np.random.default_rng(0).normal(size=(60, 376)).astype(np.float32)
    with serving(0) as (server, _), connect(server.url) as client, sync_playwright() as playwright:
        program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        for name, field in (("JPEG", {"codec": "jpeg"}), ("lossless", None)):
            bench.report.section(f"The viewer at 10 Mbit/s and 50 ms, with {name} cameras")
            data = client.dataset(name, fields=field and dict.fromkeys(_CAMERAS, field))
            for number in range(25):
                data.add_episode(
                    {key: a[: 20 if number else None] for key, a in rows.items()}, id=str(number)
                )
            time.sleep(SETTLE_SECONDS)
            with SlowLink(urlsplit(server.url).port) as link:
                for page in ("", "/episodes", "/episodes/0", "/batch"):
                    _opening(bench, browser, link, name, page)
                _following(bench, browser, link, data, rows)


def _tab(browser: Any, url: str) -> Any:
    """In a window of its own, so that nothing is cached and no connection is open."""
    tab = browser.new_page(viewport={"width": 1920, "height": 1080})
    tab.add_init_script(_WATCH)
    tab.goto(url)
    return tab


def _opening(bench: Bench, browser: Any, link: SlowLink, dataset: str, page: str) -> None:
    firsts, sizes = [], []
    for _ in range(bench.rounds):
        before = link.received
        tab = _tab(browser, f"{link.url}/#/{dataset}{page}")
        # Until no more comes than the status does.
        while True:
            last = link.received
            tab.wait_for_timeout(1500)
            if link.received - last < 5000:
                break
        firsts += tab.evaluate("drawn.slice(0, 1)")
        sizes.append(link.received - before)
        tab.close()
    if firsts:
        bench.report.figure(f"/NAME{page}, first picture", statistics.median(firsts) / 1e3, "s")
    bench.report.figure(f"/NAME{page}, in all", max(sizes) / 1e6, "MB")


def _following(bench: Bench, browser: Any, link: SlowLink, data: Dataset, rows: Episode) -> None:
    """A step is late from when it is added until it, or a later one, is drawn."""
    with data.writer() as writer:
        writer.add({name: column[0] for name, column in rows.items()})
        tab = _tab(browser, f"{link.url}/#/{data.name}/episodes/{writer.episode_id()}")
        tab.locator("[data-step]").wait_for()
        started, added = time.time(), []
        for step in range(1, 1 + int(20 * _RATE * bench.seconds)):
            time.sleep(max(0, started + step / _RATE - time.time()))
            added.append(time.time())
            writer.add({name: column[step % len(column)] for name, column in rows.items()})
        tab.locator(f"[data-step='{len(added)}']").wait_for()
        times, steps = np.array(tab.evaluate("steps")).T
        tab.close()
    late = times[steps.searchsorted(np.arange(1, len(added) + 1))] - added
    bench.report.figure("following, median delay", float(np.median(late)), "s")
    bench.report.figure("following, longest delay", float(late.max()), "s")
