"""For an archive that keeps all: segments that their dataset let go before they were uploaded."""

import contextlib
import logging
import shutil
import threading
from pathlib import Path

from ..storage.files import Files
from ..storage.manifest import Manifest
from .layout import dataset_folder
from .transfer import size_on_disk

log = logging.getLogger("replaysvc")

# Of the room that would be free without the backlog. Writers come before a bucket that is down.
_SHARE = 0.25


class Backlog:
    """They wait in ROOT/NAME/UID/, which outlasts a restart."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files = Files()
        self.enabled = False
        # Names of the segments that are in the bucket, and so need not wait.
        self.uploaded: set[str] = set()
        self.skipped = 0
        self._skipping = False
        # Protects `_sizes`. The store's thread adds to it, and the archive's takes away.
        self._lock = threading.Lock()
        self._sizes: dict[Path, int] = {}
        for path in sorted(root.glob("*/*/*")):
            if path.name.startswith("."):
                self._files.remove_tree(path)
            else:
                self._sizes[path] = size_on_disk(path)

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(self._sizes.values())

    def waiting(self) -> list[tuple[str, Path]]:
        """Each segment with its dataset's folder, oldest first."""
        with self._lock:
            return [(f"{path.parent.parent.name}/{path.parent.name}", path) for path in self._sizes]

    def rescue(self, manifest: Manifest, segment: Path) -> bool:
        if not self.enabled or segment.name in self.uploaded:
            return False
        try:
            size, held = size_on_disk(segment), self.nbytes
            if held + size > _SHARE * (held + shutil.disk_usage(segment).free):
                return self._skip("the backlog has its share of the free disk")
            target = self._root / dataset_folder(manifest) / segment.name
            self._files.ensure_directory(target.parent)
            self._files.rename(segment, target)
        except OSError as error:
            return self._skip(str(error))
        self._skipping = False
        with self._lock:
            self._sizes[target] = size
        return True

    def remove(self, path: Path) -> None:
        with self._lock:
            del self._sizes[path]
        # Renamed first, so that a restart never takes half of it for a segment.
        trash = path.with_name(f".{path.name}")
        with contextlib.suppress(FileNotFoundError):
            self._files.rename(path, trash)
            self._files.remove_tree(trash)

    def _skip(self, cause: str) -> bool:
        if not self._skipping:
            log.error("erased segments are being deleted without reaching the archive: %s", cause)
        self.skipped += 1
        self._skipping = True
        return False
