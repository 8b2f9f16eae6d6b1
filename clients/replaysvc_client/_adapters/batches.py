"""The fields and the batches of trainers that have tensors only, and no masks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc_client import Dataset, Field, SchemaError
from replaysvc_core.fields.names import SET, STEP_ID, is_reward
from replaysvc_core.schema import model_fields
from replaysvc_core.update import ROW_MASK

Arrays = dict[str, NDArray[Any]]


def cache_fields(values: Mapping[str, Sequence[int]]) -> dict[str, dict[str, Any]]:
    """Declarations for latents of these shapes, which every update rewrites."""
    cache = {"dtype": "float32", "mutable": True, "durable": False}
    return {name: cache | {"shape": tuple(shape)} for name, shape in values.items()}


def tensor_fields(data: Dataset) -> dict[str, Field]:
    """The dataset's fields without text, which a trainer could not put on its device."""
    return {
        name: field
        for name, field in model_fields(data.info().fields).items()
        if field.kind.is_numeric
    }


class WholeBatches:
    """A stream for a trainer that has no masks: an absent observation, action or reward raises."""

    def __init__(self, data: Dataset, *shape: int, fields: Iterable[str], **options: Any) -> None:
        known, names = data.info().fields, list(fields)
        self._flags = [
            SET + name
            for name in names
            if known[name].optional
            and (known[name].role in ("observation", "action") or is_reward(name))
        ]
        self._context, self._offsets = options.get("context", 0), options.get("offsets", {})
        self._extra = {STEP_ID} if self._flags and not options.get("ids") else set()
        options |= {"ids": True} if self._flags else {}
        self.stream = data.stream(*shape, fields=[*names, *self._flags], **options)

    def __next__(self) -> Arrays:
        batch = next(self.stream)
        for key in self._flags:
            name, is_row_0 = key.removeprefix(SET), batch[STEP_ID] & ROW_MASK == 0
            if name in self._offsets:
                is_row_0 = is_row_0[:, np.add(self._offsets[name], self._context)]
            if not (batch[key] | is_row_0).all():
                raise SchemaError(
                    f"some rows have no value for field {name!r}, and this trainer would take "
                    "that for 0: give it a dataset whose rows all have one"
                )
        return {k: a for k, a in batch.items() if not (k.startswith(SET) or k in self._extra)}

    def close(self) -> None:
        self.stream.close()
