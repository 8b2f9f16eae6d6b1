"""A listing of episodes, which is fetched when it is first used."""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

from replaysvc_core.display import Card, Shown, counted
from replaysvc_core.info import EpisodeInfo
from replaysvc_core.tags import spelt_tags

_SHOWN = 10


class Episodes(Sequence[EpisodeInfo], Shown):
    """Episodes' summaries, to loop over, count, index, or make a pandas frame of.

    A loop fetches them page by page. `len` or an index fetches all, and they then stay as they are.
    """

    def __init__(self, fetch: Callable[[], Iterator[EpisodeInfo]]) -> None:
        self._fetch = fetch
        # What `next` has left.
        self._rest: Iterator[EpisodeInfo] | None = None

    def __iter__(self) -> Iterator[EpisodeInfo]:
        for episode in self._rest or self._from_start():  # noqa: UP028, since that would close it
            yield episode

    def __next__(self) -> EpisodeInfo:
        self._rest = self._rest or self._from_start()
        return next(self._rest)

    def __len__(self) -> int:
        return len(self._all)

    @overload
    def __getitem__(self, index: int) -> EpisodeInfo: ...
    @overload
    def __getitem__(self, index: slice) -> list[EpisodeInfo]: ...
    def __getitem__(self, index: int | slice) -> EpisodeInfo | list[EpisodeInfo]:
        return self._all[index]

    def to_pandas(self) -> Any:
        """A row for each episode, with a column `tags/KEY` for each tag and one for each log."""
        names = [name for name in EpisodeInfo.__annotations__ if name not in ("tags", "logs")]
        rows = [{n: getattr(e, n) for n in names} | _tag_columns(e) | e.logs for e in self._all]
        return importlib.import_module("pandas").DataFrame(rows, columns=None if rows else names)

    @functools.cached_property
    def _all(self) -> list[EpisodeInfo]:
        return list(self._fetch())

    def _from_start(self) -> Iterator[EpisodeInfo]:
        return iter(self._all) if "_all" in vars(self) else self._fetch()

    def _card(self) -> Card:
        first = list(itertools.islice(self._from_start(), _SHOWN + 1))
        rows = [
            [e.id, f"{e.steps:,}", f"{e.score:g}", ", ".join(spelt_tags(e.tags))] for e in first
        ]
        title = f"The first {_SHOWN} episodes" if first[_SHOWN:] else counted(len(first), "episode")
        return Card(title, [], [["id", "steps", "score", "tags"], *rows[:_SHOWN]])


def _tag_columns(episode: EpisodeInfo) -> dict[str, Any]:
    tags = episode.tags
    if isinstance(tags, list):
        tags = {
            key: value if sign else True for key, sign, value in (t.partition("=") for t in tags)
        }
    return {f"tags/{key}": value for key, value in tags.items()}
