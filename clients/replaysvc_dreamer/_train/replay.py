"""A learner's supply of batches, and the replay ratio that ties it to the actors."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from replaysvc_client import Client, Dataset, Field, NotFound, SampleTimeout, Unreachable
from replaysvc_client.torch import BatchStream, to_device
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._model.inputs import Batch
from replaysvc_dreamer._model.latents import FIELDS as STATE_FIELDS
from replaysvc_dreamer._model.latents import after_context
from replaysvc_dreamer._model.world_model import WorldModel
from replaysvc_dreamer._train.devices import casting
from replaysvc_dreamer._train.distributed import Ranks
from replaysvc_dreamer._train.write_back import written_fields

_POLL_SECONDS = 0.1
_REMINDER_SECONDS = 10.0
# Batches use credit when they are planned, and are stale by the time that they are trained on.
_PREFETCH = 2
_BATCHES = 4
_DEFAULT_BUDGET = 1_000_000


class Feed:
    """A learner's stream of batches, and the dataset's limiter."""

    def __init__(
        self, client: Client, dataset: str, config: Config, ranks: Ranks, acts: bool
    ) -> None:
        self._client, self._config, self._ranks = client, config, ranks
        self._acts = acts
        self.data: Dataset = client.dataset(dataset)
        self._rows = config.batch_size * config.length * config.accumulate * ranks.size
        self._min_steps = max(config.min_steps, config.replay.prefill if acts else 1)
        self._mode = config.replay.mode
        self._context = int(config.replay.latents)
        if acts and self._mode == "chain":
            # A window lies within one environment's rows.
            window = self._context + config.length
            self._min_steps = max(self._min_steps, config.actors * config.envs * window)
        self._free_updates = config.replay.pretrain if acts else 0
        self.position: dict[str, Any] = {"seed": config.seed_for("batches"), "index": 0}
        """The stream's state after the last `take` that returned."""
        self._stream: BatchStream | None = None
        self._limited = False

    def set_budget(self) -> None:
        """A run that collects its own rows bounds them. A dataset that has rows stays as it is."""
        budget = self._config.replay.max_steps
        if budget is None and self._acts:
            try:
                info = self.data.info()
                is_new = not (info.total_episodes or info.max_steps or info.max_bytes)
            except NotFound:
                is_new = True
            budget = _DEFAULT_BUDGET if is_new else None
        self._client.dataset(self.data.name, max_steps=budget)

    def set_limiter(self, on: bool) -> None:
        """Have the dataset keep the run's replay ratio, or stop it from doing so."""
        replay = self._config.replay
        if on and replay.ratio:
            tolerance = replay.tolerance_updates * self._rows
            limiter = {"ratio": replay.ratio, "tolerance": tolerance, "min_steps": self._min_steps}
            self._client.dataset(self.data.name, limiter=limiter)
        else:
            self._client.dataset(self.data.name, limiter=False)

    def steps_due(self, updates: int) -> int:
        """The lifetime steps that the replay ratio asks for before update number `updates`."""
        ratio = self._config.replay.ratio
        paid = max(0, updates - self._free_updates)
        return self._min_steps + (math.ceil(paid * self._rows / ratio) if ratio else 0)

    def shortage(self) -> str | None:
        """Why training cannot start yet."""
        try:
            info = self.data.info()
        except NotFound as error:
            return str(error)
        # A small budget may never hold the whole prefill.
        if info.steps >= self._config.min_steps and info.total_steps >= self._min_steps:
            return None
        return f"dataset {info.name!r} holds {info.steps:,} steps and needs {self._min_steps:,}"

    def wait_for_fields(self) -> Mapping[str, Field]:
        """Block until there is enough data to start. The schema is final by then."""
        next_reminder = 0.0
        while reason := self.shortage():
            if self._ranks.leads and time.monotonic() >= next_reminder:
                print(f"Waiting for data: {reason}", flush=True)
                next_reminder = time.monotonic() + _REMINDER_SECONDS
            time.sleep(_POLL_SECONDS)
        return self.data.info().fields

    def take(self, updates: int, fields: list[str]) -> list[Batch]:
        """The batches of the update that follows `updates` others. Blocks for the limiter."""
        config = self._config
        limited = config.replay.ratio > 0 and updates >= self._free_updates
        if self._stream is None or limited != self._limited:
            self.close()
            self._limited = limited
            if config.replay.ratio and not limited:
                self._wait_for_a_sequence()
            self._stream = BatchStream(
                self.data,
                config.batch_size,
                config.length,
                device=self._ranks.device,
                fields=fields + written_fields(config),
                limited=limited,
                prefetch=0 if config.deterministic else _PREFETCH * config.accumulate,
                **self._options(),
            )
            self._stream.load_state_dict(self.position)
            self._batches: Iterator[Batch] = iter(self._stream)
        batches = [next(self._batches) for _ in range(config.accumulate)]
        self.position = self._stream.state_dict()
        if config.replay.latents:
            return [after_context(batch, config.model) for batch in batches]
        return batches

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _wait_for_a_sequence(self) -> None:
        """For a stream that uses no credit: the prefill may be held out, or in too short chains.

        The limiter lets actors go on only while a limited sample lacks data, so one is asked for.
        """
        options: dict[str, Any] = self._split() | {"mode": self._mode, "fields": ["is_first"]}
        if self._mode == "chain":
            self.data.sample(1, self._config.length, context=self._context, **options)
        elif self._config.replay.valid_fraction:
            self.data.sample(1, 1, **options)

    def _split(self) -> dict[str, Any]:
        fraction = self._config.replay.valid_fraction
        return {"split": "train", "valid_fraction": fraction} if fraction else {}

    def _options(self) -> dict[str, Any]:
        replay = self._config.replay
        uniform = max(0.0, 1 - replay.recent - replay.curious)
        return self._split() | {
            "select": {"uniform": uniform, "recent": replay.recent, "priority": replay.curious},
            "mode": self._mode,
            # A surprising row is seen with the rows that led to it, where the mode allows that.
            "priority_anchor": "first" if self._mode == "chain" else "any",
            "ids": bool(written_fields(self._config)),
            # The state of the row before a sequence stands for all the earlier ones.
            "context": self._context,
            "offsets": {name: [-1] for name in STATE_FIELDS} if replay.latents else None,
            # Every stream would get every fresh window, and one checkpoint holds one cursor.
            "online": replay.online and self._ranks.leads,
        }


@torch.no_grad()
def validate(data: Dataset, world: WorldModel, config: Config) -> dict[str, float]:
    """The `valid/...` metrics. There are none while the split is empty or the server is silent."""
    # The same draws each time, so that on fixed data only the model moves the figure.
    seed = config.seed_for("validation")
    # A model that trains from stored states is not used to cold starts, and nobody refreshes the
    # states of these rows. So it first runs over the rows before each sequence.
    context = config.length if config.replay.latents else 0
    try:
        arrays = [
            data.sample(
                config.batch_size,
                config.length,
                seed=seed,
                index=index,
                context=context,
                fields=world.inputs.names,
                split="valid",
                valid_fraction=config.replay.valid_fraction,
                limited=False,
                timeout=0,
            )
            for index in range(_BATCHES)
        ]
    except (SampleTimeout, Unreachable):  # with no timeout, a restarting server is not waited for
        return {}
    device = world.dynamics.start.device
    means = []
    # Reports come by the clock too, so they must leave the process's random state alone.
    with torch.random.fork_rng(devices=[]), casting(config, device):
        torch.manual_seed(seed)
        for batch in arrays:
            terms = world(to_device(batch, device)).terms
            means.append(torch.stack([term[:, context:].float().mean() for term in terms.values()]))
    values = torch.stack(means).mean(0).tolist()
    metrics = {f"valid/loss/{name}": value for name, value in zip(terms, values, strict=True)}
    metrics["valid/loss"] = sum(values)
    # JSON has no NaN, and a bad row that is never trained on is no reason to stop.
    if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
        print(f"Not finite, and so not logged: {', '.join(broken)}", flush=True)
    return {name: value for name, value in metrics.items() if name not in broken}
