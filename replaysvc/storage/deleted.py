"""What a store remembers of its deleted datasets, so that nothing meant for one reaches another."""

import logging
import threading
from pathlib import Path

from replaysvc.storage.answers import Answers
from replaysvc.storage.files import Files, checked_parts, is_full, read_checked
from replaysvc_core.identity import RequestId
from replaysvc_core.messages import Json, Message

log = logging.getLogger("replaysvc")
_REMEMBERED = 4096


class DeletedDatasets:
    """Their identities, the requests that they answered, and the serials that they used."""

    def __init__(self, files: Files, store: Path) -> None:
        self._files = files
        self._path = store / "deleted.bin"
        # Held while any of this is changed or written. No other lock is taken under it.
        self._lock = threading.Lock()
        self._answers = Answers()
        self._identities: dict[str, None] = {}
        # For each name, the first serial that it has not used. "" stands for all other names.
        self._serials = {"": 0}
        # Whether the last `save` found the disk full.
        self.unsaved = False
        if not files.exists(self._path):
            return
        if message := read_checked(files.read(self._path)):
            self._answers.load(message.header["answers"])
            self._identities = dict.fromkeys(message.header["identities"])
            self._serials = message.header["serials"]
        else:
            log.error("%s is damaged, so the store has forgotten its deleted datasets", self._path)

    def __contains__(self, identity: str) -> bool:
        return identity in self._identities

    def answer(self, request: RequestId | None) -> Json | None:
        """As `Answers.find`, among deletions and the requests of deleted datasets."""
        return self._answers.find(request)

    def first_serial(self, name: str) -> int:
        """Where a new dataset's serials begin, so that it shares no step id with a namesake."""
        return self._serials.get(name, self._serials[""])

    def add(self, name: str, identity: str, next_serial: int, *answers: Answers) -> None:
        with self._lock:
            for given in answers:
                self._answers.merge(given)
            self._identities[identity] = None
            self._serials[name] = max(next_serial, self._serials.pop(name, self._serials[""]))
            if len(self._identities) > _REMEMBERED:
                del self._identities[next(iter(self._identities))]
            if len(self._serials) > _REMEMBERED:
                oldest = next(filter(None, self._serials))
                self._serials[""] = max(self._serials[""], self._serials[oldest])
                del self._serials[oldest]

    def note(self, request: RequestId, answer: Json) -> None:
        with self._lock:
            self._answers.note(request, answer)

    def save(self) -> None:
        """A full disk is no error, since a deletion is what makes room."""
        files, partial = self._files, self._path.with_suffix(".partial")
        with self._lock:
            header = {
                "answers": self._answers.to_json(),
                "identities": list(self._identities),
                "serials": self._serials,
            }
            try:
                files.write_file(partial, checked_parts(Message(header)))
                files.rename(partial, self._path)
                # Protects the rename, before the deletion that it tells of is acknowledged.
                files.sync_path(self._path.parent)
                self.unsaved = False
            except OSError as error:
                if not is_full(error):
                    raise
                self.unsaved = True
