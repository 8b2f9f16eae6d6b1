"""What a learner stores about the rows that it has trained on: states, visits and priorities."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replaysvc_client import Client
from replaysvc_dreamer._config.schema import Config, CuriousConfig
from replaysvc_dreamer._model import latents
from replaysvc_dreamer._model.agent import Outcome
from replaysvc_dreamer._model.inputs import Batch
from replaysvc_dreamer._train.distributed import Ranks

# Well past the updates that a stream plans ahead, and those that wait to be sent.
_REMEMBERED_UPDATES = 8
VISITS = "dreamer/visits"
VISITS_FIELD = {VISITS: {"dtype": "int32", "role": "extra", "mutable": True}}
_LOSS_FLOOR = 0.01
Array = NDArray[Any]


def written_fields(config: Config) -> list[str]:
    """The mutable fields that a run with these settings reads and writes."""
    replay = config.replay
    return [*(latents.FIELDS if replay.latents else ()), *([VISITS] if replay.curious else ())]


class WriteBack:
    """Sends the latent states and priorities of each update back to the dataset.

    Declares the fields when made. Every rank has one, so none samples before they exist.
    """

    def __init__(self, client: Client, dataset: str, config: Config, ranks: Ranks) -> None:
        self._data, self._config, self._team = client.dataset(dataset), config, ranks
        # A deterministic run reads what it wrote, and must keep nothing that a resume would lose.
        self._visits = Visits(0 if config.deterministic else _REMEMBERED_UPDATES)
        if config.replay.latents:
            latents.declare_state(client, dataset, config.model)
        if config.replay.curious:
            client.dataset(dataset, fields=VISITS_FIELD)

    def store(self, batches: Sequence[Batch], outcomes: Sequence[Outcome]) -> None:
        """Send one update's results. Waits for them to be stored only in a deterministic run."""
        config = self._config
        if not written_fields(config):
            return
        step_id = _cells(batch["sample/step_id"] for batch in batches)
        fields, priorities = {}, None
        if config.replay.latents:
            states = [latents.pack(outcome.states, config.model) for outcome in outcomes]
            fields = {name: _cells(state[name] for state in states) for name in latents.FIELDS}
        if config.replay.curious:
            fields[VISITS] = self._visits.count(step_id, _cells(batch[VISITS] for batch in batches))
            loss = _cells(outcome.model_loss for outcome in outcomes)
            priorities = priority(fields[VISITS], loss, config.curious)
        if not config.deterministic:
            self._data.update(step_id, priority=priorities, fields=fields)
            return
        # In turn, since of two ranks that trained on one row the later wins.
        for rank in range(self._team.size):
            if rank == self._team.rank:
                self._data.update(step_id, priority=priorities, fields=fields)
                self._data.flush()
            self._team.agree()


def _cells(parts: Iterable[Tensor]) -> Array:
    """Several [B, T, ...] as one [cells, ...]."""
    return torch.cat([part.flatten(0, 1) for part in parts]).cpu().numpy()


def priority(visits: Array, loss: Array, config: CuriousConfig) -> Array:
    """(c · β^visits + (|loss| + ε)^α) / c.

    Dividing by c changes no chance among these rows. It gives a row with no visits about 1, which
    is what the store gave the rows that it held before the first update.
    """  # noqa: RUF002
    surprise = (np.abs(loss.astype(np.float64)) + _LOSS_FLOOR) ** config.loss_exponent
    return np.asarray(config.visit_decay**visits + surprise / config.visit_scale)


class Visits:
    """Counts how often each row has been trained on.

    A batch that was fetched ahead holds counts from before the updates in between, so those of the
    last `remembered` updates are kept here too.
    """

    def __init__(self, remembered: int) -> None:
        self._recent: deque[tuple[Array, Array]] = deque(maxlen=remembered)

    def count(self, step_id: Array, stored: Array) -> Array:
        """The count of each cell's row once all these cells are included. Both are flat."""
        steps, row, repeats = np.unique(step_id, return_inverse=True, return_counts=True)
        counts = np.zeros(len(steps), np.int64)
        np.maximum.at(counts, row, stored)
        for earlier_steps, earlier_counts in self._recent:
            at = earlier_steps.searchsorted(steps).clip(max=len(earlier_steps) - 1)
            counts = np.maximum(counts, earlier_counts[at] * (earlier_steps[at] == steps))
        counts += repeats
        self._recent.append((steps, counts))
        return np.asarray(counts[row])
