"""The order of files and episodes."""

import re


def by_number(name: str) -> list[str | int]:
    """A sort key that puts `demo_2` before `demo_10`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]
