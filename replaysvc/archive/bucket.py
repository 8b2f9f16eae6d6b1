"""The one layer through which an archive reaches its bucket: retries, and errors fit to log."""

import asyncio
import datetime
import itertools
import logging
import os
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from replaysvc_core.errors import InvalidInput, StorageError

if TYPE_CHECKING:
    from obstore import PutMode
    from obstore.store import BackoffConfig

log = logging.getLogger("replaysvc")
T = TypeVar("T")

# The most that one request carries, so that its timeout does not depend on a file's size.
PART_BYTES = 8 << 20
_REQUEST_SECONDS = 120
_SMALL_REQUEST_SECONDS = 15
_ATTEMPTS_AT_START = 3
_LONGEST_PAUSE = 2.0
_STEP_RETRIES = 8
_BACKOFF: "BackoffConfig" = {
    "init_backoff": datetime.timedelta(seconds=0.05),
    "max_backoff": datetime.timedelta(seconds=_LONGEST_PAUSE),
    "base": 3,
}
_REMINDER_SECONDS = 60.0
_DELETED_AT_ONCE = 1000
_URL = re.compile(r"s3://([\w.-]+)((?:/[\w.=+,!*'()-]+)*)/?")
# The code in an error's body, or why a connection failed.
_CAUSE = re.compile(r"<Code>(\w+)</Code>|kind: (Connection\w+|TimedOut|\w+Unreachable)")
_SECRET_NAME = re.compile("AWS_.*(KEY|TOKEN|SECRET)", re.IGNORECASE)


class Bucket:
    """The objects under one `s3://` URL.

    Keys are relative to the URL's prefix. The environment says where and who, as for any S3.
    """

    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url)
        if not match or {".", ".."} & set(match[2].split("/")):
            # It is not quoted, because a password may be what is wrong with it.
            raise InvalidInput(
                "--archive takes s3://BUCKET/PREFIX, in letters, digits and plain punctuation; "
                "credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        self.url = url.removesuffix("/")
        # If so, a request is repeated until it works. If not, it soon raises StorageError.
        self.retries_forever = False
        self.failures = self.uploaded_bytes = 0
        # The requests that have failed and are being repeated.
        self.failing = 0
        self._failing_since = self._next_warning = 0.0
        try:
            # obstore's retries would hide an outage, and that a conditional write was repeated. So
            # only the parts of an upload and the pages of a listing have them, with its jitter.
            self._store, self._in_steps = (
                S3Store(
                    match[1],
                    prefix=match[2][1:] or None,
                    client_options={"allow_http": _plain_http(), "timeout": f"{_REQUEST_SECONDS}s"},
                    retry_config={"max_retries": retries, "backoff": _BACKOFF},
                )
                for retries in (0, _STEP_RETRIES)
            )
        except (BaseError, ValueError) as error:
            raise InvalidInput(f"cannot use the archive {self.url}: {describe(error)}") from None

    async def read(self, key: str, *, required: bool = False) -> tuple[bytes, str] | None:
        """A small object and its ETag. The absence of a `required` one counts as an outage."""

        async def attempt() -> tuple[bytes, str] | None:
            try:
                result = await self._store.get_async(key)
            except FileNotFoundError as error:
                if required or "NoSuchBucket" in str(error):
                    raise
                return None
            etag = result.meta["e_tag"] or ""
            return bytes(await result.bytes_async()), etag

        return await self._request(attempt, _SMALL_REQUEST_SECONDS)

    async def read_part(self, key: str, start: int, size: int) -> bytes:
        """Nothing if the object is missing."""

        async def attempt() -> bytes:
            try:
                return bytes(await self._store.get_range_async(key, start=start, length=size))
            except FileNotFoundError:
                return b""

        return await self._request(attempt)

    async def write(self, key: str, size: int, parts: Callable[[], Iterable[bytes]]) -> None:
        """`parts` is called for each attempt."""

        async def attempt() -> None:
            content = b"".join(parts()) if size <= PART_BYTES else iter(parts())
            await (self._in_steps if size > PART_BYTES else self._store).put_async(
                key,
                content,
                use_multipart=size > PART_BYTES,
                chunk_size=PART_BYTES,
                max_concurrency=2,
            )

        await self._request(attempt)
        self.uploaded_bytes += size

    async def swap(self, key: str, content: bytes, etag: str | None) -> str | None:
        """Replace the object that has this ETag, or create one, and return the new ETag.

        None means that the condition failed, perhaps because an earlier attempt did arrive.
        """
        mode: PutMode = "create" if etag is None else {"e_tag": etag}

        async def attempt() -> str | None:
            try:
                return (await self._store.put_async(key, content, mode=mode))["e_tag"]
            except (AlreadyExistsError, PreconditionError):
                return None

        return await self._request(attempt, _SMALL_REQUEST_SECONDS)

    async def sizes(self, folder: str) -> dict[str, int]:
        """Every object in a folder, at any depth."""

        async def attempt() -> dict[str, int]:
            pages = self._in_steps.list(folder, chunk_size=1000)
            return {item["path"]: item["size"] async for page in pages for item in page}

        return await self._request(attempt)

    async def delete(self, keys: list[str]) -> None:
        for start in range(0, len(keys), _DELETED_AT_ONCE):
            some = keys[start : start + _DELETED_AT_ONCE]
            await self._request(lambda: self._store.delete_async(some))  # noqa: B023

    async def _request(
        self, attempt: Callable[[], Awaitable[T]], seconds: float | None = None
    ) -> T:
        failed = False
        try:
            for number in itertools.count(1):
                try:
                    async with asyncio.timeout(seconds):
                        result = await attempt()
                    break
                except (BaseError, OSError) as error:
                    problem = describe(error)
                self.failures += 1
                if self.retries_forever:
                    self._note_failure(problem, first=not failed)
                    failed = True
                elif number >= _ATTEMPTS_AT_START:
                    raise StorageError(f"cannot reach the archive {self.url}: {problem}")
                await asyncio.sleep(
                    min(0.05 * 2 ** min(number, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
                )
        finally:
            self.failing -= failed
        if failed and not self.failing:
            outage = time.monotonic() - self._failing_since
            log.info("the archive %s answers again, after %.0f s", self.url, outage)
        return result

    def _note_failure(self, problem: str, first: bool) -> None:
        now = time.monotonic()
        if not self.failing:
            self._failing_since = self._next_warning = now
        self.failing += first
        if now >= self._next_warning:
            self._next_warning = now + _REMINDER_SECONDS
            log.warning("cannot reach the archive %s, and will keep trying: %s", self.url, problem)


def describe(error: Exception) -> str:
    """One line with no credential. S3's error bodies quote key ids, signatures and tokens."""
    if isinstance(error, TimeoutError):
        return "no answer in time"
    text = str(error)
    summary = re.split(r"\n|<|\{", text)[0].rstrip(": ")
    if detail := _CAUSE.search(text):
        summary += f" ({detail[1] or detail[2]})"
    summary = re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", summary)
    for name, value in os.environ.items():
        # Hiding a value of a few letters would garble the text, and so give it away.
        if _SECRET_NAME.match(name) and len(value) >= 6:
            summary = summary.replace(value, "***")
    return summary


def _plain_http() -> bool:
    """Whoever names an http:// endpoint has chosen it, and needs no second setting."""
    endpoints = (value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT"))
    return any(endpoint.startswith("http://") for endpoint in endpoints)
