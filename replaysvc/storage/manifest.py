"""The manifest: a dataset's state at one position of its journal, replaced atomically.

It is kept twice, so that one damaged file loses nothing.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from crc32c import crc32c

from replaysvc.storage.files import Files, share_tree
from replaysvc.storage.journal import Position
from replaysvc.storage.records import RECORDS, SHARD_LIMITER, DamageReport
from replaysvc.storage.segment import SegmentEntry
from replaysvc.storage.values import value_file
from replaysvc_core.codecs import codec_features
from replaysvc_core.errors import StorageError
from replaysvc_core.fields import codec_names
from replaysvc_core.info import SnapshotInfo, StoredSettings
from replaysvc_core.messages import Json
from replaysvc_core.schema import Schema
from replaysvc_core.sharing import Sharing
from replaysvc_core.system import sync_file_system
from replaysvc_core.tags import Tags

FORMAT_VERSION = 3
# A dataset that is rolled back has this and a key after its first uid, and keeps its identity.
RESTORED = "/restored/"
COPIES = ("manifest.json", "manifest.copy.json")
# A segment has a directory for each field. Past so many, one sync of the whole file system is less
# work than theirs, though it also writes out what other programs have waiting.
_WIDE_DIRECTORIES = 64


class NoManifest(Exception):
    """Neither copy can be read."""


@dataclasses.dataclass
class Counters:
    """Totals over a dataset's whole life."""

    next_serial: int = 0
    # Rows that have arrived. Ages are told by this clock, so a replay erases the same rows.
    clock: int = 0
    total_steps: int = 0
    total_episodes: int = 0
    skipped_updates: int = 0
    # Episodes with lower serials may have had more rows before the dataset was rolled back.
    restored_at: int = 0
    # On a shard, the greatest priority that the others have.
    greatest_elsewhere: float = 0.0


@dataclasses.dataclass(frozen=True)
class ValueFileNumbers:
    """The files of mutable values at a checkpoint."""

    # Those that held rows refer to, and those that were being written.
    held: list[int]
    busy: list[int]
    # The journal may refer to any file from this one on.
    next: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that recovery needs, apart from the files named here and the journal after `journal`."""

    # What a release must support to open the dataset.
    format_version: int = FORMAT_VERSION
    features: frozenset[str] = frozenset()
    name: str
    # Tells the dataset from an earlier one of the same name.
    uid: str
    created: float | None = None
    # Rises with each checkpoint.
    generation: int = 0
    journal: Position = dataclasses.field(default_factory=Position)
    settings: StoredSettings
    schema: Schema
    counters: Counters
    limiter: Json | None = None
    sharing: Sharing | None = None
    # The held episodes' serials, as ranges; the first held row of those that have lost some, as
    # pairs of serial and row; and the serials of those that have not ended.
    live: list[list[int]]
    trimmed: list[list[int]]
    running: list[int]
    # Tags that were set after their episodes' last rows were sealed: pairs of tags and serials.
    tags: list[tuple[Tags, list[int]]] | None = None
    damage: list[DamageReport]
    # The numbers of steps and episodes held.
    size: dict[str, int] | None = None
    values: ValueFileNumbers | None = None
    # The file of statistics and answers, and the file of erased ids.
    state: str | None = None
    erased: str | None = None
    # The files of priorities and references, oldest first.
    marks: list[str] | None = None
    segments: list[SegmentEntry] = dataclasses.field(default_factory=list)
    snapshot: SnapshotInfo | None = None

    @property
    def files(self) -> list[str]:
        """The files and segments, within the dataset's directory, that hold its data."""
        names = [f"segments/{entry.name}" for entry in self.segments]
        names += map(value_file, self.values.held if self.values else ())
        return names + [name for name in (self.erased, self.state, *(self.marks or ())) if name]

    def to_json(self) -> Json:
        data = dict(vars(self))
        data |= {"features": sorted(self.features), "schema": self.schema.to_json()}
        data["sharing"] = self.sharing and self.sharing.to_json()
        for key in _NESTED:
            data[key] = data[key] and dict(vars(data[key]))
        return {key: value for key, value in data.items() if value is not None or key == "limiter"}

    @classmethod
    def from_json(cls, data: Json) -> Manifest:
        """For content that has passed `check_readable`."""
        given = {
            field.name: data[field.name] for field in dataclasses.fields(cls) if field.name in data
        }
        given |= {key: kind(**given[key]) for key, kind in _NESTED.items() if key in given}
        given["features"], given["schema"] = (
            frozenset(given["features"]),
            Schema.from_json(given["schema"]),
        )
        given["sharing"] = Sharing.from_json(given.get("sharing"))
        given["segments"] = list(map(SegmentEntry._make, given["segments"]))
        return cls(**given)


_NESTED: dict[str, type[Any]] = {
    "journal": Position,
    "settings": StoredSettings,
    "counters": Counters,
    "values": ValueFileNumbers,
    "snapshot": SnapshotInfo,
}


def identity_of(uid: str) -> str:
    """What clients know a dataset by. A uid itself may be any text that a caller chose."""
    uid = uid.partition(RESTORED)[0]
    return hashlib.blake2b(uid.encode(errors="replace"), digest_size=16).hexdigest()


def check_readable(data: Json, where: object) -> None:
    """Raise StorageError if a manifest is from a later release, which this one would misread."""
    known = codec_features(codec_names()) | {kind.feature for kind in RECORDS if kind.feature}
    known |= {SHARD_LIMITER}
    version, features = data["format_version"], set(data["features"])
    if version not in range(1, FORMAT_VERSION + 1) or not features <= known:
        raise StorageError(
            f"{where} has format version {version!r} and needs the features "
            f"{data['features']}; this release reads up to version {FORMAT_VERSION}, with the "
            f"features {sorted(known)}. Upgrade replaysvc"
        )


def stage_manifest(files: Files, directory: Path, manifest: Manifest) -> None:
    """Write both copies under temporary names, which `publish_manifest` makes the real ones."""
    content = manifest.to_json()
    text = json.dumps(content | {"crc32c": _checksum(content)}).encode()
    for name in COPIES:
        files.write_file(directory / f".{name}", [text])


def publish_manifest(files: Files, directory: Path) -> None:
    for name in COPIES:
        files.rename(directory / f".{name}", directory / name)
    # Protects both renames. Nothing that the old manifest names may be deleted before this.
    files.sync_path(directory)


def read_manifest(files: Files, directory: Path) -> tuple[Manifest, list[str], bool]:
    """The newest sound copy, the names of damaged copies, and whether the two are the same."""
    sound, damaged = [], []
    for name in COPIES:
        try:
            content = json.loads(files.read(directory / name))
            # Before the checksum, which another version may compute in another way.
            check_readable(content, directory / name)
            stated = content.pop("crc32c", None)
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
            damaged.append(name)
            continue
        if stated == _checksum(content):
            sound.append(content)
        else:
            damaged.append(name)
    if not sound:
        raise NoManifest(f"neither copy of the manifest in {directory} can be read")
    newest = max(sound, key=lambda content: content["generation"])
    return Manifest.from_json(newest), damaged, len(sound) == 2 and sound[0] == sound[1]


def _checksum(content: Json) -> int:
    return crc32c(json.dumps(content, separators=(",", ":")).encode())


def clone_dataset(files: Files, source: Path, manifest: Manifest, target: Path) -> None:
    """Make `target`, durable but for its own name, from a manifest and the files that it names."""
    directories = [target, *(target / name for name in ("journal", "segments", "values"))]
    for directory in directories:
        files.make_directory(directory)

    for name in manifest.files:
        # A file that is missing here will be reported as damage there too.
        if files.exists(source / name):
            directories += share_tree(files, source / name, target / name)
    # These protect the links. They come last, so that the first commits all and the rest are quick.
    is_wide = len(directories) > _WIDE_DIRECTORIES * (1 + len(manifest.segments))
    for directory in [] if is_wide and sync_file_system(target) else directories:
        files.sync_path(directory)
    stage_manifest(files, target, manifest)
    publish_manifest(files, target)
