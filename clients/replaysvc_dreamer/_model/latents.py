"""Recurrent states that are stored with their rows, so that a sequence need not start cold.

The state stored with row t is the posterior after observation t, and so after the action that
row t holds. A sequence that starts at row t + 1 goes on from it.
"""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from replaysvc_client import Client, Field, InvalidInput, NotFound
from replaysvc_dreamer._config.schema import Config, ModelConfig
from replaysvc_dreamer._model.inputs import Batch
from replaysvc_dreamer._model.rssm import State

DETERMINISTIC = "dreamer/deterministic"
LATENTS = "dreamer/latents"
FIELDS = (DETERMINISTIC, LATENTS)
# Keys of a batch. No field's name starts with `sample/`.
_START = ("sample/start/deterministic", "sample/start/latents")


def declare_state(client: Client, dataset: str, config: Config) -> None:
    """Add the fields. Raises `InvalidInput` if the dataset has those of another size of model."""
    model = config.model
    # They are a cache, which is quicker to overwrite, unless a resume must find them exactly.
    durable = config.deterministic or config.replay.snapshots
    # As extras, they are no input of any model that is built from the schema.
    index = np.dtype("uint8" if model.classes <= 256 else "int32")
    extra = functools.partial(Field, role="extra", optional=True, mutable=True, durable=durable)
    fields = {
        DETERMINISTIC: extra(np.dtype("float16"), (model.deterministic,)),
        LATENTS: extra(index, (model.latents,), classes=model.classes),
    }
    try:
        stored = client.dataset(dataset).info().fields
    except NotFound:
        stored = {}
    for name, wanted in fields.items():
        if name in stored and stored[name].mutable:
            fields[name] = wanted = dataclasses.replace(wanted, durable=stored[name].durable)
        if wanted != stored.get(name, wanted):
            raise InvalidInput(
                f"dataset {dataset!r} stores the states of another model: {name!r} is "
                f"{_describe(stored[name])}, and this model needs {_describe(wanted)}. Use "
                "another --dataset, or set replay.latents=false"
            )
    client.dataset(dataset, fields=fields)


def pack(state: State, model: ModelConfig) -> dict[str, Tensor]:
    """The fields' values for states [..., size]. A one-hot latent is kept as its class."""
    one_hot = state.latents.detach().unflatten(-1, (model.latents, model.classes))  # type: ignore[no-untyped-call]
    return {
        DETERMINISTIC: state.deterministic.detach().half(),
        LATENTS: one_hot.argmax(-1).to(torch.uint8 if model.classes <= 256 else torch.int32),
    }


def after_context(batch: Batch, model: ModelConfig) -> Batch:
    """A batch of 1 + T rows as its last T, with the state that `start_state` finds in it.

    The states' own fields need only their first cell.
    """
    known = batch[f"sample/set/{DETERMINISTIC}"][:, 0] & batch[f"sample/set/{LATENTS}"][:, 0]
    cells = (name for name in batch if batch[name].ndim > 1 and not name.endswith(FIELDS))
    rows = {name: batch[name][:, 1:] for name in cells}
    # Where nothing is stored, the sequence starts as it would without context.
    is_first = rows["is_first"].clone()
    is_first[:, 0] |= ~known
    one_hot = functional.one_hot(batch[LATENTS][:, 0].long(), model.classes)
    start = batch[DETERMINISTIC][:, 0].float(), one_hot.flatten(1).float()
    return rows | {"is_first": is_first} | dict(zip(_START, start, strict=True))


def start_state(batch: Batch) -> State | None:
    """The state before row 0, if the batch has come through `after_context`."""
    return State(*(batch[key] for key in _START)) if _START[0] in batch else None


def _describe(field: Field) -> str:
    classes = f" of {field.classes} classes" if field.classes else ""
    kind = "" if field.mutable and field.role == "extra" else f", an ordinary {field.role} field"
    return f"{field.dtype} {list(field.shape)}{classes}{kind}"
