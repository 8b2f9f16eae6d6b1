"""Hundreds of actors in one process, which send what writers would at a tenth of their cost."""

import asyncio
import contextlib
import itertools
import multiprocessing
import random
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from benchmarks.common.episodes import Episode, length
from replaysvc_client import Dataset
from replaysvc_client._http import _encode
from replaysvc_client._write.sender import random_id
from replaysvc_core.identity import DATASET_HEADER, LABEL_HEADER, DatasetRef
from replaysvc_core.requests import Append
from replaysvc_core.schema import Table
from replaysvc_core.upload import Run, Runs, Upload, compressed

_STEPS_A_SECOND = 100


def _uploads(episodes: list[Episode], size: int) -> Iterator[Upload]:
    """The first episode has a random length, so that actors do not keep in step."""
    rows = random.randrange(length(episodes[0])) + 1
    for episode in itertools.cycle(episodes):
        id, rows = random_id(), rows or length(episode)
        for start in range(0, rows, size):
            stop = min(start + size, rows)
            table = Table(stop - start, {name: c[start:stop] for name, c in episode.items()})
            runs = Runs.of([Run(id, start, 0, table.rows, stop == rows)])
            yield compressed(Upload([table], runs, unique_ids=True))
        rows = 0


async def _act(url: str, ref: DatasetRef, episodes: list[Episode], max_delay: float) -> None:
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    headers = {"Host": address.netloc, "Content-Type": "application/octet-stream"}
    headers |= {LABEL_HEADER: "actor", DATASET_HEADER: ref.identity}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    due = time.monotonic() + random.random() * max_delay
    for upload in _uploads(episodes, round(max_delay * _STEPS_A_SECOND)):
        await asyncio.sleep((due := due + max_delay) - time.monotonic())
        path, parts = _encode(ref, Append(upload, "soon"), may_merge=True)
        head = f"POST {path} HTTP/1.1\r\n{lines}Content-Length: {sum(map(len, parts))}\r\n\r\n"
        for part in (head.encode(), *parts):
            writer.write(part)
        reply = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(reply.partition(b"content-length:")[2].split()[0]))
        if not reply.startswith(b"http/1.1 200"):
            raise RuntimeError(f"an upload was refused: {body!r}")


def _run(url: str, ref: DatasetRef, episodes: list[Episode], count: int, max_delay: float) -> None:
    import uvloop

    async def act() -> None:
        await asyncio.gather(*(_act(url, ref, episodes, max_delay) for _ in range(count)))

    uvloop.run(act())


@contextlib.contextmanager
def swarm(
    url: str, data: Dataset, episodes: list[Episode], count: int, max_delay: float = 0.1
) -> Iterator[None]:
    ref = DatasetRef(data.name, *data._channel.identities())
    arguments = url, ref, episodes[:4], count, max_delay
    process = multiprocessing.get_context("spawn").Process(target=_run, args=arguments, daemon=True)
    process.start()
    try:
        yield
        if not process.is_alive():
            raise RuntimeError("the actors have failed")
    finally:
        process.kill()
        process.join()
