"""What the world model reads from a dataset, worked out from the schema."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from replaysvc_client import Field, InvalidInput
from replaysvc_core.fields.names import SET
from replaysvc_core.schema import model_fields
from replaysvc_dreamer.losses import symlog

Batch = Mapping[str, Tensor]

# Smaller uint8 grids are tables of symbols, not pictures, and leave nothing to convolve.
_MIN_IMAGE_SIDE = 8
# An integer action of unknown range is one-hot encoded modulo this, beside its magnitude.
_UNDECLARED_CLASSES = 32


@dataclass(frozen=True)
class Image:
    """A uint8 field laid out as [stack, height, width, colours], where either end may be absent."""

    name: str
    stack: int
    height: int
    width: int
    colours: int

    @property
    def channels(self) -> int:
        return self.stack * self.colours

    def read(self, batch: Batch) -> Tensor:
        """Pixels in [-0.5, 0.5], as [B · T, channels, height, width] with channels adjacent."""
        pixels = batch[self.name].reshape(-1, self.stack, self.height, self.width, self.colours)
        pixels = pixels.permute(0, 2, 3, 1, 4).flatten(3).contiguous()
        return pixels.float().div_(255).sub_(0.5).permute(0, 3, 1, 2)

    def show(self, pixels: Tensor) -> Tensor:
        """What `read` or a decoder gave, as uint8 RGB [N, height, width, 3] on the CPU."""
        if self.channels % 3 == 0:
            pixels = pixels[:, -3:]  # the newest frame of a stack
        else:
            pixels = pixels.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        pixels = ((pixels.float() + 0.5) * 255).round().clamp(0, 255)
        return pixels.to("cpu", torch.uint8).permute(0, 2, 3, 1)


@dataclass(frozen=True)
class Vector:
    """Any other field, flattened. With `classes`, one for each element, it is one-hot encoded."""

    name: str
    elements: int
    classes: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return sum(self.classes) or self.elements

    def read(self, batch: Batch) -> Tensor:
        """[B, T, size], before symlog."""
        values = _flatten(batch[self.name])
        if not self.classes:
            return values
        parts = zip(values.long().unbind(-1), self.classes, strict=True)
        return torch.cat([_one_hot(index, count) for index, count in parts], -1)

    def encode(self, batch: Batch) -> Tensor:
        """[B, T, size] float32, on a scale that a network can take."""
        return symlog(self.read(batch)).float()


@dataclass(frozen=True)
class UnboundedIndex:
    """An integer action without `classes`: a choice or an amount, of a range that may yet grow."""

    name: str
    elements: int

    @property
    def size(self) -> int:
        return self.elements * (_UNDECLARED_CLASSES + 1)

    def encode(self, batch: Batch) -> Tensor:
        """[B, T, size] float32, different for different actions."""
        values = _flatten(batch[self.name]).long()
        choice = _one_hot(values % _UNDECLARED_CLASSES, _UNDECLARED_CLASSES).flatten(2)
        return torch.cat([choice, symlog(values)], -1)


@dataclass(frozen=True)
class Inputs:
    """The fields that the model uses, by what it does with them."""

    images: tuple[Image, ...]
    vectors: tuple[Vector, ...]
    actions: tuple[Vector | UnboundedIndex, ...]
    rewards: int
    """The elements of `reward`: 1 as a rule, and 0 if the dataset has none."""
    has_terminal: bool
    optional: frozenset[str] = frozenset()
    """The fields that rows may lack."""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Field]) -> Inputs:
        """Sort a schema's fields. Raises `InvalidInput` if none is an observation."""
        images, vectors, actions = [], [], []
        for name, field in sorted(model_fields(fields).items()):
            if field.dtype == np.dtype(str) or 0 in field.shape:
                continue
            if field.is_ragged and field.role in ("observation", "action"):
                raise InvalidInput(
                    f"the model has no input for field {name!r}, whose rows differ in length: "
                    "derive one of a fixed size from it, and drop it from a fork"
                )
            if field.role == "action":
                actions.append(_as_action(name, field))
            elif field.role == "observation":
                if image := _as_image(name, field):
                    images.append(image)
                else:
                    vectors.append(_as_vector(name, field))
        if not images and not vectors:
            roles = ", ".join(f"{name!r} is {field.role}" for name, field in fields.items())
            raise InvalidInput(f"nothing to model: no field has the role observation ({roles})")
        rewards = math.prod(fields["reward"].shape) if "reward" in fields else 0
        used = {"reward", *(item.name for item in (*images, *vectors, *actions))}
        optional = frozenset(name for name in used & fields.keys() if fields[name].optional)
        groups = tuple(images), tuple(vectors), tuple(actions)
        return cls(*groups, rewards, "is_terminal" in fields, optional)

    @property
    def names(self) -> list[str]:
        """The fields that a batch must hold."""
        names = {"is_first"}
        for group in (self.images, self.vectors, self.actions):
            names.update(item.name for item in group)
        if self.rewards:
            names.add("reward")
        if self.has_terminal:
            names.add("is_terminal")
        return sorted(names | {SET + name for name in names & self.optional})

    @property
    def action_size(self) -> int:
        return sum(action.size for action in self.actions)

    def steered_action(self) -> Vector:
        """The action that a policy chooses. Raises `InvalidInput` if there is not just one."""
        if len(self.actions) == 1 and isinstance(self.actions[0], Vector):
            return self.actions[0]
        names = ", ".join(repr(action.name) for action in self.actions) or "none"
        raise InvalidInput(
            "a policy needs one action field, either floats in [-1, 1] or integers with declared "
            f"classes; the dataset has {names}"
        )

    def encode_actions(self, batch: Batch) -> Tensor:
        """Every action field side by side: [B, T, action_size], which may be empty."""
        if self.actions:
            return torch.cat(
                [masked(action.encode(batch), batch, action.name) for action in self.actions], -1
            )
        is_first = batch["is_first"]
        return torch.zeros((*is_first.shape, 0), device=is_first.device)


def masked(values: Tensor, batch: Batch, name: str) -> Tensor:
    """Values [B, T, ...], with zeros in the rows that lack the named field."""
    if (is_set := batch.get(SET + name)) is None:
        return values
    return values * is_set.view(*is_set.shape, *[1] * (values.ndim - 2))


def _as_image(name: str, field: Field) -> Image | None:
    shape = field.shape
    if field.dtype != "uint8" or field.classes is not None or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:
        shape = (1, *shape, 1)
    elif len(shape) == 3:
        # The shorter end holds the channels.
        shape = (1, *shape) if shape[2] <= shape[0] else (*shape, 1)
    return Image(name, *shape) if min(shape[1:3]) >= _MIN_IMAGE_SIDE else None


def _as_vector(name: str, field: Field) -> Vector:
    elements = math.prod(field.shape)
    if field.classes is None:
        return Vector(name, elements)
    classes = (field.classes,) if isinstance(field.classes, int) else field.classes
    if field.dtype.kind in "fb" and elements == sum(classes):
        return Vector(name, elements)  # stored one-hot already
    # As in broadcasting, the counts go with the last axis.
    repeats, rest = divmod(elements, len(classes))
    return Vector(name, elements, () if rest else classes * repeats)


def _as_action(name: str, field: Field) -> Vector | UnboundedIndex:
    if field.classes is None and field.dtype.kind in "iu":
        return UnboundedIndex(name, math.prod(field.shape))
    return _as_vector(name, field)


def _flatten(values: Tensor) -> Tensor:
    values = values.float() if values.dtype == torch.bfloat16 else values
    return values.reshape(*values.shape[:2], -1)


def _one_hot(index: Tensor, classes: int) -> Tensor:
    # A comparison, because `functional.one_hot` waits for the device to check the range.
    return (index.unsqueeze(-1) == torch.arange(classes, device=index.device)).float()
