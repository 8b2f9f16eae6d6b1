"""One import or export: what the user asked for, how far it is, and what went wrong."""

import collections
import contextlib
import dataclasses
import fnmatch
import importlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from replaysvc_core.errors import InvalidInput, ReplayError
from replaysvc_core.fields.names import is_reward

T = TypeVar("T")
_ACTION = re.compile(r"actions?($|[./])")


class Unreadable(InvalidInput):
    """One file or episode cannot be imported. The others can."""

    def __init__(self, origin: str, problem: str, **details: Any) -> None:
        super().__init__(problem, **details)
        self.origin = origin


class Stop(ReplayError):
    """Nothing more can be done until the command or the installation changes.

    As with `Unreadable`, `details["ways"]` may list the `Way`s out.
    """


class Way(NamedTuple):
    """Flags that would let an import go on, with their values, and when they are the right ones."""

    flags: dict[str, str]
    when: str


class MissingExtra(Stop):
    """A format needs a package that is not installed."""


@contextlib.contextmanager
def blame(origin: str) -> Iterator[None]:
    """Turn whatever reading `origin` raises into an error that names it."""
    try:
        yield
    except (Unreadable, Stop):
        raise
    except InvalidInput as error:
        raise Unreadable(origin, str(error), **error.details) from error
    except FileNotFoundError as error:
        raise Unreadable(origin, f"it is missing ({error})") from error
    except PermissionError as error:
        raise Unreadable(origin, f"this user may not read it ({error})") from error
    except MemoryError as error:
        raise Unreadable(origin, f"a part of it does not fit in memory ({error})") from error
    # A damaged file makes HDF5, Arrow, FFmpeg and zipfile raise errors of almost any class.
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise Unreadable(origin, f"it is cut off or unreadable ({cause})") from error


def need(module: str, extra: str) -> Any:
    """A module that one of the extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"this format needs {module.partition('.')[0]}, which cannot be imported ({error}): "
            f'in a clone of replaysvc, run pip install ".[{extra}]"'
        ) from None


@dataclasses.dataclass(frozen=True)
class Options:
    """The user's choices for an import: which fields, under what names, and how episodes end."""

    # Names or patterns. A lone `*` stands for the fields that are imported by default.
    fields: tuple[str, ...] = ("*",)
    rename: dict[str, str] = dataclasses.field(default_factory=dict)
    # What a done flag means: "terminal", "ignore", or None for the format's usual reading.
    done: str | None = None
    time_limit: int | None = None
    # What the environment did after an episode's last step, in Gymnasium's words.
    autoreset: str | None = None
    # These override the format's layout, whose attributes have the same names.
    aligned: str | None = None
    episodes: str | None = None
    action: str | None = None
    reward: str | None = None
    terminal: str | None = None
    keep_axes: bool = False
    codec: str | None = None

    def picks(self, name: str, *, spare: bool = False) -> bool:
        return name in self.rename or any(
            not spare if pattern == "*" else matches(name, pattern) for pattern in self.fields
        )

    def is_action(self, name: str) -> bool:
        """By its old name or its new one, so that a field renamed to `action` is shifted."""
        return bool(_ACTION.match(name) or _ACTION.match(self.rename.get(name, "")))

    def is_reward(self, name: str) -> bool:
        return is_reward(name) or is_reward(self.rename.get(name, ""))


def mentions_action(name: str) -> bool:
    return bool({"action", "actions"} & set(re.split(r"[\W_]", name)))


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


class Job:
    """Collects the progress, the skipped files and the notes of one import or export."""

    def __init__(
        self, options: Options, on_skip: Callable[[Unreadable], None] = lambda _: None
    ) -> None:
        self.options = options
        self.skipped: set[str] = set()
        # The first arrays that were found, by their names in the source: dtype, and whole shape.
        self.arrays: dict[str, tuple[str, list[int]]] = {}
        # What the source says of itself, for the dataset's `about`.
        self.about: dict[str, Any] = {}
        self.about_bytes = 0
        # How the rows were aligned, where the files settled that.
        self.aligned: str | None = None
        self._on_skip = on_skip
        self._notes: collections.Counter[tuple[str, str, str]] = collections.Counter()
        self._rewards: dict[str, float] = collections.defaultdict(float)
        # For each loop that is under way, outermost first: items done, and items in all.
        self._loops: list[list[int]] = []

    def skip(self, origin: str, problem: str, **details: Any) -> None:
        # Every episode of a bad file fails for the same reason, which is told once.
        if origin not in self.skipped:
            self.skipped.add(origin)
            self._on_skip(Unreadable(origin, problem, **details))

    @contextlib.contextmanager
    def skipping(self, origin: str) -> Iterator[None]:
        """If the block cannot read `origin`, say so and go on after it."""
        try:
            with blame(origin):
                yield
        except Unreadable as error:
            self.skip(error.origin, str(error), **error.details)

    def note(
        self, text: str, counting: str = "", count: int = 1, *, reward: float = 0, way: str = ""
    ) -> None:
        """Something to tell once at the end, with totals of `counting` and of the `reward` lost.

        `way` says which flag would change it.
        """
        if count:
            self._notes[text, counting, way] += count
        if reward:
            self._rewards[text] += reward

    @property
    def notes(self) -> list[str]:
        lines = []
        for (text, counting, way), count in self._notes.items():
            line = f"{text} ({count:,} {counting}{'s' * (count != 1)})" if counting else text
            if text in self._rewards:
                line += f", and so was a reward of {self._rewards[text]:,.6g} in all"
            lines.append(f"{line}; {way}" if way else line)
        return lines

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


def by_number(name: str) -> list[str | int]:
    """A sort key that puts `demo_2` before `demo_10`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]
