"""The learning curves of a run, as one picture."""

from collections.abc import Mapping, Sequence
from typing import BinaryIO

from matplotlib.figure import Figure

_RETURNS = {"train/return": "training", "eval/return": "evaluation"}
_SIGNED = ("loss/actor", "loss/critic")


def draw_curves(lines: Sequence[Mapping[str, float]], title: str, file: BinaryIO) -> None:
    """Write a PNG of the returns, if there are any, and of the world model's losses."""
    names = sorted({name for line in lines for name in line})
    returns = {name: label for name, label in _RETURNS.items() if name in names}
    losses = {
        name: name.removeprefix("loss/")
        for name in names
        if name.startswith("loss/") and name not in _SIGNED
    }
    if "valid/loss" in names:
        losses["valid/loss"] = "validation, all terms"
    panels = [("steps", "return", returns)] if returns else []
    panels.append(("update", "loss", losses))

    figure = Figure(figsize=(5.5 * len(panels), 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, (x, y, series) in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), number)
        for name, label in series.items():
            points = sorted((line[x], line[name]) for line in lines if name in line)
            # The built-in font lacks most scripts, and an escape says more than an empty box.
            label = ascii(label)[1:-1].replace("$", r"\$")
            marker = "o" if name == "eval/return" or len(points) == 1 else ""
            axes.plot(*zip(*points, strict=True), marker=marker, label=label)
        axes.set(xlabel="environment steps" if x == "steps" else "updates", ylabel=y)
        axes.set_yscale("log" if y == "loss" else "linear")
        axes.grid(alpha=0.3)
        if series:
            axes.legend(fontsize="small")
    figure.savefig(file, format="png", dpi=90)
