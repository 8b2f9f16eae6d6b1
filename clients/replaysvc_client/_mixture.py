"""Several datasets, sampled as one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from replaysvc_client._read.cache import ChunkCache
from replaysvc_client._read.combine import Combiner, member_cursors
from replaysvc_client._read.fetch import Fetcher, Wait
from replaysvc_client._readable import Readable, View
from replaysvc_client._sampleable import Sampleable
from replaysvc_core.arrays import Array, to_array
from replaysvc_core.assemble import Assembler, Gather, Recipe
from replaysvc_core.checks import brief, check_weights
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import SET, STEP_ID
from replaysvc_core.fields.ragged import padded
from replaysvc_core.narrowing import LAW
from replaysvc_core.options import SampleOptions, sample_options
from replaysvc_core.requests import DrawBatches, NoteUse
from replaysvc_core.sampling.draws import choose, fractions, sequence_keys
from replaysvc_core.schema import Schema
from replaysvc_core.strings import is_arrays
from replaysvc_core.threads import in_parallel
from replaysvc_core.update import NO_STEP, check_step_ids, make_update

_Member = TypeVar("_Member", bound=Readable)


class Mixture(Sampleable):
    """Datasets or views with weights, such as `Mixture({demos: 0.25, online: 0.75})`.

    Each has its share of every batch, rounded up or down at random, and `sample/source` gives each
    sequence's dataset by its place in the dict. They may be in different stores. A field whose
    numbers have different widths comes in the widest. A view keeps a `select` of its own.
    """

    def __init__(self, weights: Mapping[_Member, float]) -> None:
        if not isinstance(weights, Mapping) or not all(isinstance(d, Readable) for d in weights):
            raise InvalidInput(
                f"a Mixture takes a dict of Dataset or View to weight, got {brief(weights)}"
            )
        self._datasets: list[Readable] = list(weights)
        self._weights = check_weights(weights.values(), "a Mixture")

    def __repr__(self) -> str:
        parts = zip(self._datasets, self._weights, strict=True)
        return f"<replaysvc Mixture of {', '.join(f'{d.name!r}: {w:g}' for d, w in parts)}>"

    def update(
        self,
        batch: Mapping[str, Any],
        *,
        priority: Any = None,
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        """Send each sequence's update to the dataset that it came from, as `Dataset.update` does.

        Args:
            batch: One of this mixture's batches, with `sample/source` and `sample/step_id`.
            priority: A priority for each id, or `[B, 1]` for one for each sequence.
            fields: `{field: values}`, with a value for each id.
        """
        if not isinstance(batch, Mapping) or not {STEP_ID, "sample/source"} <= batch.keys():
            raise InvalidInput("update takes one of this mixture's batches, drawn with ids=True")
        steps, source = (
            check_step_ids(batch[STEP_ID]),
            to_array("source", batch["sample/source"])[0],
        )
        if source.shape != steps.shape[:1] or not np.isin(source, range(len(self._datasets))).all():
            raise InvalidInput("sample/source must name one of its datasets for each sequence")
        update = make_update(steps, priority, fields)
        sources = source[(steps != NO_STEP).nonzero()[0]]
        for number in np.unique(sources).tolist():
            part = update.take(sources == number)
            self._datasets[number].update(part.step_id, priority=part.priority, fields=part.fields)

    def flush(self) -> None:
        """Block until the updates so far are on disk, or raise what prevented it."""
        for dataset in self._datasets:
            dataset.flush()

    def _fetcher(self, cache: ChunkCache | None, cursor: Any) -> Fetcher:
        cursors = member_cursors(cursor, len(self._datasets))
        members = [
            (f"dataset {dataset.name!r}", dataset._fetcher(cache, position))
            for dataset, position in zip(self._datasets, cursors, strict=True)
        ]
        return _Mixer(members, self._weights, self._datasets)

    def _cursor(self) -> list[Any]:
        return [dataset._cursor() for dataset in self._datasets]

    def _members(self) -> dict[Readable, float]:
        return dict(zip(self._datasets, self._weights, strict=True))


class _Mixer(Combiner):
    """Gives each dataset its share of every batch's sequences."""

    def __init__(
        self, members: list[tuple[str, Fetcher]], weights: list[float], datasets: list[Readable]
    ) -> None:
        super().__init__(members)
        self._weights, self._datasets = weights, datasets
        # The schemas that have settled, by member. Each batch has the types that suit them all.
        self._settled: dict[int, Schema] = {}
        self._known: dict[int, Schema] = {}
        # For each view: the last request's options, and those as it narrows them.
        self._narrowed: dict[int, tuple[SampleOptions, SampleOptions]] = {}
        self._has_select = any(dataset._selects() for dataset in datasets)

    def _assign(self, request: DrawBatches, wait: Wait) -> Array:
        size, self._known = request.options.batch_size, self._schemas(wait)
        keys = sequence_keys(request.options, request.index, request.count)
        draws = fractions(keys.reshape(request.count, size), b"mixture", 2)
        # Evenly spaced points with one random offset, in a random order.
        points = (draws[..., 0].argsort(axis=1) + draws[:, :1, 1]) / size
        return choose(self._weights, points.ravel())

    def _ask(self, member: int, request: DrawBatches, wait: Wait) -> Recipe | None:
        own = dataclasses.replace(request, options=self._options_of(member, request.options))
        if recipe := super()._ask(member, self._with_flags(member, own), wait):
            recipe.arrays["sample/source"] = np.full(request.shape[1], member, np.int64)
            if request.options.select or self._has_select:
                recipe.arrays.setdefault("sample/weight", np.ones(request.shape[1], np.float32))
        return recipe

    def report(self, note: NoteUse) -> None:
        def tell(member: int) -> None:
            options = self._options_of(member, note.options)
            self._members[member].report(dataclasses.replace(note, options=options))

        in_parallel(tell, range(len(self._members)))

    def _options_of(self, member: int, options: SampleOptions) -> SampleOptions:
        view, known = self._datasets[member], self._narrowed.get(member)
        if isinstance(view, View) and not (known and known[0] == options):
            given = options.to_json()
            given = {k: v for k, v in given.items() if not (k in LAW and view._selects())}
            known = self._narrowed[member] = options, sample_options(**view._narrowed(given))
        return known[1] if known else options

    def _alike(self, parts: dict[int, Recipe], wait: Wait) -> dict[int, Recipe]:
        schemas = self._schemas(wait).values()
        for part in parts.values():
            typed: dict[str, Array | Gather] = {**part.arrays, **part.gathers}
            for name, given in typed.items():
                dtypes = [s.fields[name].dtype for s in schemas if name in s.fields]
                kinds = {s.fields[name].kind for s in schemas if name in s.fields}
                if len(kinds) > 1 and name in part.arrays and is_arrays(part.arrays[name]):
                    # Another dataset has in every row what this one has once for each episode.
                    part.arrays[name] = padded(name, part.arrays[name]).astype(_widest(dtypes))
                elif (widest := _widest([given.dtype, *dtypes])) != given.dtype:
                    if name in part.gathers:
                        gathered = Recipe({}, {name: part.gathers.pop(name)})
                        part.arrays |= Assembler().assemble(gathered)
                    part.arrays[name] = part.arrays[name].astype(widest)
        return parts

    def _schemas(self, wait: Wait) -> dict[int, Schema]:
        members = [member for member, weight in enumerate(self._weights) if weight]
        found = {m: self._settled.get(m) or self._datasets[m]._schema(wait.left()) for m in members}
        self._settled = {m: schema for m, schema in found.items() if not schema.provisional}
        return found

    def _with_flags(self, member: int, request: DrawBatches) -> DrawBatches:
        """If any dataset's field comes with `sample/set/` flags, every dataset must give them."""
        schema, names = self._known[member], request.options.fields
        flagged = {name for other in self._known.values() for name in other.flagged}
        if names is None:
            names = [name for name, field in schema.fields.items() if field.role != "log"]
        more = [SET + name for name in schema.expanded(names) if name in flagged - schema.flagged]
        return request.with_options(fields=[*names, *more]) if more else request


def _widest(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    """The first, unless they are all floats or all integers, and one type holds them all."""
    kinds = {dtype.kind for dtype in dtypes}
    if len(set(dtypes)) > 1 and (kinds == {"f"} or kinds <= {"i", "u"}):
        widest = np.result_type(*dtypes)
        return widest if (widest.kind == "f") == (kinds == {"f"}) else dtypes[0]
    return dtypes[0]
