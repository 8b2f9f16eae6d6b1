"""Policy weights: for each name, the newest of a numbered series of small files."""

import contextlib
import copy
import threading
from collections.abc import Callable
from pathlib import Path

from replaysvc.storage.answers import Answers
from replaysvc.storage.files import Files, checked_parts, file_name, read_checked
from replaysvc_core.arrays import Columns
from replaysvc_core.errors import ReplayError, StorageError
from replaysvc_core.identity import RequestId
from replaysvc_core.messages import Json, Message

_PARTIAL = ".partial"
_SENDERS = 256


class WeightFiles:
    """The newest versions of a dataset's named weights.

    A file is named by its version, and holds a safetensors file followed by its CRC-32C.
    """

    def __init__(self, files: Files, dataset: Path) -> None:
        self._files = files
        self._root = dataset / "weights"
        # Held while a version is written. Readers need none, since a version never changes.
        self._lock = threading.RLock()
        self._closed: ReplayError | None = None
        self._answers: Answers | None = None
        # The version, by name, that is being written and may not be served yet.
        self._unsynced: dict[str, int] = {}

    def put(self, name: str, arrays: Columns, request: RequestId | None = None) -> int:
        """Store the next version and return its number; for a request's copy, the earlier one's."""
        files, directory = self._files, self._root / file_name(name)
        with self._lock:
            if self._closed:
                raise copy.copy(self._closed)
            files.ensure_directory(directory)
            old, answers = self._versions(directory), self.answers()
            answer = answers.find(request)
            # They are read from the files again, unless this goes well.
            self._answers = None
            if answer:
                version: int = answer["result"]
            else:
                version = self._unsynced[name] = max(old, default=0) + 1
                if request:
                    answers.note(request, {"result": version})
                header = {"version": version, "answers": answers.to_json()}
                self._write(directory / _PARTIAL, Message(header, arrays))
                files.rename(directory / _PARTIAL, directory / str(version))
            # Protects the new version's whole path, before the old one goes.
            for path in (directory, self._root, self._root.parent):
                files.sync_path(path)
            self._answers = answers
            self._unsynced.pop(name, None)
            with contextlib.suppress(OSError):
                for number in old:
                    if number < version:
                        files.remove(directory / str(number))
            return version

    def get(
        self, name: str, newer_than: int, reserve: Callable[[int], None]
    ) -> tuple[int, Columns] | None:
        """The newest version's number and arrays, or None if there is none past `newer_than`."""
        directory, data = self._root / file_name(name), None
        while data is None:
            versions = self._versions(directory)
            version = max(set(versions) - {self._unsynced.get(name, 0)}, default=0)
            if version <= newer_than:
                return None
            # A newer one may replace it at any time.
            with contextlib.suppress(FileNotFoundError):
                reserve(self._files.size(directory / str(version)))
                data = self._files.read_writable(directory / str(version))
        if self._closed:
            # By now the directory may be that of a new dataset.
            raise copy.copy(self._closed)
        if (message := read_checked(data)) is None:
            raise StorageError(f"version {version} of weights {name!r} is damaged: put them again")
        return message.header["version"], message.arrays

    def answers(self) -> Answers:
        """Each file has those of the requests up to its own, so they reach the disk with it."""
        with self._lock:
            if self._answers is None:
                answers = Answers(_SENDERS)
                for path in self._paths():
                    answers.load(self._header(path).get("answers", {}))
                self._answers = answers
            return self._answers

    def damaged(self) -> list[Path]:
        return [path for path in self._paths() if not read_checked(self._files.read(path))]

    def close(self, error: ReplayError) -> None:
        with self._lock:
            self._closed = error

    def _write(self, path: Path, message: Message) -> None:
        try:
            self._files.write_file(path, checked_parts(message))
        except OSError:
            # What was written of it may be what has filled the disk.
            with contextlib.suppress(OSError):
                self._files.remove(path)
            raise

    def _header(self, path: Path) -> Json:
        """Empty if the file is damaged, which `get` reports."""
        message = read_checked(self._files.read_writable(path))
        return message.header if message else {}

    def _paths(self) -> list[Path]:
        names = self._files.names(self._root) if self._files.exists(self._root) else []
        return [self._root / n / str(v) for n in names for v in self._versions(self._root / n)]

    def _versions(self, directory: Path) -> list[int]:
        if not self._files.is_directory(directory):
            return []
        return [int(name) for name in self._files.names(directory) if name.isdigit()]
