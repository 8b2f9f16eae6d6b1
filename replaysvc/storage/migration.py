"""Reads what earlier format versions stored, as today's version would have stored it.

It works in memory, since snapshots and read-only mounts cannot be rewritten. A dataset's owner
checkpoints when it opens an older one, so no record is ever written under an older manifest.

Version 1 differs from version 2 in its records of rows and in where it keeps marks. Version 2
differs from version 3 only in what it lacks: the flags of absent values, and rows that are never
drawn. Keys and arrays that a version lacks have their defaults.
"""

import numpy as np

from replaysvc.storage.manifest import FORMAT_VERSION, Manifest
from replaysvc.storage.records import LOGS
from replaysvc_core.messages import Message


def is_outdated(manifest: Manifest) -> bool:
    return manifest.format_version < FORMAT_VERSION


def upgraded_record(message: Message) -> Message:
    """Version 1 lists each entry: its id, eight whole numbers, score, log sums and tags."""
    header = dict(message.header)
    if "entries" not in header:
        return message
    entries = sorted(header.pop("entries"), key=lambda entry: entry[1])
    arrays = {
        "entries": np.array([entry[1:9] for entry in entries], np.int64).T,
        "scores": np.array([entry[9] for entry in entries], float),
    }
    for name in dict.fromkeys(name for entry in entries for name in entry[10] or ()):
        arrays[LOGS + name] = np.array([(entry[10] or {}).get(name, 0.0) for entry in entries])
    header["ids"] = [entry[0] for entry in entries if entry[2] == 0]
    header["tags"] = [(entry[1], entry[11]) for entry in entries if entry[11] and entry[5]]
    return Message(header, message.arrays | arrays)


def state_holds_marks(manifest: Manifest) -> bool:
    """Version 1 has priorities and references in its state file, laid out as in a marks file."""
    return manifest.format_version == 1
