"""The answers that requests have had, so that no copy of one takes effect a second time."""

import collections
from typing import Any

from replaysvc_core.errors import Conflict, error_from_json
from replaysvc_core.identity import RequestId
from replaysvc_core.messages import Json

_SENDERS = 4096


class Answers:
    """For each sender: its highest answered request, and the earlier ones that it may still send.

    An answer is `{"result": ...}`, or a refusal as `error_to_json` gives it. The senders that have
    been silent longest are forgotten first. One thread at a time may change this, and any may read
    it.
    """

    def __init__(self, senders: int = _SENDERS) -> None:
        self._capacity = senders
        # Each request's answer by its number, or None if it has had none. Never changed in place.
        self._senders = collections.OrderedDict[str, dict[int, Json | None]]()

    def find(self, request: RequestId | None) -> Json | None:
        """None if the request is new. Raises Conflict if its sender has moved on from it."""
        if request is None:
            return None
        known = self._senders.get(request.sender)
        if known and request.number not in known and request.number < max(known):
            raise Conflict("this request came after a later one of its sender, and is ignored")
        return known.get(request.number) if known else None

    def note(self, request: RequestId, answer: Json) -> None:
        self._add(request.sender, {**dict.fromkeys(request.unfinished), request.number: answer})

    def merge(self, other: "Answers") -> None:
        self.load(other.to_json())

    def to_json(self) -> Json:
        return {sender: list(known.items()) for sender, known in list(self._senders.items())}

    def load(self, data: Json) -> None:
        for sender, known in data.items():
            self._add(sender, dict(known))

    def _add(self, sender: str, new: dict[int, Json | None]) -> None:
        old = self._senders.get(sender, {})
        tops = [(known, max(known, default=0)) for known in (old, new)]
        merged = {
            number: old.get(number) or new.get(number)
            for number in old | new
            # Below its top, each side lists all that the sender was still waiting for.
            if all(number in known or number > top for known, top in tops)
        }
        self._senders[sender] = merged
        self._senders.move_to_end(sender)
        if len(self._senders) > self._capacity:
            self._senders.popitem(last=False)


def replay(answer: Json) -> Any:
    """Give an answer again: return its result, or raise its refusal."""
    if "error" in answer:
        raise error_from_json(answer)
    return answer["result"]
