"""Finds a source's data files and their format. Where a guess could shift rows, it asks."""

import collections
import contextlib
import fnmatch
import itertools
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaysvc.formats.columns import flag
from replaysvc.formats.containers import HDF5_SUFFIXES, Tree, open_tree, tfrecord
from replaysvc.formats.containers.table import TABLE_SUFFIXES, open_lance
from replaysvc.formats.episode import MARK
from replaysvc.formats.job import Job, MissingExtra, Unreadable, Way, blame, by_number
from replaysvc.formats.layouts import ANY, CRAFTER_NAME, DRQV2_NAME, FORMATS
from replaysvc.formats.names import Says, respelled, says, twin_of
from replaysvc.formats.reader import find_groups
from replaysvc.formats.splitting import CHUNK_NAME
from replaysvc.formats.tools import minari
from replaysvc_core.errors import InvalidInput

_SUFFIXES = (".npz", ".zip", ".arrow", *HDF5_SUFFIXES)
# Formats that are known and not read, by a pattern of their files' names.
_NOT_READ = {
    r".*\.tfrecord.*": "has TFRecord files without the features.json that describes them as RLDS",
    r".*\.(bag|mcap|db3)": "is a ROS bag or MCAP, which is not read, since its topics must first "
    "be put on one clock: convert it to LeRobot, or call add_episode",
    r".*\.(xlsx?|ods)": "is a spreadsheet, which is not read: save it as CSV",
    r".*\.(pkl|pickle|pt|pth)(\.gz)?": "is pickled, and nothing is ever unpickled, since that runs "
    "code: load it yourself and call add_episode, or save its arrays as .npz",
}
_DREAMER_NAME = re.compile(r".+-.+-\d+")
_DREAMER_KEYS = {"is_first", "is_last", "is_terminal", "discount"}
_LISTS = {"episode_ends", "episode_lengths"}
_NO_SIGN = (
    "nothing in it shows whether an action led to its row's observation or was taken there: "
    "pass --format npz if it led there"
)
_PLAIN = "arrays"
_HINTED_FOLDERS = _TRIAL_EPISODES = 8
_POINTER, _SEARCHED_FILES = b"version https://git-lfs", 100_000


class Guess(NamedTuple):
    """The formats that a file could have, likeliest first. `doubt` says why one must be named."""

    # Those that it can be read as, the likeliest first. There is none for a side file.
    formats: tuple[str, ...] = ()
    # Why only --format can settle it.
    doubt: str = ""
    # Its only sign is a zero action in row 0, which holds only if the other files have it too.
    by_chance: bool = False


def detect(source: Path, wanted: str | None, job: Job) -> tuple[str, list[Path]] | None:
    """The format, and what to give its reader, oldest first. None if all had to be skipped."""
    if not source.exists():
        raise InvalidInput(f"{source} does not exist")
    if found := _whole_folder(source):
        if wanted not in (None, found[0]):
            raise InvalidInput(f"{source} is {_title(found[0])}, not {wanted}")
        return found[0], [found[1]]
    guesses: dict[Path, Guess] = {}
    broken: dict[Path, str] = {}
    missing = None
    for path in _candidates(source):
        try:
            with blame(path.name):
                guesses[path] = _guess(path, job)
        except Unreadable as error:
            broken[path] = str(error)
        except MissingExtra as error:
            missing = error
    if any(guess.doubt == _NO_SIGN for guess in guesses.values()):
        guesses = {p: g._replace(doubt=_NO_SIGN) if g.by_chance else g for p, g in guesses.items()}
    if not any(guess.formats for guess in guesses.values()):
        # Tables are looked for last, since logs lie beside the files of most formats.
        if not broken and wanted in (None, "table") and (tables := _tables(source, job)):
            return "table", tables
        if missing:
            raise missing
        for path, problem in broken.items():
            job.skip(path.name, problem)
        if broken:
            return None
        readable = [path for path in guesses if path.is_dir() or path.suffix in _SUFFIXES]
        if not ((guesses and wanted) or readable):
            raise InvalidInput(_nothing_in(source))
        # The reader can say best what the files lack.
        return (wanted, list(guesses)) if wanted else (_PLAIN, readable)
    if missing:
        job.note(f"HDF5 files were passed over: {missing}")
    name = wanted or _vote(source, guesses)
    files = _files_of(name, guesses, bool(wanted), job)
    suffixes = {path.suffix for path in files}
    for path, problem in broken.items():
        if path.suffix in suffixes:
            # The reader fails on it again, and so knows of the gap between its neighbours.
            files.append(path)
        elif path.suffix != ".zip" or path.name.endswith(".zarr.zip"):
            job.skip(path.name, problem)
    return name, sorted(files, key=lambda path: by_number(path.name))


def _whole_folder(source: Path) -> tuple[str, Path] | None:
    if (source / "meta" / "info.json").is_file():
        return "lerobot", source.resolve()
    data = source.parent if source.name == minari.MAIN_FILE else source
    for folder in (data / "data", data):
        described = (folder / minari.METADATA).is_file() and any(folder.glob("[0-9]*/part-*"))
        if described or (folder / minari.MAIN_FILE).is_file():
            return "minari", folder.resolve()
    folder = source.parent if tfrecord.SHARD.fullmatch(source.name) else source
    # TensorFlow Datasets has a folder for each version.
    found = [*folder.glob(tfrecord.FEATURES)] or [*folder.glob(f"[0-9]*/{tfrecord.FEATURES}")]
    if len(found) == 1 and any(found[0].parent.glob("*.tfrecord*")):
        return "rlds", found[0].parent.resolve()
    tables = [source] if source.suffix == ".lance" else [*source.glob("*.lance")]
    tables = [table for table in tables if not table.stem.endswith("_episodes")]
    if len(tables) == 1 and tables[0].is_dir():
        with blame(tables[0].name):
            names = open_lance(tables[0]).schema.names
        if tables[0].with_name(f"{tables[0].stem}_videos.lance").exists():
            raise InvalidInput(
                f"{source} is stable-worldmodel's lance_video, which is not read: "
                "convert it to that tool's plain lance"
            )
        is_known = {"episode_idx", "step_idx"} <= set(names)
        return "stable-worldmodel" if is_known else "table", tables[0].resolve()
    return None


def _tables(source: Path, job: Job) -> list[Path]:
    """In a folder, those that have an action, or cannot be read and so should be named."""
    if source.is_file():
        return [source] * (source.suffix.lower() in TABLE_SUFFIXES)
    suffixes, tables = set(TABLE_SUFFIXES) - {".json", ".lance"}, []
    paths = (path for path in source.glob("[!.]*") if path.suffix.lower() in suffixes)
    for path in sorted(paths, key=lambda path: by_number(path.name)):
        try:
            names = respelled(open_tree(path).table(), job)
        except MissingExtra:
            raise
        except Exception:
            names = dict.fromkeys(ANY.steered(job.options).action, flag(0))
        if any(name.partition("/")[0] in ANY.steered(job.options).action for name in names):
            tables.append(path)
        else:
            job.note("tables without a column of actions were passed over", "file")
    return tables


def _bearing(keys: set[str]) -> set[str]:
    """The names that tell of transitions, or of where episodes are."""
    told = {key for key in keys if says(key) not in (None, Says.STEP, Says.RESET, Says.ENVIRONMENT)}
    return told | (keys & _LISTS) | {key for key in keys if twin_of(key, keys)}


def _candidates(source: Path) -> list[Path]:
    is_group = any((source / name).is_file() for name in (".zgroup", "zarr.json"))
    if (
        source.is_file()
        or _is_zarr(source)
        or (is_group and not (source / "meta/first_rows").is_dir())
    ):
        return [source if source.name else source.resolve()]
    visible = (path for path in source.iterdir() if not path.name.startswith("."))
    return sorted(p for p in visible if (_is_zarr(p) if p.is_dir() else p.suffix in _SUFFIXES))


def _is_zarr(folder: Path) -> bool:
    # A store's segment has this layout too, and lies beside the rows that a repair saved.
    meta = folder / "meta"
    return (meta / "episode_ends").is_dir() and not (meta / "first_rows").is_dir()


def _guess(path: Path, job: Job) -> Guess:
    if path.suffix.lower() in TABLE_SUFFIXES:
        return Guess()
    if CHUNK_NAME.fullmatch(path.stem) and path.suffix == ".npz":
        return Guess(("dreamerv3",))
    if not (path.is_dir() or path.suffix in _SUFFIXES or zipfile.is_zipfile(path)):
        return Guess()
    if any(re.fullmatch(pattern, path.name) for pattern in _NOT_READ):
        return Guess()
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as file:
            if file.comment.startswith(MARK.encode()):
                return Guess(("npz",))
    tree = open_tree(path)
    signed = [
        name
        for name, known in FORMATS.items()
        if known.signs
        and path.suffix in known.suffixes
        and all(_has(tree, sign) for sign in known.signs)
    ]
    if signed:
        return Guess(tuple(signed))
    keys = set(tree.children())
    if path.is_dir() or path.suffix == ".zip":
        guess = _guess_zarr(tree)
    elif path.suffix in (*HDF5_SUFFIXES, ".arrow"):
        guess = _guess_flat(keys, "d4rl")
    else:
        guess = _guess_npz(path, tree)
    layout = ANY.steered(job.options)
    has_action = any(_has(tree, name) for name in layout.action) or find_groups(layout, tree)
    if guess.doubt and job.options.aligned and guess.doubt != _NO_SIGN and "zarr" in guess.formats:
        return Guess(("zarr" if job.options.aligned == "to" else "diffusion-policy",))
    return Guess((_PLAIN,), _NO_SIGN) if has_action and not guess.formats else guess


def _has(tree: Tree, sign: str, group: str = "") -> bool:
    """Whether a path is there. Of the names that a pattern matches, only the first is tried."""
    part, _, rest = sign.partition("/")
    name = next((child for child in tree.children(group) if fnmatch.fnmatchcase(child, part)), None)
    if name is None:
        return (
            not rest and "*" not in part and tree.value(f"{group}/{part}".lstrip("/")) is not None
        )
    return not rest or _has(tree, rest, f"{group}/{name}".lstrip("/"))


def _guess_npz(path: Path, tree: Tree) -> Guess:
    keys = set(tree.children())
    if "stepid" in keys:
        return Guess(("dreamerv3",))
    if (guess := _guess_flat(keys, "ogbench")).formats:
        return guess
    if CRAFTER_NAME.fullmatch(path.stem) or {"done", "discount", "semantic"} <= keys:
        return Guess(("crafter",))
    dreamer_name = _DREAMER_NAME.fullmatch(path.stem)
    time_steps = {"observation", "discount"} <= keys and not keys & {"is_first", "is_terminal"}
    if DRQV2_NAME.fullmatch(path.stem) and (time_steps or path.stem[0].isdigit()):
        return Guess(("drqv2",))
    if time_steps and not dreamer_name:
        return Guess(("drqv2", "npz"))
    possible = ("npz", "dreamerv3", "drqv2", "crafter")
    transitions = _bearing(keys) - _DREAMER_KEYS - {"mask", "masks"}
    if "is_first" in keys or ((keys & _DREAMER_KEYS or dreamer_name) and not transitions):
        # RLDS has the same flags, beside the action that is taken at each row.
        if dreamer_name or not _acts_at_starts(tree):
            return Guess(possible, by_chance=not dreamer_name)
        return Guess(possible, _NO_SIGN)
    if not keys & {"action", "actions", "reward", "rewards"}:
        return Guess()
    firsts = [c.read(0, 1) for key in ("action", "reward") for c in tree.table(key).values()]
    rows = {
        column.rows for key in (*ANY.observations, "action") for column in tree.table(key).values()
    }
    if (
        "action" in keys
        and len(rows) == 1
        and not _bearing(keys)
        and not any(row.any() for row in firsts)
    ):
        return Guess(possible, by_chance=True)
    return Guess(possible, _NO_SIGN)


def _acts_at_starts(tree: Tree) -> bool:
    """Whether one of the first episodes has an action in its first row, which nothing led to."""
    action, flags = (tree.table(key).get("") for key in ("action", "is_first"))
    if not action or action.dtype.kind not in "biuf":
        return False
    starts = flags.true_rows()[:_TRIAL_EPISODES].tolist() if flags else []
    return any(np.nan_to_num(action.read(row, row + 1)).any() for row in sorted({0, *starts}))


def _guess_flat(keys: set[str], native: str) -> Guess:
    """D4RL and OGBench share their keys. `native` is the one that uses this kind of file."""
    if not {"observations", "actions", "terminals"} <= keys:
        return Guess()
    if _bearing(keys) - {"terminals", "timeouts", "next_observations", "masks"}:
        return Guess((_PLAIN, "d4rl", "ogbench"), _NO_SIGN)
    if keys & {"timeouts", "next_observations"}:
        return Guess(("d4rl",))
    if ("rewards" in keys) == (native == "d4rl"):
        return Guess((native, "d4rl", "ogbench"))
    return Guess(
        ("d4rl", "ogbench"),
        "its terminals could be read in two ways: pass --format d4rl if they mark a step into a "
        "terminal state, or --format ogbench if they mark each episode's final observation",
    )


def _guess_zarr(group: Tree) -> Guess:
    if not _has(group, "meta/episode_ends"):
        return Guess()
    if group.value(MARK) is not None:
        return Guess(("zarr",))
    if not _has(group, "data/is_first"):
        return Guess(("diffusion-policy",))
    return Guess(
        ("zarr", "diffusion-policy"),
        "it has Diffusion Policy's layout but Dreamer's flags: pass --format zarr if each action "
        "led to its row's observation, or --format diffusion-policy if it was taken there",
    )


def _vote(source: Path, guesses: dict[Path, Guess]) -> str:
    """The format of most files."""
    votes = collections.Counter(g.formats[0] for g in guesses.values() if g.formats and not g.doubt)
    if not votes:
        path = next(path for path, guess in guesses.items() if guess.doubt)
        if guesses[path].doubt == _NO_SIGN:
            # The reader looks closer, and asks if it must.
            return _PLAIN
        ways = [
            Way({"--format": name}, f"it is {FORMATS[name].title}'s")
            for name in guesses[path].formats
        ]
        raise InvalidInput(f"{path.name} is ambiguous: {guesses[path].doubt}", ways=ways)
    (name, count), *rivals = votes.most_common()
    if rivals and rivals[0][1] == count:
        choices = " or ".join(f"--format {name}" for name in sorted(votes))
        raise InvalidInput(
            f"{source} holds files of several formats: pass {choices}",
            ways=[
                Way({"--format": option}, f"you want those of {FORMATS[option].title}")
                for option in sorted(votes)
            ],
        )
    return name


def _files_of(name: str, guesses: dict[Path, Guess], asked: bool, job: Job) -> list[Path]:
    sure = [p for p, g in guesses.items() if g.formats[:1] == (name,) and not g.doubt]
    # Files that only could be read so are taken if that is all that --format can have meant.
    possible = [p for p, g in guesses.items() if name in g.formats and (g.doubt or not sure)]
    files = sure + possible if asked else sure
    if name == _PLAIN:
        files = [p for p, g in guesses.items() if g.formats and (asked or g.doubt == _NO_SIGN)]
    if not files:
        path, guess = next(item for item in guesses.items() if item[1].formats)
        raise InvalidInput(f"{path.name} is {_title(guess.formats[0])}, not {name}")
    for path in sorted(guesses.keys() - set(files)):
        guess = guesses[path]
        if not guess.formats:
            continue
        if asked:
            job.note("files of other formats were passed over", "file")
        else:
            unlike = f"it is {_title(guess.formats[0])}, unlike the other files"
            job.skip(path.name, guess.doubt or unlike)
    return files


def lfs_pointers(source: Path) -> list[Path]:
    """The files under it that Git LFS has not downloaded. Look only once something has failed."""
    pointers = []
    for path in itertools.chain([source], itertools.islice(source.rglob("*"), _SEARCHED_FILES)):
        with contextlib.suppress(OSError):
            is_small = ".git" not in path.parts and path.is_file() and path.stat().st_size < 1024
            pointers += [path] * (is_small and path.read_bytes().startswith(_POINTER))
    return pointers


def _title(name: str) -> str:
    return f"in the format of {FORMATS[name].title} (--format {name})"


def _nothing_in(source: Path) -> str:
    nearby = (source.glob(pattern) for pattern in ("*", "*/*", "*/*/*"))
    for path in itertools.chain([source], *nearby):
        for pattern, problem in _NOT_READ.items():
            if re.fullmatch(pattern, path.name) and (
                path.parent == source or "pkl" not in pattern or path == source
            ):
                return f"{source} {problem}"
    if source.is_file():
        return f"{source} is in no format that can be imported; --help lists them"
    folders = []
    for folder in sorted(path for path in source.glob("[!.]*") if path.is_dir()):
        try:
            if _whole_folder(folder) or _candidates(folder):
                folders.append(str(folder))
        except OSError:
            continue
    more = ", ..." * (len(folders) > _HINTED_FOLDERS)
    hint = f"; these do: {', '.join(folders[:_HINTED_FOLDERS])}{more}" if folders else ""
    return f"{source} holds no .npz files of episodes, nor any other format that is known{hint}"
