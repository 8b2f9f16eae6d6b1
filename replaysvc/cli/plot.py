"""A small plot of episodes' scores, as lines of text."""

import math
from collections.abc import Sequence

import numpy as np

_WIDTH, _HEIGHT = 60, 6
# A cell from empty to full in eighths, then the axis.
_BLOCKS, _PLAIN = " ▁▂▃▄▅▆▇█│", " ..::::##|"


def score_plot(scores: Sequence[float], encoding: str | None) -> list[str]:
    """Oldest on the left. Empty with fewer than two finite scores."""
    finite = np.array(scores, np.float64)[np.isfinite(scores)]
    if len(finite) < 2:
        return []
    groups = np.array_split(finite, min(len(finite), _WIDTH))
    means = np.array([(group / len(group)).sum() for group in groups])
    low, high = means.min(), means.max()
    is_flat = math.isclose(low, high)
    # Halved, because the difference of two huge scores may not be finite.
    shares = np.zeros(len(means)) if is_flat else (means / 2 - low / 2) / (high / 2 - low / 2)
    height = 1 if is_flat else _HEIGHT
    # The lowest keeps one eighth, so that no episode leaves a gap.
    eighths = np.repeat(1 + np.rint(shares * (8 * height - 1)).astype(int), _WIDTH // len(means))
    glyphs = _BLOCKS if (encoding or "utf").lower().startswith("utf") else _PLAIN
    labels = {height - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    margin = max(map(len, labels.values()))
    title = f"score of {len(finite):,} ended episodes, oldest first"
    if len(finite) > _WIDTH:
        title += f" (means of about {len(finite) / _WIDTH:,.0f})"
    if len(finite) < len(scores):
        title += f", without {len(scores) - len(finite):,} not finite"
    lines = [title]
    for level in reversed(range(height)):
        bars = "".join(glyphs[cell] for cell in np.clip(eighths - 8 * level, 0, 8))
        lines.append(f"{labels.get(level, ''):>{margin}} {glyphs[-1]}{bars}".rstrip())
    return lines
