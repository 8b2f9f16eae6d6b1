"""Policy weights: for each name, the newest of a numbered series of small files."""

import contextlib
import threading
from pathlib import Path

from replaysvc.storage.files import Files, checked_parts, file_name, read_checked
from replaysvc_client._core.arrays import Columns
from replaysvc_client._core.frames import Frame
from replaysvc_client.errors import NotFound, StorageError

_PARTIAL = ".partial"


class WeightFiles:
    """The newest versions of a dataset's named weights.

    A file is named by its version, and holds a safetensors file followed by its CRC-32C.
    """

    def __init__(self, files: Files, dataset: Path) -> None:
        self._files = files
        self._root = dataset / "weights"
        # Protects the files: one version replaces another, and the dataset may be dropped.
        self._lock = threading.Lock()
        self._closed = False

    def put(self, name: str, arrays: Columns) -> int:
        files, directory = self._files, self._root / file_name(name)
        with self._lock:
            if self._closed:
                raise NotFound("the dataset has been closed or deleted")
            files.ensure_directory(directory)
            old = self._versions(directory)
            version = max(old, default=0) + 1
            parts = checked_parts(Frame({"version": version}, arrays))
            files.write_file(directory / _PARTIAL, parts)
            files.rename(directory / _PARTIAL, directory / str(version))
            # Protects the new version's whole path, before the old one goes.
            for path in (directory, self._root, self._root.parent):
                files.sync_path(path)
            with contextlib.suppress(OSError):
                for number in old:
                    files.remove(directory / str(number))
            return version

    def get(self, name: str, newer_than: int) -> tuple[int, Columns] | None:
        """The newest version's number and arrays, or None if there is none past `newer_than`."""
        directory = self._root / file_name(name)
        with self._lock:
            version = max(self._versions(directory), default=0)
            if version <= newer_than:
                return None
            data = self._files.read(directory / str(version))
        if (frame := read_checked(data)) is None:
            raise StorageError(f"version {version} of weights {name!r} is damaged: put them again")
        return frame.header["version"], frame.arrays

    def damaged(self) -> list[Path]:
        names = self._files.names(self._root) if self._files.exists(self._root) else []
        paths = [self._root / n / str(v) for n in names for v in self._versions(self._root / n)]
        return [path for path in paths if not read_checked(self._files.read(path))]

    def close(self) -> None:
        with self._lock:
            self._closed = True

    def _versions(self, directory: Path) -> list[int]:
        if not self._files.is_directory(directory):
            return []
        return [int(name) for name in self._files.names(directory) if name.isdigit()]
