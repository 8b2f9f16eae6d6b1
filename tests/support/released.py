"""What releases have written. Never regenerate these files: every later release must open them."""

import tarfile
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "storage" / "formats"


def files(name):
    """Each file's path and content."""
    with tarfile.open(FOLDER / name) as archive:
        members = filter(tarfile.TarInfo.isfile, archive)
        return {member.name: archive.extractfile(member).read() for member in members}


def unpack(name, directory):
    """Without empty directories, which a copy may lack too."""
    for path, content in files(name).items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)
    return directory
