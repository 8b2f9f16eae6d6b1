"""What tells one request from its copies, and one dataset from another of the same name."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput, Unreachable

REQUEST_HEADER = "replaysvc-request"
DATASET_HEADER = "replaysvc-dataset"
SEAT_HEADER = "replaysvc-seat"
LABEL_HEADER = "replaysvc-label"
# Names a body that has been sent in parts, in place of the request's own.
PARTS_HEADER = "replaysvc-parts"
# The client sends its release in this header, and the server does with each refusal.
RELEASE_HEADER = "replaysvc-release"
MAX_LABEL = 120
# A dataset's identity. A header that was cut off does not match this.
IDENTITY = re.compile("[0-9a-f]{32}")
_REQUEST = re.compile(r"[\w-]{1,64}( \d{1,18}){1,4096}", re.ASCII)


class RequestId(NamedTuple):
    """The same in every copy of one request.

    A sender numbers its requests. It has finished with, or given up, each earlier one that is not
    `unfinished`, and so a store never lets such a one take effect after this.
    """

    sender: str
    number: int
    unfinished: tuple[int, ...] = ()

    def to_text(self) -> str:
        return " ".join(map(str, (self.sender, self.number, *self.unfinished)))

    @classmethod
    def from_text(cls, text: str) -> RequestId:
        if not _REQUEST.fullmatch(text):
            raise InvalidInput(
                f"{REQUEST_HEADER} must be a sender's name and then numbers, got {brief(text)}"
            )
        sender, number, *unfinished = text.split()
        return cls(sender, int(number), tuple(map(int, unfinished)))


class RequestIds:
    """Numbers the requests of one process, whichever client or thread makes them."""

    def __init__(self) -> None:
        self._sender = secrets.token_hex(12)
        self._numbers = itertools.count(1)
        self._unfinished: dict[object, int] = {}
        # Whether a request has ended with no answer, and so may yet arrive.
        self.gave_up = False

    @contextlib.contextmanager
    def new(self) -> Iterator[RequestId]:
        """An id for a request that is sent, perhaps many times, within the block."""
        token = object()
        try:
            # One call, so that no other thread takes a later number before this one is listed.
            self._unfinished.update(zip([token], self._numbers, strict=False))
            number = self._unfinished[token]
            earlier = tuple(n for n in list(self._unfinished.values()) if n < number)
            yield RequestId(self._sender, number, earlier)
        except (Unreachable, KeyboardInterrupt):
            self.gave_up = True
            raise
        finally:
            self._unfinished.pop(token, None)


_current = [RequestIds()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _current.append(RequestIds()))


def request_ids() -> RequestIds:
    """This process's request ids. A forked child is a sender of its own."""
    return _current[-1]


@dataclasses.dataclass(eq=False)
class DatasetRef:
    """The dataset that an operation is for.

    It starts as a name. The first operation that finds the dataset fills in `identity`, and from
    then on a store refuses to take another dataset of that name for it.
    """

    name: str
    identity: str | None = None
    # `Sharing.seat`, from a client of shards. A store refuses "" for a dataset that has shards,
    # and takes None as a request for its own part.
    seat: str | None = None
