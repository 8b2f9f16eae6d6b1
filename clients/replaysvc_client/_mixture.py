"""Several datasets, sampled as one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc_client._dataset import Dataset, Sampleable
from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.combine import Combiner, member_cursors
from replaysvc_client._read.fetch import Fetcher, Wait
from replaysvc_core.arrays import Array
from replaysvc_core.assemble import Recipe
from replaysvc_core.checks import brief, check_weights
from replaysvc_core.errors import InvalidInput
from replaysvc_core.requests import DrawBatches
from replaysvc_core.sampling.draws import choose, fractions, sequence_keys


class Mixture(Sampleable):
    """Datasets with weights, such as `Mixture({demos: 0.25, online: 0.75})`.

    Each has its share of every batch, rounded up or down at random, and `sample/source` gives each
    sequence's dataset by its place in the dict. They may be in different stores.
    """

    def __init__(self, weights: Mapping[Dataset, float]) -> None:
        if not isinstance(weights, Mapping) or not all(isinstance(d, Dataset) for d in weights):
            raise InvalidInput(f"a Mixture takes a dict of Dataset to weight, got {brief(weights)}")
        self._datasets = list(weights)
        self._weights = check_weights(weights.values(), "a Mixture")

    def __repr__(self) -> str:
        parts = zip(self._datasets, self._weights, strict=True)
        return f"<replaysvc Mixture of {', '.join(f'{d.name!r}: {w:g}' for d, w in parts)}>"

    def _fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        cursors = member_cursors(cursor, len(self._datasets))
        members = [
            (f"dataset {dataset.name!r}", dataset._fetcher(cache, position))
            for dataset, position in zip(self._datasets, cursors, strict=True)
        ]
        return _Mixer(members, self._weights)

    def _cursor(self) -> list[Any]:
        return [dataset._cursor() for dataset in self._datasets]

    def _members(self) -> dict[Dataset, float]:
        return dict(zip(self._datasets, self._weights, strict=True))


class _Mixer(Combiner):
    """Gives each dataset its share of every batch's sequences."""

    def __init__(self, members: list[tuple[str, Fetcher]], weights: list[float]) -> None:
        super().__init__(members)
        self._weights = weights

    def _assign(self, request: DrawBatches, wait: Wait) -> Array:
        size = request.options.batch_size
        keys = sequence_keys(request.options, request.index, request.count)
        draws = fractions(keys.reshape(request.count, size), b"mixture", 2)
        # Evenly spaced points with one random offset, in a random order.
        points = (draws[..., 0].argsort(axis=1) + draws[:, :1, 1]) / size
        return choose(self._weights, points.ravel())

    def _ask(self, member: int, request: DrawBatches, wait: Wait) -> list[Recipe]:
        recipes = super()._ask(member, request, wait)
        for recipe in recipes:
            recipe.arrays["sample/source"] = np.full(request.shape[1], member, np.int64)
        return recipes
