"""Running coroutines side by side, with errors that come out as themselves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
_AT_ONCE = 6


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
