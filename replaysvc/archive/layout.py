"""What an archive keeps in its bucket. docs/reference/archive.md describes it.

Only the index and the knock are ever replaced. Any other key is written once and never used again,
so a delete that comes late, or from a server that has been replaced, cannot hit what is needed.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from replaysvc.storage.files import file_name
from replaysvc.storage.manifest import Manifest, check_readable
from replaysvc_core.errors import StorageError

VERSION = 1
INDEX = "index.json"
KNOCK = "knock"
DATASETS = "datasets"
# Uploaded last and deleted first, so a segment's folder is whole if it has this.
SEGMENT_TOP = "zarr.json"
_KEY = re.compile(rf"({DATASETS}/[^/]+/[^/]+/(segments|files)/(\d+)-\d+-([^/]+))(/.+)?")


class Stored(NamedTuple):
    """A file or a segment in the bucket. A segment's key is a folder."""

    key: str
    size: int
    sha256: str

    @property
    def is_segment(self) -> bool:
        return is_segment(self.key)


class KeyParts(NamedTuple):
    """What an object's key says of the file or segment that it belongs to."""

    key: str
    epoch: int
    name: str


@dataclasses.dataclass(frozen=True)
class ArchiveRecord:
    """A dataset or a snapshot at one checkpoint. `files` go by their paths in its directory."""

    manifest: Manifest
    files: dict[str, Stored]

    def to_bytes(self) -> bytes:
        return json.dumps({"manifest": self.manifest.to_json(), "files": self.files}).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "ArchiveRecord":
        fields = json.loads(content)
        check_readable(fields["manifest"], "a dataset in the archive")
        return cls(Manifest.from_json(fields["manifest"]), _stored(fields["files"]))


class IndexEntry(NamedTuple):
    """How the index names the current record of one dataset or snapshot."""

    record: Stored
    uid: str
    generation: int
    # Disks that were restored from this record. Each gave out serials that the record lacks.
    restores: int = 0


@dataclasses.dataclass(frozen=True)
class Index:
    """The one object that is ever overwritten. It names the owner and each current record."""

    id: str
    # Rises each time a server takes the archive, and is part of the keys that the server writes.
    epoch: int = 0
    # Random, and new at each write. A disk that knows it is the one that wrote the index.
    stamp: str = ""
    # The server that has the archive; empty once it has stopped.
    owner: str = ""
    keep: str = "live"
    # By directory within the store's `datasets`: NAME, or NAME/snapshots/NAME.
    entries: dict[str, IndexEntry] = dataclasses.field(default_factory=dict)
    # Uploads that no record names yet, by `content_name`, so that a restart need not repeat them.
    spare: dict[str, Stored] = dataclasses.field(default_factory=dict)

    def to_bytes(self) -> bytes:
        entries = {path: entry._asdict() for path, entry in self.entries.items()}
        return json.dumps({"layout": VERSION, **vars(self), "entries": entries}).encode()

    @classmethod
    def from_bytes(cls, content: bytes, url: str) -> "Index":
        try:
            fields = json.loads(content)
            if (version := fields.pop("layout")) != VERSION:
                raise StorageError(
                    f"the archive {url} has layout {version!r}; this release reads layout "
                    f"{VERSION}. Upgrade replaysvc"
                )
            entries = {
                _inside(path): IndexEntry(**entry | {"record": Stored(*entry["record"])})
                for path, entry in fields["entries"].items()
            }
            return cls(**fields | {"entries": entries, "spare": _stored(fields["spare"])})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise StorageError(f"{url}/{INDEX} is not the index of an archive") from None


def dataset_folder(manifest: Manifest) -> str:
    """A dataset that is deleted and made again has another uid, and so another folder."""
    return f"{file_name(manifest.name)}/{file_name(manifest.uid)}"


def new_key(folder: str, path: str, epoch: int, number: int) -> str:
    kind = "segments" if path.startswith("segments/") else "files"
    name = path.rpartition("/")[2]
    return f"{DATASETS}/{folder}/{kind}/{epoch}-{number}-{name}"


def parse_key(key: str) -> KeyParts | None:
    """None for an object that no server wrote."""
    match = _KEY.fullmatch(key)
    return KeyParts(match[1], int(match[3]), match[4]) if match else None


def is_segment(key: str) -> bool:
    return key.split("/")[3] == "segments"


def content_name(path: str, stored: Stored) -> str:
    """Equal for equal content. A segment's name is random, and is kept by snapshots and forks."""
    return path if stored.is_segment else stored.sha256


def contents(records: dict[str, ArchiveRecord]) -> Iterator[tuple[str, Stored]]:
    for record in records.values():
        for path, stored in record.files.items():
            yield content_name(path, stored), stored


def _stored(items: dict[str, Any]) -> dict[str, Stored]:
    return {_inside(path): Stored(*item) for path, item in items.items()}


def _inside(path: str) -> str:
    """A restore writes to these paths, so none may lead out of the store."""
    if {"", ".", ".."} & set(path.split("/")):
        raise ValueError(f"{path!r} is not a path within a store")
    return path
