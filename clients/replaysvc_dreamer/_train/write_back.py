"""What a learner stores about the rows that it has trained on: states, visits and priorities."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from replaysvc_client import Client
from replaysvc_dreamer._config.schema import Config, CuriousConfig
from replaysvc_dreamer._model import latents
from replaysvc_dreamer._model.agent import Outcome
from replaysvc_dreamer._model.inputs import Batch
from replaysvc_dreamer._train.devices import HostCopy
from replaysvc_dreamer._train.distributed import Ranks

# Well past the updates that a stream plans ahead, and those that wait to be sent.
_REMEMBERED_UPDATES = 8
VISITS = "dreamer/visits"
VISITS_FIELD = {VISITS: {"dtype": "int32", "role": "extra", "mutable": True}}
_LOSS_FLOOR = 0.01
_STEP_ID, _LOSS = "sample/step_id", "sample/loss"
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
        self._data, self._config, self._ranks = client.dataset(dataset), config, ranks
        # A deterministic run reads what it wrote, and must keep nothing that a resume would lose.
        self._visits = Visits(0 if config.deterministic else _REMEMBERED_UPDATES)
        if config.replay.latents:
            latents.declare_state(client, dataset, config)
        if config.replay.curious:
            client.dataset(dataset, fields=VISITS_FIELD)

    def copy(self, batches: Sequence[Batch], outcomes: Sequence[Outcome]) -> HostCopy:
        """Start bringing to the host what `send` needs of one update, one entry for each cell."""
        config, parts = self._config, []
        for batch, outcome in zip(batches, outcomes, strict=True):
            part = latents.pack(outcome.states, config.model) if config.replay.latents else {}
            if config.replay.curious:
                part |= {VISITS: batch[VISITS], _LOSS: outcome.model_loss}
            parts.append(part | {_STEP_ID: batch[_STEP_ID]} if part else {})
        return HostCopy({k: torch.cat([part[k].flatten(0, 1) for part in parts]) for k in parts[0]})

    def send(self, cells: HostCopy) -> None:
        """Send one update's results. Waits for them to be stored only in a deterministic run."""
        config, fields, priorities = self._config, cells.arrays(), None
        if not fields:
            return
        step_id = fields.pop(_STEP_ID)
        if config.replay.curious:
            fields[VISITS] = self._visits.count(step_id, fields[VISITS])
            priorities = priority(fields[VISITS], fields.pop(_LOSS), config.curious)
        if not config.deterministic:
            self._data.update(step_id, priority=priorities, fields=fields)
            return
        # In turn, since of two ranks that trained on one row the later wins.
        for rank in range(self._ranks.size):
            if rank == self._ranks.rank:
                self._data.update(step_id, priority=priorities, fields=fields)
                self._data.flush()
            self._ranks.agree()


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
