"""Compiles the kernel. The build hook runs this file by itself, so it imports nothing of ours."""

import os
import shlex
import subprocess
import zlib
from pathlib import Path

SOURCE = Path(__file__).with_name("kernel.c")


def library_name() -> str:
    """It has the source's checksum, so that a library of another source is never loaded."""
    return f"kernel-{zlib.crc32(SOURCE.read_bytes()):08x}.so"


def compile_into(folder: Path, *flags: str) -> Path:
    """Raises OSError or CalledProcessError if there is no compiler that works."""
    compiler, library = shlex.split(os.environ.get("CC", "cc")), folder / library_name()
    subprocess.run(
        [*compiler, "-O3", "-shared", "-fPIC", *flags, SOURCE, "-o", library], check=True
    )
    return library
