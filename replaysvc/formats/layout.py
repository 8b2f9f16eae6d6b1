"""What a row of the table of formats can say: where episodes are, and what each array is."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from replaysvc.formats.columns import Table
from replaysvc.formats.job import Job, Options
from replaysvc.formats.names import ENDINGS, Says, is_single, respelled, says, with_twins
from replaysvc.formats.splitting import Piece

Names = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a tool saves episodes. Of each tuple of names, the first that a file has is used."""

    # As `--episodes` takes it; also "suffixes", "shards", "chunks" or "records". None is for the
    # reader to see.
    episodes: str | None
    # "to" if a row has the action that led to it, "from" if it has the one taken there and what
    # came of that, and "action" if only the action is the one taken there. None is as above.
    aligned: str | None
    # For episodes end to end, the group that has their arrays.
    root: str = ""
    # With no observations, every array keeps its name, and that tells what it is.
    observations: Names = ()
    # Whether anyone may have named the arrays, so that each name and each filler is a clue.
    guesses: bool = False
    action: Names = ()
    reward: Names = ()
    # Flags, for each step or for the whole episode, where `names` would not know them or would take
    # them otherwise: of terminal states, of any end, and of ends that are terminal on request.
    terminal: Names = ()
    last: Names = ()
    done: Names = ()
    # Patterns of the other arrays: those that are observations too, those left out unless asked
    # for, those that tell what came of a step, and those never read.
    observed: str = ""
    spare: str = ""
    outcomes: str = ""
    ignored: str = ""
    # Pictures with their channels first are "moved", "usually" so shaped, or "kept" as they are.
    axes: str = "moved"
    # Whether a row that is flagged last, and has only zeros for its step, has no step.
    pads_last: bool = False
    # Whether single values that are too long for a tag are stored unasked.
    keeps_values: bool = False
    # Mends an episode's arrays, or adds to its tags, before they are read.
    prepare: Callable[[Piece, Job], None] | None = None
    # The reading from which stored episodes' ids are made, if it is another.
    formerly: "Layout | None" = None

    def steered(self, options: Options) -> "Layout":
        """The layout with what the user's flags say in place of its own."""
        named: dict[str, Any] = {
            key: (name,)
            for key in ("action", "reward", "terminal")
            if (name := getattr(options, key))
        }
        layout = dataclasses.replace(self, **named, episodes=options.episodes or self.episodes)
        if options.aligned in (None, self.aligned):
            return layout
        formerly = layout.formerly or dataclasses.replace(layout, aligned=self.aligned or "to")
        return dataclasses.replace(layout, aligned=options.aligned, formerly=formerly)

    def kinds(self, table: Table, job: Job) -> dict[str, Says]:
        """What its arrays say about episodes. One that the user renames says nothing."""
        how, _, bounds = (self.episodes or "").partition(":")
        own = dict.fromkeys(self.done, Says.DONE) | dict.fromkeys(self.last, Says.LAST)
        own |= dict.fromkeys(self.terminal, Says.TERMINAL)
        found = {}
        for name, column in table.items():
            kind = None if name in job.options.rename else says(name)
            if kind is Says.TERMINAL and job.options.terminal:
                kind = Says.DONE
            if not (kind in (*ENDINGS, Says.FIRST) or self.guesses):
                kind = None
            # A mask may be a picture, and a time any number.
            may_be_other = kind not in (*ENDINGS, Says.FIRST) or kind is Says.ALIVE
            is_time = kind is Says.STEP and column.dtype.kind not in "iu"
            if is_time or (may_be_other and not is_single(column)):
                kind = None
            if name in bounds.split(",") and not (how == "last" and kind in ENDINGS):
                kind = {"last": Says.LAST, "first": Says.FIRST, "index": Says.EPISODE}.get(how)
            if kind := own.get(name, kind):
                found[name] = kind
        return found

    def tidied(self, table: Table, job: Job, *, again: bool = False) -> Table:
        """The arrays that are read, with the usual spellings, and with twins named as such."""
        bounds = (self.episodes or "").partition(":")[2].split(",")
        ignored = [n for n in table if re.fullmatch(self.ignored, n) and n not in bounds]
        if ignored:
            roots = dict.fromkeys(name.partition("/")[0] for name in ignored)
            job.note(f"left out, since the format needs none of it: {', '.join(roots)}")
        table = {name: column for name, column in table.items() if name not in ignored}
        table = respelled(table, job) if self.guesses else table
        by_values = self.guesses and self.aligned in (None, "from") and not again
        return with_twins(table, job, by_values=by_values)
