"""The objects that dreamerv3-torch holds in place of its episode dicts and their samplers."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from ._arrays import Columns
from ._dataset import Dataset
from .errors import InvalidInput


class EpisodeCache(collections.OrderedDict[str, Any]):
    """The episodes that `simulate` still reads. All the others are only in the dataset."""

    # Enough to hide a fetch behind an update. More would only hold memory and older rows.
    prefetch = 2

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        self.data = data
        self.writer = data.writer()
        self.running: set[str] = set()

    def write(self, episode: str, row: Mapping[str, Any]) -> None:
        self.writer.add(row, episode)
        self.running.add(episode)

    def end(self, *episodes: str) -> None:
        for episode in episodes:
            self.writer.end_episode(episode)
            self.running.discard(episode)
        self.writer.flush()

    def forget_ended(self) -> None:
        for episode in [episode for episode in self if episode not in self.running]:
            del self[episode]

    def batches(self, batch_size: int, length: int, seed: int) -> Iterator[Columns]:
        self.writer.flush()
        # The thread that would wait for rows is the one that has to collect them.
        if not self.data.info().steps:
            raise InvalidInput(
                f"dataset {self.data.name!r} has no steps to sample: collect some first "
                "(prefill), or give an offline folder that holds .npz files"
            )
        # Nor may it wait for a limiter. A cache of chunks would grow with the dataset.
        with self.data.stream(
            batch_size, length, seed=seed, prefetch=self.prefetch, limited=False, cache_bytes=0
        ) as stream:
            while True:
                if self.prefetch == 0:
                    self.writer.flush()
                yield next(stream)

    def __repr__(self) -> str:
        return f"<episodes of {self.data}>"


class TrainingCache(EpisodeCache):
    def __len__(self) -> int:
        """Logged as `train_episodes`, so it counts the dataset's."""
        return self.data.info().episodes


class EvaluationCache(EpisodeCache):
    prefetch = 0

    def popitem(self, last: bool = True) -> tuple[str, Any]:
        """Called once an evaluation is over, which abandons the episodes that still run."""
        self.end(*self.running)
        return super().popitem(last)


class Sequences:
    """What `sample_episodes` returns. `from_generator` takes whole batches from its cache."""

    def __init__(self, cache: EpisodeCache, length: int, seed: int) -> None:
        self._cache = cache
        self._length = length
        self._seed = seed
        self._singles = self.batches(1)

    def batches(self, batch_size: int) -> Iterator[Columns]:
        return self._cache.batches(batch_size, self._length, self._seed)

    def __iter__(self) -> Sequences:
        return self

    def __next__(self) -> Columns:
        return {name: column[0] for name, column in next(self._singles).items()}
