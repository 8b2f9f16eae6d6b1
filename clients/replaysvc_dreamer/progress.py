"""Metrics averaged between reports, and the line that shows them."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping

# However slow the updates are, the terminal shows life this often.
_MAX_SILENCE_SECONDS = 15.0


class Progress:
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
        return self._update == 1 or self._update % self._log_every == 0 or silent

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
