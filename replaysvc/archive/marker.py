"""The file by which a disk knows that an archive is its own, and that it is not behind."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path

from ..storage.files import Files

# It lies among the datasets, so that whatever wipes or replaces them takes it along. Otherwise
# a wiped disk would pass for one whose datasets were deleted. No dataset's directory has an @.
_NAME = "@archive"
# One sector, rewritten in place: that is atomic, and works on a full disk.
_BYTES = 512
_STAMPS = 8


@dataclasses.dataclass(frozen=True)
class Marker:
    archive: str
    # A digest of the URL.
    place: str
    keep: str
    # Of the index that was last seen, and of those that may have been written since.
    stamps: list[str]

    def is_at(self, url: str) -> bool:
        return self.place == place_of(url)


class MarkerFile:
    def __init__(self, datasets: Path) -> None:
        self.datasets = datasets

    def read(self) -> Marker | None:
        try:
            return Marker(**json.loads((self.datasets / _NAME).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def write(self, marker: Marker, *, create: bool) -> None:
        """Without `create`, it fails if the disk has been wiped under the server."""
        stamps = list(dict.fromkeys(marker.stamps))[:_STAMPS]
        content = json.dumps(vars(marker) | {"stamps": stamps}).encode().ljust(_BYTES)
        files = Files()
        if create:
            files.ensure_directory(self.datasets)
        descriptor = os.open(self.datasets / _NAME, os.O_WRONLY | os.O_CREAT * create, 0o666)
        try:
            os.pwrite(descriptor, content, 0)
            # Protects a stamp, before the bucket has it.
            files.sync(descriptor)
        finally:
            os.close(descriptor)
        if create:
            # Protects the file's name, likewise.
            files.sync_path(self.datasets)


def place_of(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:16]
