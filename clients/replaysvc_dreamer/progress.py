"""Metrics averaged between reports, and the line that shows them."""

import time
from collections import defaultdict
from collections.abc import Mapping

# However slow the updates are, the terminal shows life this often.
_MAX_SILENCE_SECONDS = 10.0


class Progress:
    def __init__(self, log_every: int) -> None:
        self._log_every = log_every
        self._started = self._reported = time.monotonic()
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._waited = 0.0
        self._step = 0
        self._unreported = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def due(self) -> bool:
        """The first update is reported alone, as the untrained loss to compare the rest with."""
        silent = time.monotonic() - self._reported >= _MAX_SILENCE_SECONDS
        return self._step == 1 or self._step % self._log_every == 0 or silent

    def add(self, step: int, metrics: Mapping[str, float], waited: float) -> None:
        """Count update number `step`, whose batch took `waited` seconds to come."""
        for name, value in metrics.items():
            self._sums[name] += value
        self._waited += waited
        self._step = step
        self._unreported += 1

    def report(self) -> dict[str, float]:
        """The means since the last report."""
        now = time.monotonic()
        elapsed = now - self._reported
        report = {
            "step": self._step,
            "seconds": now - self._started,
            **{name: total / self._unreported for name, total in self._sums.items()},
            "updates_per_second": self._unreported / elapsed,
            "data_wait_share": self._waited / elapsed,
        }
        self._sums.clear()
        self._reported, self._waited, self._unreported = now, 0.0, 0
        return report


def progress_line(report: Mapping[str, float]) -> str:
    terms = "  ".join(
        f"{name.removeprefix('loss/')} {value:.3f}"
        for name, value in report.items()
        if name.startswith("loss/")
    )
    return (
        f"update {report['step']:>5}  loss {report['loss']:.3f}  ({terms})  "
        f"{report['updates_per_second']:.1f}/s  {report['dataset_steps']:,} steps held"
    )
