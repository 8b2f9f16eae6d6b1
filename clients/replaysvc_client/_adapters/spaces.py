"""How Stable-Baselines3's observations and actions lie in a dataset, whoever has written it."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from replaysvc_client import Dataset, DatasetInfo, SchemaError
from replaysvc_client._adapters.batches import Arrays
from replaysvc_client._adapters.connection import Connection


class StoredSpaces:
    """Converts both ways. The recorder names fields otherwise, and keeps channels last."""

    def __init__(self, data: Dataset, observations: Any, actions: Any, scaled: bool | None) -> None:
        info = data.info()
        is_dict = isinstance(observations, spaces.Dict)
        self._parts: dict[str, Any] = dict(observations.spaces) if is_dict else {"": observations}
        self._actions, self._is_empty = actions, not info.rows
        # As the stock buffer stores them.
        self._action_dtype = np.float32 if actions.dtype == np.float64 else actions.dtype
        # Each part's field, by its key; and the keys of the pictures that are stored channels last.
        self.names: dict[str, str] = {}
        self._turned: set[str] = set()
        for key, space in self._parts.items():
            known = [f"obs/{key}", key] if key else ["obs", "image"]
            name = self.names[key] = next((n for n in known if n in info.fields), known[0])
            shape = info.fields[name].shape if info.rows and name in info.fields else space.shape
            if len(shape) == 3 and shape != space.shape == (shape[2], *shape[:2]):
                self._turned.add(key)
            elif [n for n in shape if n != 1] != [n for n in space.shape if n != 1]:
                raise SchemaError(
                    f"field {name!r} of dataset {data.name!r} has shape {list(shape)}, and the "
                    f"observation space has {list(space.shape)}"
                )
        # The middle of the actions' range and half of its width, unless that is -1..1 anyway.
        self._range: tuple[Any, Any] | None = None
        self._is_scaled = False
        if isinstance(actions, spaces.Box) and actions.dtype.kind == "f" and actions.is_bounded():
            low, high = (bound.astype(np.float64) for bound in (actions.low, actions.high))
            if (low != -1).any() or (high != 1).any():
                self._is_scaled = _has_scaled_actions(data, info, scaled)
                half = np.where(high > low, (high - low) / 2, 1)
                self._range = None if self._is_scaled else ((high + low) / 2, half)

    def declare(self, connection: Connection) -> None:
        """Before the first write."""
        if self._is_empty:
            fields = {self.names[k]: _declaration(s, "observation") for k, s in self._parts.items()}
            fields["action"] = _declaration(self._actions, "action") | {"dtype": self._action_dtype}
            connection.configure(fields=fields | {"reward": {"dtype": np.float32, "shape": ()}})
        if self._range or self._is_scaled:
            connection.note(scaled_actions=self._is_scaled)

    def fields_of(self, obs: Any) -> Arrays:
        fields = {}
        for key, space in self._parts.items():
            column = np.asarray(obs[key] if key else obs, space.dtype).reshape(-1, *space.shape)
            fields[self.names[key]] = np.moveaxis(column, 1, 3) if key in self._turned else column
        return fields

    def observation_from(self, fields: Arrays) -> Arrays:
        """By key. A `Discrete` part has an axis of one."""
        parts = {}
        for key, space in self._parts.items():
            column = fields[self.names[key]].astype(space.dtype, copy=False)
            column = np.moveaxis(column, 3, 1) if key in self._turned else column
            shape = (1,) if isinstance(space, spaces.Discrete) else space.shape
            parts[key] = column.reshape(len(column), *shape)
        return parts

    def action_of(self, action: Any) -> Any:
        """From the policy's, which a Box has scaled to -1..1."""
        column = np.asarray(action).reshape(-1, *self._actions.shape)
        if self._range:
            column = self._range[0] + self._range[1] * column
        return column.astype(self._action_dtype, copy=False)

    def action_from(self, column: Any) -> Any:
        if self._range:
            column = (column.reshape(-1, *self._actions.shape) - self._range[0]) / self._range[1]
        return column.astype(self._action_dtype, copy=False)


def _has_scaled_actions(data: Dataset, info: DatasetInfo, told: bool | None) -> bool:
    """Release 0.1.0 scaled them, and left no mark but `erase="rows"` and its default name."""
    known = info.about.get("scaled_actions", told)
    if known is not None or not info.rows or info.erase != "rows":
        return bool(known)
    if data.name.startswith("sb3-"):
        return True
    seen = data.statistics(lifetime=True).get("action")
    if seen and max(-np.min(seen.min), np.max(seen.max)) > 1.001:
        return False
    raise SchemaError(
        f"cannot tell the units of the actions in dataset {data.name!r}. If the adapter of release "
        "0.1.0 wrote it, pass scaled_actions=True; if they are the environment's, pass False"
    )


def _declaration(space: Any, role: str) -> dict[str, Any]:
    declared: dict[str, Any] = {"dtype": space.dtype, "shape": space.shape, "role": role}
    if isinstance(space, spaces.Discrete) and space.start == 0:
        declared["classes"] = int(space.n)
    return declared
