"""Prints the figures, keeps them as JSON, and draws the chart."""

import json
import statistics
from pathlib import Path
from typing import Any

Rates = dict[str, list[float]]
OURS = "replaysvc"
# For each bar: the contender, its label and its colour.
_BARS = (
    (OURS, "replaysvc over HTTP", "#1f6feb"),
    ("numpy", "a bare numpy gather, in process", "#9a9fa6"),
    ("TorchRL", "TorchRL, in process", "#9a9fa6"),
    ("Reverb", "Reverb over gRPC", "#9a9fa6"),
)


class Report:
    def __init__(self) -> None:
        self.sections: dict[str, dict[str, Any]] = {}

    def section(self, title: str) -> None:
        self._current = self.sections[title] = {}
        print(f"\n{title}", flush=True)

    def figure(self, name: str, value: float | str, unit: str = "") -> None:
        self._current[name] = value
        text = value if isinstance(value, str) else _number(value)
        print(f"  {name}: {text} {unit}".rstrip(), flush=True)

    def rates(self, rates: Rates, unit: str, against: tuple[str, ...]) -> None:
        """Medians and ranges, and the median over the rounds of each ratio."""
        self._current |= rates
        for name, values in rates.items():
            ratios = [
                f"{statistics.median(a / b for a, b in zip(values, rates[other], strict=True)):.2f}"
                f" x {other}"
                for other in against
                if other in rates and other != name and name.startswith(OURS)
            ]
            spread = f"({_number(min(values))} to {_number(max(values))})"
            median = _number(statistics.median(values))
            print(f"  {name:32}{median:>8} {unit} {spread:22}{', '.join(ratios)}", flush=True)

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "figures.json").write_text(json.dumps(self.sections, indent=1))
        draw_chart(self.sections, directory / "throughput.png")


def draw_chart(sections: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {title: found for title, found in sections.items() if title.startswith("Sampling: ")}
    if not panels:
        return
    lines = -(-len(panels) // 2)
    figure = Figure(figsize=(10, 0.5 + 1.7 * lines), layout="constrained")
    figure.suptitle("Batches of 16 x 64 a second (medians; lines span the rounds)", fontsize=11)
    for number, (title, found) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, 2, number)
        bars = [(label, colour, found[name]) for name, label, colour in _BARS if name in found]
        for place, (_, colour, values) in enumerate(bars):
            median = statistics.median(values)
            axes.barh(place, median, 0.7, color=colour)
            axes.plot([min(values), max(values)], [place] * 2, color="#24292f", linewidth=0.8)
            axes.annotate(f"  {median:,.0f}", (max(values), place), va="center", fontsize=9)
        axes.set_yticks(range(len(bars)), [label for label, _, _ in bars], fontsize=9)
        axes.set(xticks=[], ylim=(3.6, -0.6), xlim=(0, 1.22 * max(max(v) for _, _, v in bars)))
        axes.set_title(title.removeprefix("Sampling: "), loc="left", fontsize=10, weight="bold")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(path, dpi=110)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
