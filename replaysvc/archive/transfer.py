"""Moves one file or one segment between the disk and the bucket, with its digest."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from replaysvc.archive.bucket import PART_BYTES, Bucket
from replaysvc.archive.layout import DATASETS, SEGMENT_TOP, ArchiveRecord, Stored, parse_key
from replaysvc.storage.files import Files

T = TypeVar("T")
_AT_ONCE = 6


async def digest_file(file: BinaryIO, size: int) -> str:
    digest = hashlib.sha256()
    for part in _parts(file, size):
        digest.update(part)
        # A knock or a stop must not wait for a large file.
        await asyncio.sleep(0)
    return digest.hexdigest()


async def upload_file(bucket: Bucket, key: str, file: BinaryIO, size: int) -> None:
    """Only the first `size` bytes, since a file of values may be growing."""
    await bucket.write(key, size, lambda: _parts(file, size))


async def upload_segment(bucket: Bucket, key: str, segment: Path) -> Stored:
    parts: dict[str, tuple[int, str]] = {}

    async def upload(name: str) -> None:
        with (segment / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            parts[name] = size, await digest_file(file, size)
            await upload_file(bucket, f"{key}/{name}", file, size)

    await for_each((name for name in _names(segment) if name != SEGMENT_TOP), upload)
    await upload(SEGMENT_TOP)
    return Stored(key, *_combine(parts))


async def upload_record(bucket: Bucket, key: str, record: ArchiveRecord) -> Stored:
    content = record.to_bytes()
    await bucket.write(key, len(content), lambda: [content])
    return Stored(key, len(content), hashlib.sha256(content).hexdigest())


async def download_record(bucket: Bucket, stored: Stored) -> ArchiveRecord | None:
    """None if it is missing or damaged."""
    content, _ = await bucket.read(stored.key) or (b"", "")
    if hashlib.sha256(content).hexdigest() != stored.sha256:
        return None
    try:
        return ArchiveRecord.from_bytes(content)
    except ValueError:
        return None


async def download(
    bucket: Bucket,
    stored: Stored,
    objects: dict[str, int],
    path: Path,
    progress: Callable[[int], None],
) -> None:
    """Write what the bucket has of `stored`: these objects, of these sizes."""
    files = Files()

    async def fetch(key: str) -> None:
        target = Path(f"{path}{key.removeprefix(stored.key)}")
        target.parent.mkdir(parents=True, exist_ok=True)
        descriptor = files.create(target)
        try:
            for start in range(0, objects[key], PART_BYTES):
                part = await bucket.read_part(key, start, min(PART_BYTES, objects[key] - start))
                files.write_all(descriptor, [part])
                progress(len(part))
            if objects[key] > PART_BYTES:
                # Now, so that the syncing at the end of a restore is too short to delay a stop.
                await asyncio.to_thread(files.sync, descriptor)
        finally:
            files.close(descriptor)

    await for_each(objects, fetch)


async def matches(stored: Stored, path: Path) -> bool:
    """Whether what is on disk is what was uploaded."""
    if not path.exists():
        return False
    parts = {}
    for name in _names(path) if stored.is_segment else [""]:
        with (path / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            parts[name] = size, await digest_file(file, size)
    found = _combine(parts) if stored.is_segment else parts[""]
    return found == (stored.size, stored.sha256)


def size_on_disk(segment: Path) -> int:
    return sum((segment / name).stat().st_size for name in _names(segment))


def _names(folder: Path) -> list[str]:
    """Not `rglob`, which takes a folder that it cannot read for an empty one."""
    names: list[str] = []
    for path in folder.iterdir():
        names += [f"{path.name}/{name}" for name in _names(path)] if path.is_dir() else [path.name]
    return names


def _parts(file: BinaryIO, size: int) -> Iterator[bytes]:
    for start in range(0, size, PART_BYTES):
        yield os.pread(file.fileno(), min(PART_BYTES, size - start), start)


def _combine(parts: dict[str, tuple[int, str]]) -> tuple[int, str]:
    listing = "".join(f"{digest}  {name}\n" for name, (_, digest) in sorted(parts.items()))
    return sum(size for size, _ in parts.values()), hashlib.sha256(listing.encode()).hexdigest()


async def list_uploads(bucket: Bucket) -> dict[str, dict[str, int]]:
    """For the key of each file or segment in the bucket, its objects and their sizes."""
    uploads: dict[str, dict[str, int]] = {}
    for key, size in (await bucket.sizes(DATASETS)).items():
        if (upload := parse_key(key)) and ".." not in key.split("/"):
            uploads.setdefault(upload.key, {})[key] = size
    return uploads


async def race(*works: Coroutine[Any, Any, None]) -> None:
    """Until the first one ends or raises. The others are then cancelled."""
    await _run(works, asyncio.FIRST_COMPLETED)


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """A few at a time. The first error ends the others."""
    queue = iter(items)

    async def worker() -> None:
        for item in queue:
            await work(item)

    await _run([worker() for _ in range(_AT_ONCE)], asyncio.FIRST_EXCEPTION)


async def _run(works: Iterable[Coroutine[Any, Any, None]], until: str) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
