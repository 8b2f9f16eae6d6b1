"""What a field's name implies, and the names that a read may give beside those of fields."""

import re
from collections.abc import Iterable

FLAGS = ("is_first", "is_last", "is_terminal")
# Gymnasium's words for how a step ended, which a row may give in place of those flags.
ENDINGS = ("terminated", "truncated")
SCALARS = (*FLAGS, "reward")
ROLES = ("observation", "action", "extra", "log")
STEP_ID, PRIORITY = "sample/step_id", "sample/priority"
# In an upload, the priority of the step that led to each row, which is that of the row before.
STEP_PRIORITY = "sample/step_priority"
# Before a field's name, this names the flags that say which rows have a value for it.
SET = "sample/set/"
# And this names the length of each row's value, where that varies.
SIZE = "sample/size/"
_REWARDS = ("reward", "rewards")
_LOGPROB = re.compile(r"(action_)?log(p|_?probs?)(/.*)?")


def is_named(field: str, names: Iterable[str]) -> bool:
    """A name stands for the fields under it too, as `obs` does for `obs/pixels`."""
    return any(field == name or field.startswith(f"{name}/") for name in names)


def guess_role(name: str) -> str:
    parts = name.split("/")
    if parts[0] == "log" or any(part.startswith("log_") for part in parts):
        return "log"
    if parts[0] in ("action", "actions"):
        return "action"
    if parts[0] in (*FLAGS, *ENDINGS, *_REWARDS, "discount", "logprob"):
        return "extra"
    return "observation"


def is_reward(name: str) -> bool:
    """Whether this is the name of the reward, or of one agent's or one term's."""
    return name.partition("/")[0] in _REWARDS


def goes_with_action(name: str, role: str) -> bool:
    """Whether a field is an action, or the probability with which that was chosen."""
    return role == "action" or bool(_LOGPROB.fullmatch(name))


def is_outcome(name: str, role: str) -> bool:
    """Whether a field tells of the step that led to its row, so that row 0 has only a filler."""
    of_step = is_reward(name) or name.partition("/")[0] == "discount"
    return of_step or goes_with_action(name, role)
