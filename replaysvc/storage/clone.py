"""A second dataset directory that shares the first one's files."""

import errno
from pathlib import Path

from .files import Files
from .manifest import Manifest, named_files, publish_manifest, stage_manifest

_NO_LINKS = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)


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
