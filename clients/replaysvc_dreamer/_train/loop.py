"""The learner's role: wait for data, train on it, publish the policy, report and save."""

import dataclasses
import time
from collections import deque
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replaysvc_client import Client, ReplayError
from replaysvc_dreamer._acting.policy_channel import Notice, publish, release_actors
from replaysvc_dreamer._acting.workers import LaunchedWorkers, LockstepWorkers, Workers
from replaysvc_dreamer._config.schema import Config
from replaysvc_dreamer._model.inputs import Batch, Inputs
from replaysvc_dreamer._report.logdir import Logdir
from replaysvc_dreamer._report.reporter import MetricWindow, Reporter
from replaysvc_dreamer._supervisor import Interruption
from replaysvc_dreamer._train import checkpoint
from replaysvc_dreamer._train.checkpoint import (
    CheckpointSnapshots,
    TrainerCheckpoint,
    choose_dataset,
)
from replaysvc_dreamer._train.devices import HostCopy
from replaysvc_dreamer._train.distributed import Ranks
from replaysvc_dreamer._train.learner import BadUpdate, Learner, Update
from replaysvc_dreamer._train.replay import Feed, validate
from replaysvc_dreamer._train.write_back import WriteBack

_POLL_SECONDS = 0.1


class _Started(NamedTuple):
    """An update whose results have not been read yet."""

    update: Update
    cells: HostCopy
    """What is to be written back."""
    position: dict[str, Any]
    """The stream's, after its batches."""
    waited: float
    """The seconds that its batches took to come."""


@dataclasses.dataclass
class Training:
    """One rank's part in a run. Only the leading rank publishes, and writes to `logdir`."""

    client: Client
    home: str
    """The dataset that holds the run's policy, and its episodes until a resume forks them."""
    config: Config
    acts: bool
    """Whether to learn a policy, or only a world model."""
    ranks: Ranks
    workers: Workers
    logdir: Path
    saved: TrainerCheckpoint | None
    interruption: Interruption

    def run(self) -> None:
        """Train up to the config's limits. Whatever ends it, the last good update is saved."""
        self._latest: tuple[Batch, dict[str, Tensor]] | None = None
        self._started: deque[_Started] = deque()
        with ExitStack() as cleanup:
            if self.ranks.leads:
                self._folder = cleanup.enter_context(Logdir(self.logdir))
            self._open_data(cleanup)
            self._prepare(cleanup)
            cleanup.callback(self._save_at_exit)
            with self.interruption.allowed():
                finished = self.ranks.leads and self._is_finished(self._steps())
                while not self.ranks.agree(finished):
                    finished = self._update()
                with self.interruption.held():
                    self._read_results()
                if self.ranks.leads:
                    self._finish()

    def _open_data(self, cleanup: ExitStack) -> None:
        client, config = self.client, self.config
        with self.interruption.allowed():
            self._dataset = choose_dataset(client, self.home, config, self.saved, self.ranks)
        feed = Feed(client, self._dataset, config, self.ranks, self.acts)
        self._feed = cleanup.enter_context(closing(feed))
        self._snapshots = (
            CheckpointSnapshots(client, self._dataset) if config.replay.snapshots else None
        )

    def _prepare(self, cleanup: ExitStack) -> None:
        config, saved, feed = self.config, self.saved, self._feed
        with self.interruption.allowed():
            # A checkpoint that does not fit the data is refused before anything is changed.
            resumes_at_once = saved is not None and not feed.shortage()
            if resumes_at_once:
                self._build_learner()
            self._write_back = WriteBack(self.client, self._dataset, config, self.ranks)
            if self.ranks.leads:
                self._open_logs(cleanup)
                feed.set_budget()
            if self.ranks.leads and self.acts:
                # In lockstep the ratio is kept by counting.
                feed.set_limiter(not isinstance(self.workers, LockstepWorkers))
                release_actors(self.client, self.home, self._dataset)
                self._publish(self._notice() if resumes_at_once else Notice(config))
        self.workers.start(cleanup)
        if not resumes_at_once:
            with self.interruption.allowed():
                self.workers.keep_up(feed.steps_due(0))
                self._build_learner()
        self._progress = MetricWindow(config.log_every, saved.seconds if saved else 0.0)
        self._position, self._saved_at = feed.position, time.monotonic()
        if self.ranks.leads:
            self._announce()

    def _build_learner(self) -> None:
        self._inputs = Inputs.from_fields(self._feed.wait_for_fields())
        self._learner = Learner(self._inputs, self.config, self.ranks, self.acts)
        if self.saved:
            self._learner.load(self.saved.tensors)
            self._feed.position = self.saved.stream

    def _update(self) -> bool:
        """Train once, and return whether the run is over."""
        config, learner, progress = self.config, self._learner, self._progress
        asked = time.monotonic()
        batches = self._feed.take(learner.updates, self._inputs.names)
        # A signal waits while the weights change, and no rank starts unless all can.
        self.ranks.agree()
        waited = time.monotonic() - asked
        with self.interruption.held():
            update = learner.start(batches)
            cells = self._write_back.copy(batches, update.outcomes)
            self._started.append(_Started(update, cells, self._feed.position, waited))
            # The device works on this update while the host deals with the one before.
            self._read_results(leave=int(learner.runs_ahead))
        if not self.ranks.leads:
            return False
        if progress.due:
            self._report()
        publishes = self.acts and learner.updates % config.publish_every == 0
        if self._is_finished(self._steps() if publishes else 0):
            return True
        if publishes or (self.acts and learner.updates == config.replay.pretrain):
            self._publish(self._notice())
            self.workers.published()
        if learner.updates % config.evaluation.every == 0:
            self._reporter.predict(learner.updates, learner.agent.world)
        if time.monotonic() - self._saved_at >= config.checkpoint_seconds:
            with self.interruption.held():
                self._read_results()
            if progress.due:
                self._report()
            with self.interruption.held():
                self._save()
        self.workers.keep_up(self._feed.steps_due(learner.updates + 1))
        return False

    def _read_results(self, leave: int = 0) -> None:
        """Wait for all but the newest `leave` updates, count them, and write their states back."""
        while len(self._started) > leave:
            update, cells, position, waited = self._started.popleft()
            try:
                metrics = self._learner.finish(update)
            except BadUpdate:
                self._started.clear()
                raise
            self._position = position
            self._latest = update.batches[-1], update.outcomes[-1].frames
            self._progress.add(update.number, metrics, waited)
            self._write_back.send(cells)

    def _is_finished(self, steps: int) -> bool:
        config = self.config
        return (
            0 < config.updates <= self._learner.updates
            or 0 < config.seconds <= self._progress.seconds
            or 0 < config.steps <= steps
        )

    def _finish(self) -> None:
        world, update = self._learner.agent.world, self._learner.updates
        self._feed.close()
        self._feed.data.flush()
        if self._progress.unreported:
            self._report()
        with self.interruption.held():
            self._save()
        self._reporter.predict(update, world)
        if self.acts:
            self._publish(dataclasses.replace(self._notice(), finished=True))
            # Actors that wait for the learner must get to read that it has finished.
            self._feed.set_limiter(False)
            self.workers.published()
        if self._latest is None and isinstance(self.workers, LaunchedWorkers):
            # The run had finished already, and no evaluator scores one update twice.
            self._reporter.recall_evaluation(update, world)
        while self.workers.evaluates and self._reporter.evaluated_update != update:
            time.sleep(_POLL_SECONDS)
            self._reporter.report_evaluations(world)

    def _steps(self) -> int:
        return self._feed.data.info().total_steps

    def _notice(self) -> Notice:
        return Notice(self.config, self._learner.updates, self._steps())

    def _publish(self, notice: Notice) -> None:
        trained = notice.finished or notice.update >= max(1, self.config.replay.pretrain)
        if self._dataset != self.home:
            notice = dataclasses.replace(notice, fork=self._dataset)
        policy = self._learner.agent.policy() if trained else None
        publish(self.client.dataset(self.home), notice, policy)

    def _report(self) -> None:
        world = self._learner.agent.world
        self._reporter.report_evaluations(world)
        held_out = self.config.replay.valid_fraction
        valid = validate(self._feed.data, world, self.config) if held_out else {}
        self._reporter.report(self._progress.report() | valid)

    def _save_at_exit(self) -> None:
        """Save, even if the last update turns out bad or the store does not take its states."""
        while self._started:
            with suppress(ReplayError):
                self._read_results()
        self._save()

    def _save(self) -> None:
        """Call with no update's results unread, so that weights and position go together."""
        if not self.ranks.leads or self._latest is None:
            return
        folder = self._folder
        # If this fails, the last checkpoint and its snapshot stay, as a pair.
        snapshot = self._snapshots.take(self._learner.updates) if self._snapshots else ""
        folder.sync_metrics()
        with folder.replace(checkpoint.FILE) as file:
            TrainerCheckpoint(
                self.config,
                self._learner.tensors(),
                self._position,
                self._progress.seconds,
                folder.metrics_bytes,
                self.home,
                self._dataset,
                snapshot,
            ).write(file)
        if self._snapshots:
            # Or a power cut could bring back a checkpoint whose snapshot is gone.
            folder.sync_names()
            self._snapshots.prune()
        self._reporter.show_reconstruction(self._learner.agent.world, *self._latest)
        self._saved_at = time.monotonic()

    def _open_logs(self, cleanup: ExitStack) -> None:
        facts = {
            "dataset": self._dataset,
            "device": str(self.ranks.device),
            "learners": self.ranks.size,
            "torch": str(torch.__version__),
        }
        saved, folder = self.saved, self._folder
        if not saved and (archive := folder.keep_earlier_files()):
            print(f"Found no checkpoint, and kept the earlier files in {archive}")
        folder.start(self.config, facts, saved.metrics_bytes if saved else 0)
        next_update = int(saved.tensors["updates/count"]) + 1 if saved else 0
        reporter = Reporter(self.client, self.home, self._dataset, self.config, folder, next_update)
        self._reporter = cleanup.enter_context(closing(reporter))

    def _announce(self) -> None:
        config, inputs, agent = self.config, self._inputs, self._learner.agent
        size = sum(p.numel() for p in agent.parameters() if p.requires_grad)
        print(
            f"Training {'an agent' if self.acts else 'a world model'} of {size:,} parameters on "
            f"{self.ranks.device}, with batches of {config.batch_size} x {config.length} from "
            f"{self._dataset!r}"
        )
        groups = {
            "images": [image.name for image in inputs.images],
            "vectors": [vector.name for vector in inputs.vectors],
            "actions": [action.name for action in inputs.actions],
        }
        listed = (f"{kind}: {', '.join(names) or 'none'}" for kind, names in groups.items())
        print("Reading", "; ".join(listed), flush=True)
        if self.saved:
            print(f"Resuming after update {self._learner.updates:,}", flush=True)
