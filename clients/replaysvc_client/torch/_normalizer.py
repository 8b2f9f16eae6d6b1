"""A module that normalises a field by its statistics."""

from __future__ import annotations

import numpy as np
import torch

from replaysvc_client.torch._devices import to_tensor
from replaysvc_core.errors import InvalidInput
from replaysvc_core.statistics import FieldStatistics


class Normalizer(torch.nn.Module):
    """`(x - mean) / std` for one field, from its entry in `Dataset.statistics()`.

    The statistics are buffers, so they move and are saved with the module, and change only in
    `update`. An element that deviates by less than `min_std` is centred but not scaled.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, statistics: FieldStatistics, min_std: float = 1e-6) -> None:
        super().__init__()
        self._min_std = min_std
        for name in ("mean", "std"):
            self.register_buffer(name, torch.zeros(statistics.mean.shape, dtype=torch.float32))
        self.update(statistics)

    def update(self, statistics: FieldStatistics) -> None:
        """Take newer statistics of the same field."""
        if statistics.mean.shape != self.mean.shape:
            raise InvalidInput(
                f"these statistics have shape {list(statistics.mean.shape)}, "
                f"and this Normalizer {list(self.mean.shape)}"
            )
        std = np.where(statistics.std < self._min_std, 1, statistics.std)
        self.mean.copy_(to_tensor(statistics.mean, self.mean.device))
        self.std.copy_(to_tensor(std, self.std.device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise values whose last axes have the field's shape."""
        return (x - self.mean) / self.std

    def inverse(self, x: torch.Tensor) -> torch.Tensor:
        """Turn normalised values back into the field's own units."""
        return x * self.std + self.mean
