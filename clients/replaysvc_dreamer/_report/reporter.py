"""What the leading learner shows of a run: metrics, evaluations, videos and pictures."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from replaysvc_client import Client, Dataset, EpisodeInfo, NotFound
from replaysvc_client.torch import to_device
from replaysvc_dreamer._acting.evaluator import evaluation_name
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._envs.environment import FRAME_FIELD
from replaysvc_dreamer._model.inputs import Batch
from replaysvc_dreamer._model.world_model import WorldModel
from replaysvc_dreamer._report.logdir import Board, Logdir
from replaysvc_dreamer._report.media import comparison, draw_curves, encode_gif, open_loop

_VIDEO_SEQUENCES = 6
_VIDEO_ROWS = 500
# However slow the updates are, the terminal shows life this often.
_MAX_SILENCE_SECONDS = 15.0


class Reporter:
    """Prints and logs a run's metrics and evaluations, and saves its videos and pictures."""

    def __init__(
        self,
        client: Client,
        home: str,
        dataset: str,
        config: Config,
        folder: Logdir,
        next_update: int,
    ) -> None:
        self._data = client.dataset(dataset)
        self._evaluations = client.dataset(evaluation_name(home))
        self._config, self._folder = config, folder
        self._trained, self._evaluated = EndedEpisodes(self._data), EndedEpisodes(self._evaluations)
        self._board = Board(folder.path, next_update)
        self._previous: Mapping[str, float] | None = None
        self.evaluated_update: int | None = None

    def report(self, report: dict[str, float]) -> None:
        """Log the learner's numbers with the dataset's, and the returns since the last report."""
        info = self._data.info()
        report["steps"] = info.total_steps
        report |= {"dataset/steps": info.steps, "dataset/episodes": info.episodes}
        report["dataset/stored_bytes"] = info.stored_bytes
        if self._previous:
            steps, seconds = (report[key] - self._previous[key] for key in ("steps", "seconds"))
            report["speed/steps_per_second"] = steps / seconds
        if (limiter := info.limiter) and limiter["written_steps"]:
            report["dataset/replay_ratio"] = limiter["sampled_rows"] / limiter["written_steps"]
            report["dataset/lead"] = limiter["lead"]
        if episodes := self._trained.take():
            report["train/episodes"] = len(episodes)
            report["train/return"] = statistics.fmean(item.score for item in episodes)
            report["train/length"] = statistics.fmean(_length(item) for item in episodes)
            for name in episodes[-1].logs:
                report[f"train/{name}"] = statistics.fmean(e.logs.get(name, 0) for e in episodes)
        self._previous = report
        self._log(report, progress_line(report))

    def report_evaluations(self, world: WorldModel) -> None:
        """Log the evaluations that have ended since the last call."""
        self._report_evaluations(self._evaluated.take(), world)

    def recall_evaluation(self, update: int, world: WorldModel) -> None:
        """Log the newest evaluation of that update, if there is one, however long ago it ended."""
        with contextlib.suppress(NotFound):
            stored = [
                episode
                for episode in self._evaluations.episodes()
                if isinstance(episode.tags, dict)
                and "mean_return" in episode.tags
                and episode.tags["update"] == update
            ]
            self._report_evaluations(stored[-1:], world)

    def _report_evaluations(self, episodes: list[EpisodeInfo], world: WorldModel) -> None:
        for episode in episodes:
            tags = episode.tags
            if not isinstance(tags, dict) or "mean_return" not in tags:
                continue
            update, steps, mean = (
                int(tags["update"]),
                int(tags["steps"]),
                float(tags["mean_return"]),
            )
            line = {"update": update, "steps": steps, "eval/return": mean}
            line["eval/length"] = float(tags["mean_length"])
            self._log(line, f"update {update:>6}  steps {steps:>7,}  evaluation return {mean:.1f}")
            if (frames := self._episode_frames(episode, world)) is not None:
                self._video(update, "evaluation", frames)
            self.evaluated_update = update

    def predict(self, update: int, world: WorldModel) -> None:
        """Save an open-loop video, if the model sees images."""
        if not world.inputs.images:
            return
        arrays = self._data.sample(
            _VIDEO_SEQUENCES,
            self._config.length,
            seed=self._config.seed_for("video", update),
            mode="pad",
            fields=world.inputs.names,
            limited=False,
        )
        batch = to_device(arrays, world.dynamics.start.device)
        self._video(update, "prediction", open_loop(world, batch))

    def show_reconstruction(
        self, world: WorldModel, batch: Batch, frames: Mapping[str, Tensor]
    ) -> None:
        if frames:
            with self._folder.replace("reconstruction.png") as file:
                comparison(world.inputs.images, batch, frames).save(file, "PNG")

    def close(self) -> None:
        self._board.close()
        if lines := self._folder.read_metrics():
            with self._folder.replace("curves.png") as file:
                draw_curves(lines, ascii(self._config.task or self._data.name)[1:-1], file)

    def _log(self, line: Mapping[str, float], text: str) -> None:
        self._folder.append_metrics(line)
        self._board.scalars(int(line["update"]), {k: v for k, v in line.items() if k != "update"})
        print(text, flush=True)

    def _video(self, update: int, name: str, frames: Tensor) -> None:
        gif = encode_gif(frames)
        self._board.video(update, f"video/{name}", gif)
        with self._folder.replace(f"{name}.gif") as file:
            file.write(gif)

    def _episode_frames(self, episode: EpisodeInfo, world: WorldModel) -> Tensor | None:
        rendered = FRAME_FIELD in self._evaluations.info().fields
        if not rendered and not world.inputs.images:
            return None
        name = FRAME_FIELD if rendered else world.inputs.images[0].name
        stop = episode.first_row + min(episode.rows, _VIDEO_ROWS)
        try:
            frames = torch.from_numpy(
                self._evaluations.episode(episode.id, None, stop, [name])[name]
            )
        except NotFound:  # the budget has erased it since it was listed
            return None
        if rendered:
            return frames
        image = world.inputs.images[0]
        return image.show(image.read({name: frames}))


def _length(episode: EpisodeInfo) -> int:
    return episode.first_row + episode.steps


class MetricWindow:
    """Averages the updates' metrics between two reports, and times them."""

    def __init__(self, log_every: int, earlier_seconds: float) -> None:
        self._log_every = log_every
        self._reported = time.monotonic()
        self._started = self._reported - earlier_seconds
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._waited = 0.0
        self._update = 0
        self.unreported = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def due(self) -> bool:
        """The first update is reported alone, as the untrained loss to compare the rest with."""
        silent = time.monotonic() - self._reported >= _MAX_SILENCE_SECONDS
        counted = self._update == 1 or self._update % self._log_every == 0
        return self.unreported > 0 and (counted or silent)

    def add(self, update: int, metrics: Mapping[str, float], waited: float) -> None:
        """Count update number `update`, whose batches took `waited` seconds to come."""
        for name, value in metrics.items():
            self._values[name].append(value)
        self._waited += waited
        self._update = update
        self.unreported += 1

    def report(self) -> dict[str, float]:
        """The means since the last report."""
        now = time.monotonic()
        elapsed = now - self._reported
        report = {
            "update": self._update,
            "seconds": now - self._started,
            **{name: statistics.fmean(values) for name, values in self._values.items()},
            "speed/updates_per_second": self.unreported / elapsed,
            "speed/data_wait_share": self._waited / elapsed,
        }
        self._values.clear()
        self._reported, self._waited, self.unreported = now, 0.0, 0
        return report


def progress_line(report: Mapping[str, float]) -> str:
    terms = "  ".join(
        f"{name.removeprefix('loss/')} {value:.2f}"
        for name, value in report.items()
        if name.startswith("loss/")
    )
    score = f"  return {report['train/return']:.1f}" if "train/return" in report else ""
    valid = f"  valid {report['valid/loss']:.2f}" if "valid/loss" in report else ""
    return (
        f"update {report['update']:>6}  steps {report['steps']:>7,}{score}  "
        f"loss {report['loss']:.2f} ({terms}){valid}  {report['speed/updates_per_second']:.1f}/s"
    )


class EndedEpisodes:
    """Gives each episode that ends from now on once, without listing the whole dataset again."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._since: float | None = None
        self._given: set[str] = set()
        self.take()

    def take(self) -> list[EpisodeInfo]:
        try:
            listed = list(self._data.episodes(since=self._since))
        except NotFound:
            return []
        fresh = [item for item in listed if not item.running and item.id not in self._given]
        if listed:
            running = [item.started for item in listed if item.running]
            self._since = min(running, default=max(item.started for item in listed))
            self._given = {item.id for item in listed if not item.running}
        return fresh
