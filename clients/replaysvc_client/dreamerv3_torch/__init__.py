"""A drop-in that keeps dreamerv3-torch's episodes in a replay server."""

from __future__ import annotations

import atexit
import collections
import contextlib
import dis
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from replaysvc_client import Dataset, InvalidInput
from replaysvc_client._adapters import Adapter, Connection, WholeBatches, tensor_fields
from replaysvc_client._adapters.origin import callers
from replaysvc_client.dreamerv3_torch._run_folder import RunFolder
from replaysvc_core.arrays import Columns
from replaysvc_core.checks import brief, check_name

log = logging.getLogger("replaysvc")


__all__ = ["install"]
_FUNCTIONS = (
    "add_to_cache",
    "erase_over_episodes",
    "from_generator",
    "load_episodes",
    "sample_episodes",
    "save_episodes",
)


def install(
    tools: ModuleType,
    url: str | os.PathLike[str] | None = None,
    *,
    store: str | os.PathLike[str] | None = None,
    name: str | None = None,
    keep_npz: bool = False,
    **run: Any,
) -> Adapter:
    """Point the episode functions of `tools`, and dreamer.py's `count_steps`, at a store.

    Call this first in `main()`. Each log folder gets two datasets of its own. Nothing is sent until
    the run counts its steps. If that has happened before this call, a resumed run raises.

    Args:
        tools: dreamerv3-torch's module of that name.
        url: The server's URL, or a directory. By default `REPLAYSVC_STORE`.
        store: Another name for `url`, as the other adapters have it.
        name: What the datasets' names start with. By default the log folder's name.
        keep_npz: Also save each episode as a file. Otherwise steps beyond `dataset_size` are erased
            for good.
        run: The other keywords that all adapters take. A log folder always resumes its own.

    Returns:
        The training dataset's `name`, `state_dict`, `load_state_dict` and `reset`.
    """
    if missing := [key for key in _FUNCTIONS if not callable(getattr(tools, key, None))]:
        raise InvalidInput(
            f"tools must be dreamerv3-torch's tools module, but {brief(tools)} lacks {missing}"
        )
    if name is not None:
        check_name(name, "name")
    scripts = _scripts(tools)
    if not scripts:
        raise InvalidInput(
            "found no count_steps to replace, so a resumed run would start from step 0: "
            "call install inside main() of dreamer.py, as its first line"
        )
    run["resume"] = True
    connection = Connection("dreamerv3-torch", 0, store=store or url, **run)
    functions = {key: getattr(tools, key) for key in _FUNCTIONS}
    functions["count_steps"] = scripts[0]["count_steps"]
    originals = {key: _unhook(key, function) for key, function in functions.items()}
    hooks = _Hooks(connection, originals, name, keep_npz, _has_counted())
    for key in _FUNCTIONS:
        setattr(tools, key, getattr(hooks, key))
    for script in scripts:
        script["count_steps"] = hooks.count_steps
    return hooks


def _scripts(tools: ModuleType) -> list[dict[str, Any]]:
    """The globals of every module that uses `tools` and defines `count_steps`."""
    # A script run through runpy or a profiler is on the stack, but may not be in sys.modules.
    found = [frame.f_globals for frame in callers()]
    found += [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [
        names
        for names in found
        if callable(names.get("count_steps")) and any(value is tools for value in names.values())
    ]


def _has_counted() -> bool:
    """Whether a function on the stack names `count_steps` before the place that it has reached."""
    for frame in callers():
        for step in (
            dis.get_instructions(frame.f_code) if "count_steps" in frame.f_code.co_names else ()
        ):
            loads = step.opname.startswith("LOAD_") and step.argval == "count_steps"
            if loads and step.offset < frame.f_lasti:
                return True
    return False


def _unhook(key: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The project's own function. If an earlier run in this process replaced it, that run ends."""
    earlier = getattr(function, "__self__", None)
    if not isinstance(earlier, _Hooks):
        return function
    earlier.close()
    return earlier.originals[key]


def _resolve(directory: str | os.PathLike[str]) -> Path:
    return Path(directory).expanduser().resolve()


class _Hooks(Adapter):
    """The replacements, with the originals' signatures. What is not the run's goes to those."""

    def __init__(
        self,
        connection: Connection,
        originals: dict[str, Callable[..., Any]],
        name: str | None,
        keep_npz: bool,
        counted_before: bool,
    ) -> None:
        self._counted_before, self._counted = counted_before, False
        self.originals = originals
        self._connection, self._client = connection, connection.client
        # A checkpoint that was given before the run's folder was known.
        self._to_load: Mapping[str, Any] | None = None
        self._name = name
        self._keep_npz = keep_npz
        self._run: RunFolder | None = None
        self._caches: dict[tuple[Path, type[EpisodeCache]], EpisodeCache] = {}

    def close(self) -> None:
        atexit.unregister(self.close)
        super().close()

    def state_dict(self) -> dict[str, Any]:
        run = self._opened()
        for cache in self._caches.values():
            cache.writer.flush()
        return super().state_dict() | {"steps": run.steps()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._run is None:
            self._to_load = state_dict
            return
        with self._moving(state_dict.get("steps")):
            super().load_state_dict(state_dict)

    def reset(self) -> None:
        with self._moving(None):
            super().reset()

    @contextlib.contextmanager
    def _moving(self, steps: int | None) -> Iterator[None]:
        """The block changes the training dataset. The run's count becomes `steps`, if given."""
        run = self._opened()
        caches = [cache for cache in self._caches.values() if type(cache) is TrainingCache]
        for cache in caches:
            cache.writer.close()
        count, old = run.steps(), run.train.info()
        try:
            yield
            count = count if steps is None else steps
        finally:
            self._connection.budget = old.max_steps
            run.go_on_in(self._connection.data.name, count)
            for cache in caches:
                cache.data, cache.writer = run.train, run.train.writer()

    def _opened(self) -> RunFolder:
        if self._run is None:
            raise InvalidInput(
                "this run has no dataset until it has counted or loaded its episodes"
            )
        return self._run

    def count_steps(self, folder: str | os.PathLike[str]) -> Any:
        run = self._open(_resolve(folder))
        if _resolve(folder) != run.directory:
            return self.originals["count_steps"](folder)
        self._counted = True
        for cache in self._caches.values():
            cache.writer.flush()
        return run.steps()

    def load_episodes(
        self, directory: str | os.PathLike[str], limit: int | None = None, reverse: bool = True
    ) -> Any:
        source = _resolve(directory)
        # Evaluation asks for one episode to show, which is no budget.
        kind = EvaluationCache if limit == 1 else TrainingCache
        if (source, kind) in self._caches:
            return self._caches[source, kind]
        if any(type(cache) is kind for cache in self._caches.values()):
            return self.originals["load_episodes"](directory, limit, reverse)
        cache: EpisodeCache
        if kind is TrainingCache:
            run = self._open(source)
            if not self._counted and run.steps() != self.originals["count_steps"](run.directory):
                self._too_late("count_steps, so this resumed run has taken a wrong first step")
            run.import_training(source, limit or 0)
            self._connection.move_to(run.train.name)
            cache = TrainingCache(run.train)
        elif self._run is None:
            raise InvalidInput("load the training episodes before the evaluation episodes")
        else:
            self._run.import_evaluation(source)
            cache = EvaluationCache(self._run.eval)
        self._caches[source, kind] = cache
        # Registered after the writer's own hook so as to run before it, and end the episodes.
        atexit.unregister(self.close)
        atexit.register(self.close)
        return cache

    def add_to_cache(self, cache: Any, id: str, transition: Mapping[str, Any]) -> None:
        if self._run and isinstance(cache, EpisodeCache):
            self._run.declare_optional(cache.data, transition)
            cache.write(id, transition)
        elif self._counted_before and not self._caches:
            self._too_late("load_episodes, so this run's episodes would not reach the store")
        self.originals["add_to_cache"](cache, id, transition)

    def save_episodes(self, directory: str | os.PathLike[str], episodes: Mapping[str, Any]) -> bool:
        for id, episode in episodes.items():
            cache = next((cache for cache in self._caches.values() if id in cache), None)
            if self._run and cache is not None:
                cache.end(id)
                if not self._keep_npz:
                    continue
                self._run.mark_seen([f"{id}-{len(episode['reward'])}"])
            self.originals["save_episodes"](directory, {id: episode})
        return True

    def erase_over_episodes(self, cache: Any, dataset_size: int | None) -> Any:
        if not isinstance(cache, EpisodeCache):
            return self.originals["erase_over_episodes"](cache, dataset_size)
        # The server has kept to the budget all along.
        cache.forget_ended()
        cache.writer.flush()
        return cache.data.info().steps

    def sample_episodes(self, episodes: Any, length: int, seed: int = 0) -> Any:
        if isinstance(episodes, EpisodeCache):
            return Sequences(episodes, length, seed)
        return self.originals["sample_episodes"](episodes, length, seed)

    def from_generator(self, generator: Any, batch_size: int) -> Any:
        if isinstance(generator, Sequences):
            return generator.batches(batch_size)
        return self.originals["from_generator"](generator, batch_size)

    def _too_late(self, after: str) -> None:
        """Without proof that the steps were counted before `install`, they may be counted later."""
        advice = "call install as the first line of main()"
        if self._counted_before:
            raise InvalidInput(f"install was called after {after}: {advice}")
        log.warning("if install was called after %s: %s", after, advice)

    def _open(self, directory: Path) -> RunFolder:
        """The run, which lives in the first folder that is counted or loaded."""
        if self._run is None:
            self._run = RunFolder(self._client, directory, self._name, self._connection.about)
            self._connection.move_to(self._run.train.name)
            log.warning(
                "episodes go to %r and %r, which erase their oldest steps when full; %s",
                self._run.train,
                self._run.eval.name,
                "the .npz files keep them all"
                if self._keep_npz
                else "no .npz files are written unless you pass keep_npz=True",
            )
            if self._to_load is not None:
                self.load_state_dict(self._to_load)
        return self._run


class EpisodeCache(collections.OrderedDict[str, Any]):
    """The episodes that `simulate` still reads. All the others are only in the dataset."""

    # Enough to hide a fetch behind an update. More would only hold memory and older rows.
    prefetch = 2

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        self.data = data
        self.writer = data.writer()
        self.running: set[str] = set()

    def write(self, episode: str, row: Mapping[str, Any]) -> None:
        self.writer.add(row, episode)
        self.running.add(episode)

    def end(self, *episodes: str) -> None:
        for episode in episodes:
            self.writer.end_episode(episode)
            self.running.discard(episode)
        self.writer.flush()

    def forget_ended(self) -> None:
        for episode in [episode for episode in self if episode not in self.running]:
            del self[episode]

    def batches(self, batch_size: int, length: int, seed: int) -> Iterator[Columns]:
        while True:
            yield from self._batches_of(self.data, batch_size, length, seed)

    def _batches_of(
        self, data: Dataset, batch_size: int, length: int, seed: int
    ) -> Iterator[Columns]:
        """Until the run is loaded or reset."""
        self.writer.flush()
        # The thread that would wait for rows is the one that has to collect them.
        if not self.data.info().steps:
            raise InvalidInput(
                f"dataset {self.data.name!r} has no steps to sample: collect some first "
                "(prefill), or give an offline folder that holds .npz files"
            )
        # Nor may it wait for a limiter. A cache of chunks would grow with the dataset.
        options = {"seed": seed, "prefetch": self.prefetch, "limited": False, "cache_bytes": 0}
        fields = [name for name, field in tensor_fields(self.data).items() if field.role != "log"]
        batches = WholeBatches(self.data, batch_size, length, fields=fields, **options)
        with contextlib.closing(batches):
            while self.data is data:
                if self.prefetch == 0:
                    self.writer.flush()
                yield next(batches)

    def __repr__(self) -> str:
        return f"<episodes of {self.data!r}>"


class TrainingCache(EpisodeCache):
    """Stands in for the trainer's dict of training episodes."""

    def __len__(self) -> int:
        """Logged as `train_episodes`, so it counts the dataset's."""
        return self.data.info().episodes


class EvaluationCache(EpisodeCache):
    """Stands in for the trainer's dict of evaluation episodes."""

    prefetch = 0

    def popitem(self, last: bool = True) -> tuple[str, Any]:
        """Called once an evaluation is over, which abandons the episodes that still run."""
        self.end(*self.running)
        return super().popitem(last)


class Sequences:
    """What `sample_episodes` returns. `from_generator` takes whole batches from its cache."""

    def __init__(self, cache: EpisodeCache, length: int, seed: int) -> None:
        self._cache = cache
        self._length = length
        self._seed = seed
        self._singles = self.batches(1)

    def batches(self, batch_size: int) -> Iterator[Columns]:
        return self._cache.batches(batch_size, self._length, self._seed)

    def __iter__(self) -> Sequences:
        return self

    def __next__(self) -> Columns:
        return {name: column[0] for name, column in next(self._singles).items()}
