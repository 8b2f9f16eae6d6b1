"""What a store knows about one request, besides what it asks for."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from replaysvc_core.identity import DatasetRef, RequestId

# Is given the bytes that a request is about to allocate, and may wait for them. No lock is held.
Reserve = Callable[[int], None]


class Learner(NamedTuple):
    """A client that draws batches, as the viewer lists it."""

    label: str
    host: str


@dataclasses.dataclass
class Call:
    """The dataset that a request is for, and who sent it. In process, only `ref` is needed."""

    ref: DatasetRef
    # The same in each copy of a request that may be repeated.
    id: RequestId | None = None
    learner: Learner | None = None
    reserve: Reserve = lambda nbytes: None
