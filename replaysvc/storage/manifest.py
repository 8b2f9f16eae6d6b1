"""The manifest: a dataset's state at one position of its journal, replaced atomically.

It is kept twice, so that one damaged file loses nothing.
"""

import errno
import json
from pathlib import Path
from typing import Any

from crc32c import crc32c

from replaysvc.storage.files import Files
from replaysvc.storage.values import value_file
from replaysvc_client.errors import StorageError

FORMAT_VERSION = 1
_FEATURES: frozenset[str] = frozenset()
COPIES = ("manifest.json", "manifest.copy.json")
Manifest = dict[str, Any]
_NO_LINKS = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)


class NoManifest(Exception):
    """Neither copy can be read."""


def stage_manifest(files: Files, directory: Path, state: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, "features": [], **state}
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
            version, features = content["format_version"], set(content["features"])
            stated = content.pop("crc32c", None)
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
            damaged.append(name)
            continue
        # Looked at before the checksum, which another version may compute in another way.
        if version != FORMAT_VERSION or not features <= _FEATURES:
            raise StorageError(
                f"{directory / name} has format version {version!r} and needs the features "
                f"{content['features']}; this release reads version {FORMAT_VERSION} with the "
                f"features {sorted(_FEATURES)}. Upgrade replaysvc"
            )
        if stated == _checksum(content):
            sound.append(content)
        else:
            damaged.append(name)
    if not sound:
        raise NoManifest(f"neither copy of the manifest in {directory} can be read")
    newest = max(sound, key=lambda content: content["generation"])
    return newest, damaged, len(sound) == 2 and sound[0] == sound[1]


def named_files(manifest: Manifest) -> list[str]:
    """The files and segments, within its directory, that hold a manifest's data."""
    names = [f"segments/{name}" for name, _ in manifest["segments"]]
    names += map(value_file, manifest.get("values", {}).get("held", ()))
    return names + [manifest[key] for key in ("erased", "state") if key in manifest]


def _checksum(content: Manifest) -> int:
    return crc32c(json.dumps(content, separators=(",", ":")).encode())


def clone_dataset(files: Files, source: Path, manifest: Manifest, target: Path) -> None:
    """Make `target`, durable but for its own name, from a manifest and the files that it names."""
    directories = [target, *(target / name for name in ("journal", "segments", "values"))]
    for directory in directories:
        files.make_directory(directory)

    def share(old: Path, new: Path, is_directory: bool) -> None:
        if is_directory:
            files.make_directory(new)
            directories.append(new)
            for name in files.names(old):
                share(old / name, new / name, files.is_directory(old / name))
            return
        try:
            files.link(old, new)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            files.write_file(new, [files.read(old)])

    for name in named_files(manifest):
        # A file that is missing here will be reported as damage there too.
        if files.exists(source / name):
            share(source / name, target / name, files.is_directory(source / name))
    # These protect the links. They come last, so that the first commits all and the rest are quick.
    for directory in directories:
        files.sync_path(directory)
    stage_manifest(files, target, manifest)
    publish_manifest(files, target)
