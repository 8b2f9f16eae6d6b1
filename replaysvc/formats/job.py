"""One import or export: what the user asked for, how far it is, and what it has to tell them."""

import collections
import contextlib
import dataclasses
import fnmatch
import re
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from .problems import Unreadable, blame

T = TypeVar("T")
_ACTION = re.compile(r"actions?($|[./])")


@dataclasses.dataclass(frozen=True)
class Options:
    # Names or patterns. A lone `*` stands for the fields that are imported by default.
    fields: tuple[str, ...] = ("*",)
    rename: dict[str, str] = dataclasses.field(default_factory=dict)
    # What a done flag means: "terminal", "ignore", or None for the format's usual reading.
    done: str | None = None
    time_limit: int | None = None

    def picks(self, name: str, *, spare: bool = False) -> bool:
        return name in self.rename or any(
            not spare if pattern == "*" else matches(name, pattern) for pattern in self.fields
        )

    def is_action(self, name: str) -> bool:
        """By its old name or its new one, so that a field renamed to `action` is shifted."""
        return bool(_ACTION.match(name) or _ACTION.match(self.rename.get(name, "")))

    def is_reward(self, name: str) -> bool:
        return "reward" in (name, self.rename.get(name))


def mentions_action(name: str) -> bool:
    return bool({"action", "actions"} & set(re.split(r"[\W_]", name)))


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


class Job:
    def __init__(
        self, options: Options, on_skip: Callable[[str, str], None] = lambda *_: None
    ) -> None:
        self.options = options
        self.skipped: set[str] = set()
        self._on_skip = on_skip
        self._notes: collections.Counter[tuple[str, str]] = collections.Counter()
        # For each loop that is under way, outermost first: items done, and items in all.
        self._loops: list[list[int]] = []

    def skip(self, origin: str, problem: str) -> None:
        # Every episode of a bad file fails for the same reason, which is told once.
        if origin not in self.skipped:
            self.skipped.add(origin)
            self._on_skip(origin, problem)

    @contextlib.contextmanager
    def skipping(self, origin: str) -> Iterator[None]:
        """If the block cannot read `origin`, say so and go on after it."""
        try:
            with blame(origin):
                yield
        except Unreadable as error:
            self.skip(error.origin, str(error))

    def note(self, text: str, counting: str = "", count: int = 1) -> None:
        """Something to tell once at the end, with a total of `counting` if that is given."""
        if count:
            self._notes[text, counting] += count

    @property
    def notes(self) -> list[str]:
        return [
            f"{text} ({count:,} {counting}{'s' * (count != 1)})" if counting else text
            for (text, counting), count in self._notes.items()
        ]

    def each(self, items: Collection[T]) -> Iterator[T]:
        """The items, counted towards `fraction`."""
        depth, loop = len(self._loops), [0, len(items)]
        self._loops.append(loop)
        for loop[0], item in enumerate(items):
            yield item
            # An inner loop that an error ended is still listed.
            del self._loops[depth + 1 :]
        del self._loops[depth:]

    @property
    def fraction(self) -> float:
        fraction = 0.0
        for done, total in reversed(self._loops):
            fraction = (done + fraction) / max(1, total)
        return fraction
