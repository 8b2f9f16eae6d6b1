"""How an episode ends, by all of its flags, and whether those agree with where it was cut."""

import dataclasses

import numpy as np

from replaysvc.formats.columns import Column, Table, in_memory
from replaysvc.formats.job import Job, Way
from replaysvc.formats.names import Says, as_raised, says
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput

DONE_WAYS = [
    Way({"--done": "ignore"}, "episodes go on through them"),
    Way({"--done": "terminal"}, "each ends an episode"),
]


@dataclasses.dataclass
class Endings:
    """An episode's flags by their names: what each says, and whether it is raised at each step."""

    flags: dict[str, tuple[Says, Array]]

    @classmethod
    def taken_from(cls, table: Table, kinds: dict[str, Says], steps: int) -> "Endings":
        flags = {}
        for name, kind in kinds.items():
            raised = as_raised(name, kind, table.pop(name)).read()
            if len(raised) not in (steps, steps + 1):
                raise InvalidInput(f"{name!r} has {len(raised)} rows, for {steps} steps")
            # One for each observation tells of the step that led there.
            flags[name] = kind, raised[:steps] if kind is Says.FIRST else raised[-steps:][:steps]
        return cls(flags)

    def marks_last(self) -> bool:
        return (last := self._any(Says.LAST)) is not None and bool(last[-1:].any())

    def drop_last_step(self) -> None:
        """For a row that has only the final observation: its flags are the step's before it."""
        for name, (kind, raised) in self.flags.items():
            kept = raised[:-1].copy()
            kept[-1:] |= raised[-1] and kind is not Says.FIRST
            self.flags[name] = kind, kept

    def check(self, job: Job, *, strict: bool) -> None:
        """Refuse flags that end it early. Unless `strict`, only masks count."""
        for name, (kind, raised) in self.flags.items():
            first, may_be_goal = kind is Says.FIRST, kind in (Says.TERMINAL, Says.DONE, Says.ALIVE)
            # A recording may go on for some steps after a success or a time limit.
            early = raised[1:] if first else raised[:-1] & (~raised[1:] | (kind is Says.ALIVE))
            if not early.any() or (may_be_goal and job.options.done):
                continue
            if strict or kind is Says.ALIVE:
                what = "is 0" if kind is Says.ALIVE else "is set"
                raise InvalidInput(
                    f"{name!r} {what} at step {early.argmax() + first} of its {len(raised)}, which "
                    f"is not where the episode {'starts' if first else 'ends'}",
                    ways=DONE_WAYS if may_be_goal else [],
                )

    def settled(self, job: Job) -> tuple[Column | None, Column | None]:
        """Which steps are terminal or, if the flags cannot tell that, which are done."""
        sure = self._any(Says.TERMINAL, vague=False)
        dead, truncated = self._any(Says.ALIVE), self._any(Says.TRUNCATED)
        if sure is not None and dead is not None and (sure & ~dead).any():
            raise InvalidInput("its flags have a terminal step where its masks are not 0")
        if sure is not None:
            return in_memory(sure), None
        found = [dead, self._any(Says.TERMINAL), self._any(Says.DONE)]
        if (ended := next((flags for flags in found if flags is not None), None)) is None:
            return None, None
        ended = ended & ~truncated if truncated is not None else ended.copy()
        ended[-1:] &= len(ended) != job.options.time_limit
        if truncated is None and found[0] is None and found[1] is None:
            return None, in_memory(ended)
        return in_memory(ended), None

    def _any(self, wanted: Says, *, vague: bool = True) -> Array | None:
        """Flags are `vague` if only their layout, and not their name, makes them what they are."""
        found = [
            raised
            for name, (kind, raised) in self.flags.items()
            if kind is wanted and (vague or says(name) is not Says.DONE)
        ]
        return np.asarray(np.any(found, 0)) if found else None
