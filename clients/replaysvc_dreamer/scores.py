"""The results of actors and evaluators, as a learner reads them from the store."""

from collections.abc import Iterator

from replaysvc_client import Dataset, EpisodeInfo, NotFound
from replaysvc_client._records import episode_info

FRAME_FIELD = "log_frame"


def evaluation_name(dataset: str) -> str:
    return f"{dataset}-eval"


class EndedEpisodes:
    """Gives each episode that ends from now on once, without listing the whole dataset again."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._since: float | None = None
        self._given: set[str] = set()
        self.take()

    def take(self) -> list[EpisodeInfo]:
        try:
            listed = list(self._list())
        except NotFound:
            return []
        fresh = [item for item in listed if not item.running and item.id not in self._given]
        if listed:
            running = [item.started for item in listed if item.running]
            self._since = min(running, default=max(item.started for item in listed))
            self._given = {item.id for item in listed if not item.running}
        return fresh

    def _list(self) -> Iterator[EpisodeInfo]:
        # `Dataset.episodes` has no filters.
        query = {"name": self._data.name, "limit": 1000, "since": self._since, "cursor": None}
        while True:
            page = self._data._link.call("list_episodes", query).header
            yield from map(episode_info, page["episodes"])
            if page["next"] is None:
                return
            query["cursor"] = page["next"]
