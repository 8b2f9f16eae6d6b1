"""What a learner tells actors and evaluators: its settings, its progress and its policy."""

from __future__ import annotations

import json
from dataclasses import dataclass

import numpy as np
import torch

from replaysvc_client import Client, Dataset, InvalidInput, NotFound, ReplayError
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._model.agent import Policy
from replaysvc_dreamer._model.inputs import Inputs

# Only arrays travel, so this one holds JSON. No parameter's name has a slash.
_NOTICE = "run/json"


@dataclass(frozen=True)
class Notice:
    """What a learner publishes beside its policy: settings, progress, and the dataset in use."""

    config: Config
    update: int = 0
    steps: int = 0
    finished: bool = False
    fork: str = ""
    """The dataset that actors must write, if it is not the one that holds this notice."""


def publish(data: Dataset, notice: Notice, policy: Policy | None) -> None:
    """With no `policy`, actors act at random."""
    text = json.dumps(vars(notice) | {"config": settings.flatten(notice.config)})
    weights = {} if policy is None else policy.state_dict()
    data.put_weights({_NOTICE: np.frombuffer(text.encode(), np.uint8), **weights})


def release_actors(client: Client, home: str, dataset: str) -> None:
    """If the last learner's actors write to another dataset than `dataset`, stop limiting them.

    An actor that waits for credit reads no notice. Call this just before the one that moves it.
    """
    try:
        published = client.dataset(home).get_weights()
        if published is None or _NOTICE not in published[1]:
            return
        left = json.loads(published[1][_NOTICE].tobytes()).get("fork") or home
        if left != dataset and client.dataset(left).info().limiter:
            client.dataset(left, limiter=False)
    except NotFound:  # it has been deleted since
        return


class Subscription:
    """The newest that a dataset's learner has published."""

    def __init__(self, client: Client, home: str, device: torch.device) -> None:
        self._client, self._data, self._device = client, client.dataset(home), device
        self._version = 0
        self._seen_running = False
        self.notice: Notice | None = None
        self.policy: Policy | None = None

    @property
    def ended(self) -> bool:
        """Whether the run has finished while this watched. An earlier finish may yet be resumed."""
        return self._seen_running and self.notice is not None and self.notice.finished

    @property
    def dataset(self) -> str:
        """The dataset that the learner trains on."""
        return (self.notice and self.notice.fork) or self._data.name

    def refresh(self) -> None:
        try:
            newer = self._data.get_weights(newer_than=self._version)
        except NotFound:
            return
        if newer is None:
            return
        self._version, arrays = newer
        if _NOTICE not in arrays:
            raise InvalidInput(
                f"the weights of dataset {self._data.name!r} do not come from `replaysvc train`"
            )
        fields = json.loads(arrays.pop(_NOTICE).tobytes())
        notice = Notice(**fields | {"config": settings.restore(fields["config"])})
        if self._seen_running and self.notice and _outline(self.notice) != _outline(notice):
            raise ReplayError("the learner has begun another task or model: start this part again")
        if not arrays or (self.notice and _outline(self.notice) != _outline(notice)):
            self.policy = None
        if arrays:
            if self.policy is None:
                trained = self._client.dataset(notice.fork or self._data.name)
                inputs = Inputs.from_fields(trained.info().fields)
                self.policy = Policy.untrained(inputs, notice.config.model).to(self._device)
            self.policy.load_state_dict({name: torch.tensor(item) for name, item in arrays.items()})
        self.notice = notice
        self._seen_running |= not notice.finished


def _outline(notice: Notice) -> tuple[object, ...]:
    return notice.config.task, notice.config.env, notice.config.model
