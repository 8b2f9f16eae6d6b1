"""Which rows a batch has: the one that some options give, or the last that a learner has had."""

import contextlib
import json
import time
from typing import Any

import numpy as np

from replaysvc.api import models
from replaysvc.api.bodies import parse_object
from replaysvc.api.viewer.episodes import described
from replaysvc.api.viewer.queries import LearnerQuery
from replaysvc.api.viewer.source import Source
from replaysvc.api.viewer.typed import typed_tags
from replaysvc.engine.call import Learner
from replaysvc.engine.dataset import OpenDataset
from replaysvc.engine.read.draws import Seen
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, NotFound, TooLarge
from replaysvc_core.fields.names import STEP_ID
from replaysvc_core.messages import Json, Message
from replaysvc_core.options import SampleOptions
from replaysvc_core.requests import DrawBatches, NoteUse
from replaysvc_core.sampling.drawn import MAX_SHOWN_CELLS, Drawn
from replaysvc_core.update import NO_STEP, ROW_BITS

_MAX_WIDTH = 4096
_LISTS = ("fields", "episodes", "where")


def learners(dataset: OpenDataset) -> list[Json]:
    with dataset.catalog.lock:
        found = [(own, own.seen) for own in dataset.reader.draws.learners() if own.seen]
    return [_about(own.learner, seen) | {"stream": own.number} for own, seen in found]


def learners_batch(source: Source, query: LearnerQuery) -> Message:
    """The batch that is `kept` under a name; or the last of a stream, which is kept from now on."""
    draws, name = source.part.reader.draws, query.kept
    with source.part.catalog.lock:
        if name is None:
            found = [own for own in draws.learners() if own.learner.label == query.learner]
            own = min(found, key=lambda own: own.number != query.stream, default=None)
            if own is None or own.seen is None:
                raise NotFound(
                    f"no learner called {brief(query.learner)} has drawn from this server lately"
                )
            name = draws.keep(own.learner, own.seen)
        if name not in draws.kept:
            raise NotFound(
                "this batch is no longer kept: the server has restarted, or shown many since"
            )
        learner, seen = draws.kept[name]
    if not (learner and learner.label == query.learner):
        return learners_batch(source, LearnerQuery(query.learner, query.stream))
    return _describe(source, name, learner, seen)


def _about(learner: Learner, seen: Seen) -> Json:
    options, stream = seen.drawn.request.options, seen.drawn.request.stream
    return (
        learner._asdict()
        | {key: getattr(options, key) for key in ("batch_size", "length", "split")}
        | {key: getattr(stream, key, None) for key in ("rank", "worker")}
        | {"index": str(seen.number), "is_last": seen.is_last, "seconds": time.time() - seen.time}
    )


def sampled_batch(source: Source, given: list[tuple[str, str]]) -> Message:
    """`given` has the options of `sample` as an address spells them.

    Writers change what a seed gives, so a batch that is `kept` for these options is given again.
    """
    options: Json = {}
    tags = [tag for key, text in given if key == "tags" for tag in typed_tags(source, text)]
    for key, text in given:
        if key in ("tags", "kept"):
            continue
        value = _value(key, text)
        if key in options and not (key in _LISTS and type(value) is type(options[key]) is list):
            raise InvalidInput(f"the option {brief(key)} is given twice")
        options[key] = options[key] + value if key in options else value
    name = dict(given).get("kept", "")
    request = models.draw_request(parse_object(models.Sample, options))
    request = request.with_options(tags=tuple(tags))
    _check_size(request.options)
    draws, lock = source.part.reader.draws, source.part.catalog.lock
    learner, seen = draws.kept.get(name, (None, None))
    if (
        learner
        or not seen
        or (seen.drawn.request.options, seen.number) != (request.options, request.index)
    ):
        seen = Seen(_look(source, request), request.index, time.time())
    with lock:
        name = draws.keep(None, seen)
    return _describe(source, name, None, seen)


def _look(source: Source, request: DrawBatches) -> Drawn:
    if not source.whole:
        return source.part.guard.retrying(source.part.reader.look, request)
    # With no fields it reads nothing, and is no learner's batch.
    batch = source.whole.send(request.with_fields([]).with_options(ids=True, limited=False)).rows
    batch |= {"steps": batch.pop(STEP_ID), "number": np.arange(request.options.batch_size)}
    batch = {key: batch[key] for key in batch.keys() - {"sample/mask", "sample/lengths"}}
    return Drawn.of_note(NoteUse(request.options, request.index, None, batch=batch))


def _value(key: str, text: str) -> Any:
    """JSON, or else a word. Names and ids may also have commas between them."""
    if key == "balance":
        return text
    if key in _LISTS and not text.startswith(("[", "{")):
        return [part.strip() for part in text.split(",")]
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    return text


def _check_size(options: SampleOptions) -> None:
    if options.width > _MAX_WIDTH or options.batch_size * options.width > MAX_SHOWN_CELLS:
        raise TooLarge(
            f"the viewer shows up to {MAX_SHOWN_CELLS:,} cells, and {_MAX_WIDTH:,} in a "
            f"sequence; this batch has {options.batch_size:,} sequences of {options.width:,}"
        )


def _describe(source: Source, name: str, learner: Learner | None, seen: Seen) -> Message:
    """`Drawn.batch`, the options, and for each of its `episodes` that is held, the id by serial."""
    drawn, options = seen.drawn, seen.drawn.request.options
    _check_size(options)
    arrays = drawn.batch(seen.number)
    serials = np.unique(arrays["steps"][arrays["steps"] != NO_STEP] >> ROW_BITS)
    held = described(source, serials << ROW_BITS)
    header = {
        # A seed may have more digits than JavaScript's numbers.
        "options": options.to_json() | {"seed": str(options.seed)},
        "kept": name,
        "seconds": time.time() - seen.time,
        "learner": learner and _about(learner, seen),
        "index": str(seen.number),
        "drawn": not drawn.is_read,
        "episodes": {
            serial: held[serial].id if serial in held else "" for serial in serials.tolist()
        },
    }
    return Message(header, arrays)
