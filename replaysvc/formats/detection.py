"""Finds a source's data files and their format. Where a guess could shift rows, it asks."""

import collections
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from replaysvc.formats.containers.hdf5 import open_hdf5
from replaysvc.formats.containers.npz import open_npz
from replaysvc.formats.episode import MARK
from replaysvc.formats.job import Job, MissingExtra, Unreadable, blame, by_number
from replaysvc.formats.registry import FORMATS
from replaysvc.formats.tools import dreamerv3, episode_npz, minari
from replaysvc_client.errors import InvalidInput

_HDF5 = (".hdf5", ".h5", ".hdf")
_SUFFIXES = (".npz", ".zip", *_HDF5)
_DREAMER_NAME = re.compile(r".+-.+-\d+")
_DREAMER_KEYS = {"is_first", "is_last", "is_terminal", "discount"}
_TRANSITION_KEYS = {
    *("dones", "terminals", "terminated", "terminations"),
    *("done", "next_obs", "next_observation", "next_observations"),
}
_NO_SIGN = (
    "nothing in it shows whether an action led to its row's observation or was taken there: "
    "pass --format npz if it led there"
)
_HINTED_FOLDERS = 8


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
                guesses[path] = _guess(path)
        except Unreadable as error:
            broken[path] = str(error)
        except MissingExtra as error:
            missing = error
    if any(guess.doubt == _NO_SIGN for guess in guesses.values()):
        guesses = {p: g._replace(doubt=_NO_SIGN) if g.by_chance else g for p, g in guesses.items()}
    if not any(guess.formats for guess in guesses.values()):
        if missing:
            raise missing
        for path, problem in broken.items():
            job.skip(path.name, problem)
        if broken:
            return None
        if not (guesses and wanted):
            raise InvalidInput(_nothing_in(source))
        # The reader can say best what the files lack.
        return wanted, list(guesses)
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
    return None


def _candidates(source: Path) -> list[Path]:
    if source.is_file() or _is_zarr(source):
        return [source if source.name else source.resolve()]
    visible = (path for path in source.iterdir() if not path.name.startswith("."))
    return sorted(p for p in visible if (_is_zarr(p) if p.is_dir() else p.suffix in _SUFFIXES))


def _is_zarr(folder: Path) -> bool:
    # A store's segment has this layout too, and lies beside the rows that a repair saved.
    meta = folder / "meta"
    return (meta / "episode_ends").is_dir() and not (meta / "first_rows").is_dir()


def _guess(path: Path) -> Guess:
    if path.is_dir() or path.suffix == ".zip":
        return _guess_zarr(path)
    if path.suffix in _HDF5:
        return _guess_hdf5(path)
    return _guess_npz(path) if path.suffix == ".npz" or zipfile.is_zipfile(path) else Guess()


def _guess_npz(path: Path) -> Guess:
    if dreamerv3.NAME.fullmatch(path.stem):
        return Guess(("dreamerv3",))
    with zipfile.ZipFile(path) as file:
        keys = {name.removesuffix(".npy") for name in file.namelist()}
        if file.comment.startswith(MARK.encode()):
            return Guess(("npz",))
    if "stepid" in keys:
        return Guess(("dreamerv3",))
    if "observations" in keys and keys & {"terminals", "next_observations"}:
        return _guess_flat(keys, "ogbench")
    if episode_npz.CRAFTER_NAME.fullmatch(path.stem) or {"done", "discount", "semantic"} <= keys:
        return Guess(("crafter",))
    dreamer_name = _DREAMER_NAME.fullmatch(path.stem)
    time_steps = {"observation", "discount"} <= keys and not keys & {"is_first", "is_terminal"}
    if episode_npz.DRQV2_NAME.fullmatch(path.stem) and (time_steps or path.stem[0].isdigit()):
        return Guess(("drqv2",))
    if time_steps and not dreamer_name:
        return Guess(("drqv2", "npz"))
    possible = ("npz", "dreamerv3", "drqv2", "crafter")
    transitions = keys & _TRANSITION_KEYS
    if "is_first" in keys or ((keys & _DREAMER_KEYS or dreamer_name) and not transitions):
        return Guess(possible)
    if not keys & {"action", "actions", "reward", "rewards"}:
        return Guess()
    columns = open_npz(path).columns
    firsts = [columns[key].read(0, 1) for key in ("action", "reward") if key in columns]
    if "action" in keys and not transitions and not any(row.any() for row in firsts):
        return Guess(possible, by_chance=True)
    return Guess(possible, _NO_SIGN)


def _guess_hdf5(path: Path) -> Guess:
    with open_hdf5(path) as file:
        keys = set(file)
        demos = file["data"].keys() if hasattr(file.get("data"), "keys") else ()
        if any(name.startswith("demo") for name in demos):
            return Guess(("robomimic",))
    if "step_type" in keys:
        return Guess(("vd4rl",))
    return _guess_flat(keys, "d4rl") if {"observations", "actions"} <= keys else Guess()


def _guess_flat(keys: set[str], native: str) -> Guess:
    """D4RL and OGBench share their keys. `native` is the one that uses this kind of file."""
    if keys & {"timeouts", "next_observations"}:
        return Guess(("d4rl",))
    if ("rewards" in keys) == (native == "d4rl"):
        return Guess((native, "d4rl", "ogbench"))
    return Guess(
        ("d4rl", "ogbench"),
        "its terminals could be read in two ways: pass --format d4rl if they mark a step into a "
        "terminal state, or --format ogbench if they mark each episode's final observation",
    )


def _guess_zarr(path: Path) -> Guess:
    from replaysvc.formats.containers.zarr import Group

    group = Group(path)
    if not group.has("meta/episode_ends"):
        return Guess()
    if MARK in group.attributes():
        return Guess(("zarr",))
    if not group.has("data/is_first"):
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
        raise InvalidInput(f"{path.name} is ambiguous: {guesses[path].doubt}")
    (name, count), *rivals = votes.most_common()
    if rivals and rivals[0][1] == count:
        choices = " or ".join(f"--format {name}" for name in sorted(votes))
        raise InvalidInput(f"{source} holds files of several formats: pass {choices}")
    return name


def _files_of(name: str, guesses: dict[Path, Guess], asked: bool, job: Job) -> list[Path]:
    sure = [p for p, g in guesses.items() if g.formats[:1] == (name,) and not g.doubt]
    # Files that only could be read so are taken if that is all that --format can have meant.
    possible = [p for p, g in guesses.items() if name in g.formats and (g.doubt or not sure)]
    files = sure + possible if asked else sure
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


def _title(name: str) -> str:
    return f"in the format of {FORMATS[name].title} (--format {name})"


def _nothing_in(source: Path) -> str:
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
