"""The manifest: a dataset's state at one position of its journal, replaced atomically.

It is kept twice, so that one damaged file loses nothing.
"""

import json
from pathlib import Path
from typing import Any

from crc32c import crc32c

from replaysvc_client.errors import StorageError

from .files import Files
from .values import value_file

FORMAT_VERSION = 1
_FEATURES: frozenset[str] = frozenset()
COPIES = ("manifest.json", "manifest.copy.json")

Manifest = dict[str, Any]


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
