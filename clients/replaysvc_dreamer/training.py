"""A training run: wait for data, stream it into a learner, report and save."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from replaysvc_client import Dataset, Field, NotFound
from replaysvc_client.torch import BatchStream
from replaysvc_dreamer.config import TrainConfig
from replaysvc_dreamer.inputs import Batch, Inputs
from replaysvc_dreamer.learner import Learner
from replaysvc_dreamer.logdir import Logdir
from replaysvc_dreamer.picture import comparison
from replaysvc_dreamer.progress import Progress, progress_line

_POLL_SECONDS = 0.2
_REMINDER_SECONDS = 10.0
_SAVE_SECONDS = 60.0


def train(
    data: Dataset,
    config: TrainConfig,
    device: torch.device,
    logdir: Path,
    *,
    watchdog: Callable[[], None] = lambda: None,
) -> tuple[dict[str, float], dict[str, float]]:
    """Train a world model on `data`, and return the first and the last report.

    Blocks until the dataset holds `config.min_steps`. Whatever ends the run, the weights of the
    last good update are saved. `watchdog` is called often, and may raise to end the run.
    """
    folder = Logdir(logdir)
    inputs = Inputs.from_fields(_wait_for_fields(data, config.min_steps, watchdog))
    torch.manual_seed(config.seed)
    learner = Learner(inputs, config, device)
    _announce(data, config, device, learner, folder)

    stream = BatchStream(
        data, config.batch_size, config.length, device=device, seed=config.seed, fields=inputs.names
    )
    progress = Progress(config.log_every)
    reports: list[dict[str, float]] = []
    latest: tuple[Batch, dict[str, Tensor]] | None = None
    saved_at = 0.0
    batches, finished = iter(stream), False
    try:
        while not finished:
            watchdog()
            asked = time.monotonic()
            batch = next(batches)
            waited = time.monotonic() - asked
            metrics, frames = learner.update(batch)
            latest = batch, frames
            progress.add(learner.updates, metrics, waited)
            finished = 0 < config.steps <= learner.updates or 0 < config.seconds <= progress.seconds
            if progress.due or finished:
                reports.append(_report(data, progress, folder))
                del reports[1:-1]
            if progress.seconds - saved_at >= _SAVE_SECONDS:
                _save(learner, *latest, folder)
                saved_at = progress.seconds
    finally:
        stream.close()
        if latest is not None:
            _save(learner, *latest, folder)
    return reports[0], reports[-1]


def _wait_for_fields(
    data: Dataset, min_steps: int, watchdog: Callable[[], None]
) -> Mapping[str, Field]:
    """The schema, which is final once the dataset holds a step."""
    next_reminder = 0.0
    while True:
        watchdog()
        try:
            info = data.info()
        except NotFound as error:
            reason = str(error)
        else:
            if info.steps >= min_steps:
                return info.fields
            reason = f"dataset {data.name!r} holds {info.steps:,} steps and needs {min_steps:,}"
        if time.monotonic() >= next_reminder:
            print(f"Waiting for data: {reason}", flush=True)
            next_reminder = time.monotonic() + _REMINDER_SECONDS
        time.sleep(_POLL_SECONDS)


def _announce(
    data: Dataset, config: TrainConfig, device: torch.device, learner: Learner, folder: Logdir
) -> None:
    inputs = learner.model.inputs
    archive = folder.start(
        {
            "dataset": data.name,
            "device": str(device),
            "config": dataclasses.asdict(config),
            "inputs": dataclasses.asdict(inputs),
        }
    )
    if archive:
        print(f"Moved the files of an earlier run to {archive}")
    parameters = sum(parameter.numel() for parameter in learner.model.parameters())
    print(
        f"Training a world model of {parameters:,} parameters on {device}, "
        f"with batches of {config.batch_size} x {config.length} from {data.name!r}"
    )
    groups = {
        "images": [image.name for image in inputs.images],
        "vectors": [vector.name for vector in inputs.vectors],
        "actions": [action.name for action in inputs.actions],
    }
    listed = (f"{kind}: {', '.join(names) or 'none'}" for kind, names in groups.items())
    print("Reading", "; ".join(listed), flush=True)


def _report(data: Dataset, progress: Progress, folder: Logdir) -> dict[str, float]:
    report = progress.report()
    info = data.info()
    report.update(dataset_steps=info.steps, dataset_episodes=info.episodes)
    folder.append_metrics(report)
    print(progress_line(report), flush=True)
    return report


def _save(learner: Learner, batch: Batch, frames: Mapping[str, Tensor], folder: Logdir) -> None:
    folder.save_weights(learner.model)
    if frames:
        folder.save_picture(comparison(learner.model.inputs.images, batch, frames))
