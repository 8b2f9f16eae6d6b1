"""What the training commands check before they start. Imports no torch."""

import argparse
import math
from collections.abc import Callable
from importlib.util import find_spec

from replaysvc_client import ReplayError


def at_least(minimum: float) -> Callable[[str], float]:
    """An argparse type: a finite number of the type of `minimum`, and no smaller."""
    kind = type(minimum)

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if value >= 2**63:
            raise argparse.ArgumentTypeError(f"{text!r} is too large")
        if not value >= minimum:
            noun = "an integer" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {noun} of at least {minimum}, got {text!r}")
        return value

    return parse


def require_train_extra(*modules: str) -> None:
    """Raise `ReplayError`, with the command that installs them, if any of `modules` is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ReplayError(
            f"this command needs {', '.join(missing)} from the train extra: "
            'run pip install ".[train]" in a clone of replaysvc'
        )
