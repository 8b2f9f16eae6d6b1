"""The names that people give their arrays, and what each kind of array says about episodes."""

import contextlib
import enum
import functools
import itertools
import re
from collections.abc import Collection

import numpy as np

from replaysvc.formats.columns import BLOCK_BYTES, Column, Table, rows_in
from replaysvc.formats.job import Job
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput

OBSERVATIONS = ("obs", "observations", "observation")
ACTIONS = ("action", "actions", "act", "acts")
REWARDS = ("reward", "rewards", "rew", "rews")
# Before an array's name, this names its twin: the values that it has after each step.
NEXT = "sample/next/"
# What was worked out or logged beside the observations, and must not pass for one.
EXTRAS = (
    r"(?i)(infos?|episode_returns?|returns?(_to_go)?|rtgs?|values|(vf|value)_preds|advantages?"
    r"|time_?stamps?|render_time|prev_(action|reward)s?|(final|terminal)_obs\w*|unroll_id"
    r"|all_action_probabilities|(is_)?success|fail|costs?)([/.].*)?"
)
_OBSERVATION_WORDS = (*OBSERVATIONS, "state", "states")
_TWIN = re.compile(
    r"(?:next|new)[_./ -]?(?P<before>.+)|(?P<after>[^/]+?)(?:[_. -]?(?:next|new|prime|tp1)|')"
    r"(?P<rest>/.*)?",
    re.IGNORECASE,
)
_ACTION_PART = re.compile(r"actions?[_. ](?!.*(prob|logp|mask|dist|space))(.+)", re.IGNORECASE)
# Twins that no name gives away are found by this many rows, which are looked for in so many.
_TRIAL_ROWS, _SEARCHED_ROWS = 24, 512
_ID = "_?(ids?|idx|index|indices|num|number|no)"


class Says(enum.Enum):
    """What an array with one value for each step tells, and the pattern of its names."""

    TERMINAL = "(is_)?terminat(eds?|ions?)|is_terminal|terms?"
    TRUNCATED = "(is_|infos?_)?(time_?limit_)?(truncat(eds?|ions?)|truncs?|time_?outs?)"
    # An end of any kind.
    LAST = "is_last|episode_terminals|dones_float|(episode|ep)_end|end_of_episode"
    # An end that may be either of the first two, or only mean success.
    DONE = "(is_|episode_|ep_)?(dones?|terminals?|finished|ended|game_over)(_flags?)?"
    # 0 where the step was terminal.
    ALIVE = "masks?|(not|non)_?(done|terminal)s?|continues?"
    FIRST = "is_first|is_init|(episode|ep)_starts?|new_episode|firsts?"
    EPISODE = f"(episode|ep|eps|traj|trajectory|rollout|trial|demo)({_ID})?|episodes"
    ENVIRONMENT = f"(env|worker|agent|actor){_ID}|env"
    STEP = f"(episode_|ep_)?(time_?)?steps?({_ID}|_count)?|t|frame_(idx|index)"
    # Some set it on an episode's last step, and some on its first.
    RESET = "(is_)?resets?(_buf)?"


ENDINGS = (Says.TERMINAL, Says.TRUNCATED, Says.LAST, Says.DONE, Says.ALIVE)


def plain(name: str) -> str:
    """`Episode ID`, `episodeId` and `episode-id` as `episode_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.sub(r"[\W_]+", "_", words).strip("_")


def says(name: str) -> Says | None:
    return next((kind for kind in Says if re.fullmatch(kind.value, plain(name))), None)


def is_single(column: Column) -> bool:
    return column.shape in ((), (1,))


def as_raised(name: str, kind: Says, column: Column) -> Column:
    """For each row, whether its flag is raised. An empty cell is not."""
    if not is_single(column):
        raise InvalidInput(
            f"{name!r} has {list(column.shape)} flags for each step, as it would with an axis of "
            "environments: save each environment's steps apart, or one after another"
        )
    if column.dtype.kind not in "biuf":
        raise InvalidInput(f"{name!r} should hold true or false, but holds {column.dtype.name}")

    def raised(rows: Array) -> Array:
        values = np.nan_to_num(rows.reshape(-1), nan=kind is Says.ALIVE)
        if kind is Says.ALIVE:
            return np.asarray(values == 0)
        if (odd := values[(values != 0) & (values != 1)]).size:
            raise InvalidInput(f"{name!r} should hold only 0 and 1, but has {odd[0]}")
        return values.astype(bool)

    return column.map(raised)


def twin_of(name: str, names: Collection[str]) -> str | None:
    """The array whose next values this one has by its name, as `states` for `next_states`."""
    if not (match := _TWIN.fullmatch(name)):
        return None
    stem = match["before"] or match["after"] + (match["rest"] or "")
    root, slash, rest = stem.partition("/")
    roots = [root, f"{root}s", root.removesuffix("s"), f"{root}_t"]
    roots += _OBSERVATION_WORDS if root.lower() in _OBSERVATION_WORDS else ()
    lowered = {other.lower(): other for other in names}
    found = (lowered.get(f"{root}{slash}{rest}".lower()) for root in roots)
    return next(filter(None, found), None)


def respelled(table: Table, job: Job) -> Table:
    """A table of unknown origin, with the usual spellings of its main arrays."""
    options, result = job.options, dict(table)
    named = {*options.rename, options.action, options.reward, options.terminal}
    for name in (name for name in table if name not in named):
        word, step = plain(name), re.sub(r"^next[./]", "", name)
        if word != name and word in (*OBSERVATIONS, *ACTIONS, *REWARDS) and word not in table:
            result[word] = result.pop(name)
        elif step != name and (step in REWARDS or says(step) in ENDINGS):
            # As in TorchRL, where those outside `next` are of the step before.
            result[step] = result.pop(name)
    if not (options.action or any(name.partition("/")[0] in ACTIONS for name in result)):
        for part in filter(None, map(_ACTION_PART.fullmatch, table.keys() - named)):
            result[f"action/{part[2]}"] = result.pop(part[0])
    return result


def with_twins(table: Table, job: Job, *, by_values: bool) -> Table:
    """The table with each twin under `NEXT` and the name of the array that it follows."""
    result = dict(table)
    for name in table:
        base = None if name in job.options.rename else twin_of(name, table)
        if base is None or name.startswith(NEXT):
            continue
        if says(base) in ENDINGS or base.partition("/")[0] in (*ACTIONS, *REWARDS):
            job.note(f"{name!r} was left out, since the next row's {base!r} has the same")
            del result[name]
        elif (table[name].shape, table[name].rows) != (table[base].shape, table[base].rows):
            raise InvalidInput(f"{name!r} is not shaped as {base!r}, whose next values it names")
        else:
            result[NEXT + base] = result.pop(name)
    if by_values and not any(name.startswith(NEXT) for name in result):
        for name, base in _leading(result, job).items():
            job.note(f"{name!r} has the next values of {base!r}, and was used as such")
            result[NEXT + base] = result.pop(name)
    return result


def _leading(table: Table, job: Job) -> dict[str, str]:
    """The arrays whose first rows come again in another, further on."""
    options = job.options
    names = [
        name
        for name, column in table.items()
        if column.rows > 4
        and (column.dtype.kind == "f" or (column.dtype.kind in "iu" and column.shape))
        and not (says(name) or name in options.rename or re.fullmatch(EXTRAS, name))
        and name not in (options.action, options.reward)
        and name.partition("/")[0] not in (*ACTIONS, *REWARDS)
    ]

    @functools.cache
    def start(name: str) -> list[bytes]:
        # What cannot be read is refused later, if it is picked.
        with contextlib.suppress(InvalidInput):
            rows = min(
                _SEARCHED_ROWS, max(_TRIAL_ROWS, rows_in(BLOCK_BYTES, table[name].row_bytes))
            )
            return [row.tobytes() for row in table[name].read(0, rows)]
        return []

    found: dict[str, str] = {}
    for base, name in itertools.permutations(names, 2):
        one, other = table[base], table[name]
        if (one.rows, one.shape) != (other.rows, other.shape) or {name, base} & {
            *found,
            *found.values(),
        }:
            continue
        places, first = {row: at for at, row in enumerate(start(base))}, start(name)[:_TRIAL_ROWS]
        # Single numbers, such as two ramps, may meet by chance anywhere but in the next row.
        lags = [places.get(row, 0) - at for at, row in enumerate(first)]
        later = sum(lag > 0 if one.shape else lag == 1 for lag in lags)
        is_varied = len(places) > 0.9 * len(start(base))
        if is_varied and later > 0.6 * len(first):
            found[name] = base
    return found
