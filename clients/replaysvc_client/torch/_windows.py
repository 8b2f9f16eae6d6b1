"""A dataset's windows as a map-style dataset, for training in epochs."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from replaysvc_client._dataset import channel_of
from replaysvc_client._read.passes import pass_options, passing
from replaysvc_client._readable import Readable
from replaysvc_client.torch._devices import Batch, bfloat16_fields, with_bfloat16
from replaysvc_core.arrays import Array
from replaysvc_core.assemble import Assembler
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.options import PassKeywords, listing_options
from replaysvc_core.requests import ReadWindows
from replaysvc_core.threads import in_parallel

if TYPE_CHECKING:
    from typing import Unpack


class _Window(dict[str, Any]):
    """An item that knows the batch it is cut from, so that collating need not copy it again."""

    # For each tensor field: the batch's tensor, and the rows that its items were given.
    source: dict[str, tuple[torch.Tensor, tuple[torch.Tensor, ...]]]

    @classmethod
    def split(cls, batch: Mapping[str, Array], bfloat16: set[str]) -> list[Batch]:
        tensors = {name: torch.as_tensor(a) for name, a in batch.items() if not a.dtype.hasobject}
        tensors = with_bfloat16(tensors, bfloat16)
        source = {name: (whole, whole.unbind()) for name, whole in tensors.items()}
        # DataLoader's own collate function refuses an array of objects, and takes a list.
        columns = [source[name][1] if name in source else a.tolist() for name, a in batch.items()]
        items = [cls(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]
        for item in items:
            item.source = source
        return [*items]

    @staticmethod
    def collate(items: Sequence[_Window], **_: Any) -> Batch:
        """Whatever a caller has replaced, reshaped, added or reordered is collated as usual."""

        def column(name: str) -> Any:
            given = [item[name] for item in items]
            whole, rows = items[0].source.get(name, (None, ()))
            same = len(given) == len(rows) and all(map(operator.is_, given, rows))
            if (
                whole is not None
                and same
                and {row.stride() for row in rows} == {whole.stride()[1:]}
            ):
                return whole
            return default_collate(given)

        return {name: column(name) for name in items[0]}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


default_collate_fn_map[_Window] = _Window.collate


class Windows(torch.utils.data.Dataset[Batch]):
    """The window at every start that a dataset holds now, as a map-style dataset for epochs.

    An item is a dict of `[T, ...]` tensors, as `Dataset.read` gives them, with `sample/mask`. A
    `DataLoader` makes one request for each batch. A window that has been erased since raises
    NotFound, so give it a snapshot if a budget is erasing rows.

    Args:
        data: A dataset, or a view.
        length: The number of rows from each start on.
        mode: With "pad", every row but an episode's last is a start, unless its context is erased.
            With "within", every row is that has `length` rows of its episode from there on.
        options: Those of `Dataset.read`, and the filters of `Dataset.sample`.
    """

    @listing_options(PassKeywords)
    def __init__(
        self,
        data: Readable,
        length: int,
        *,
        mode: Literal["pad", "within"] = "pad",
        **options: Unpack[PassKeywords],
    ) -> None:
        if not isinstance(data, Readable):
            raise InvalidInput(f"Windows takes one dataset, got {brief(data)}: use ConcatDataset")
        if mode not in ("pad", "within"):
            raise InvalidInput(f"mode must be 'pad' or 'within', got {brief(mode)}")
        listing, checked = pass_options("Windows", 1, length, data._narrowed(options, PassKeywords))
        if listing.filters.balance:
            raise InvalidInput(
                "Windows has each window once, so it cannot balance: use BatchStream"
            )
        self._data, self._options, channel = data, checked, channel_of(data)
        self._bfloat16 = bfloat16_fields(data)
        # Kept between batches, since fresh memory costs as much as decoding JPEG into it.
        self._assembler = Assembler(in_parallel)
        episodes = listing.keep(channel.episodes(listing.query))
        found = [(e.step_id, e.rows, e.first_row) for e in episodes]
        steps, rows, first_rows = np.array(found, np.int64).reshape(-1, 3).T
        low = steps + checked.context * (first_rows > 0)
        high = np.maximum(steps + rows - (1 if mode == "pad" else length - 1), low)
        _, steps, counts = passing(channel, listing.filters.where, low, high)
        # A run has the items before its end, and an item's step id is its number plus a shift.
        self._ends = counts.cumsum()
        self._shifts = steps - (self._ends - counts)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """Several items, read in one request."""
        numbers = np.array(list(map(operator.index, indices)), np.int64)
        for outside in numbers[(numbers < -len(self)) | (numbers >= len(self))]:
            raise IndexError(f"there is no window {outside} among {len(self)}")
        numbers[numbers < 0] += len(self)
        steps = numbers + self._shifts[self._ends.searchsorted(numbers, "right")]
        if not len(steps):
            return []
        recipe = channel_of(self._data).windows(ReadWindows.at(steps, self._options))
        batch = self._assembler.assemble(recipe)
        del batch["sample/lengths"]
        return _Window.split(batch, self._bfloat16)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_assembler": Assembler(in_parallel)}
