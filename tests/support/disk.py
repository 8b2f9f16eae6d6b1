"""A file system in memory that can fail any call, and forgets what was not synced.

A file's bytes are durable once the file is synced. A name is durable once its directory is.
"""

import errno
import functools
import itertools
import math
import os
import random
from pathlib import Path

import numpy as np

from replaysvc.embedded import EmbeddedStore
from replaysvc.engine.limits import Limits
from replaysvc.engine.store import OpenStore
from replaysvc.storage.files import Files
from replaysvc_client import Client

ROOT = Path("/store")


class Crash(BaseException):
    """The process dies here. No `except Exception` can see it, and every later call raises it."""


class Node:
    def __init__(self, content):
        self.content = content
        self.synced = content.copy()

    @property
    def is_directory(self):
        return isinstance(self.content, dict)


class Disk(Files):
    def __init__(self, root=None):
        self.root = root or Node({})
        self.calls = []
        # Given the number and name of a call, returns None, "crash" or an errno.
        self.fault = lambda number, call: None
        self.dead = False
        self.descriptors = {}
        self._numbers = itertools.count(100)

    def copy(self):
        # Cached, since links and a directory's two sides share nodes.
        @functools.cache
        def copied(node):
            def side(content):
                if node.is_directory:
                    return {name: copied(child) for name, child in content.items()}
                return content.copy()

            twin = Node(side(node.content))
            twin.synced = side(node.synced)
            return twin

        return Disk(copied(self.root))

    def digest(self):
        """Equal for two disks if all that they hold is, synced or not."""

        @functools.cache
        def digested(node):
            def side(content):
                if node.is_directory:
                    return frozenset((name, digested(child)) for name, child in content.items())
                return bytes(content)

            return hash((side(node.content), side(node.synced)))

        return digested(self.root)

    def after_kill(self):
        """The page cache outlives a process."""
        self.dead = True
        return Disk(self.root)

    def after_power_loss(self, seed=None):
        """Only what was synced. With a seed, any part of the rest may have reached the disk too."""
        self.dead, chance = True, random.Random(seed)

        def survivor(node):
            if not node.is_directory:
                if seed is None or not node.content.startswith(node.synced):
                    return Node(node.synced.copy())
                return Node(node.content[: chance.randint(len(node.synced), len(node.content))])
            entries = {}
            for name in sorted({*node.content, *node.synced}):
                side = node.content if seed is not None and chance.random() < 0.5 else node.synced
                if name in side:
                    entries[name] = survivor(side[name])
            return Node(entries)

        return Disk(survivor(self.root))

    def used(self, node=None):
        node = node or self.root
        return (
            sum(map(self.used, node.content.values())) if node.is_directory else len(node.content)
        )

    def _enter(self, call, path):
        if self.dead:
            raise Crash
        self.calls.append((call, path))
        fault = self.fault(len(self.calls) - 1, call)
        if fault == "crash":
            self.dead = True
            raise Crash
        if fault:
            raise OSError(fault, os.strerror(fault))

    def _find(self, path):
        node = self.root
        for part in path.parts[1:]:
            node = node.content.get(part)
            if node is None:
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        return node

    def _open(self, path):
        number = next(self._numbers)
        self.descriptors[number] = self._find(path), path
        return number

    def create(self, path):
        self._enter("create", path)
        self._find(path.parent).content.setdefault(path.name, Node(bytearray())).content.clear()
        return self._open(path)

    def open(self, path):
        self._enter("open", path)
        return self._open(path)

    def write(self, descriptor, parts):
        node, path = self.descriptors[descriptor]
        data = b"".join(parts)[:20_000]
        try:
            self._enter("write", path)
        except OSError:
            node.content += data[: len(data) // 2]
            raise
        node.content += data
        return len(data)

    def open_to_overwrite(self, path):
        self._enter("open_to_overwrite", path)
        return self._open(path)

    def write_at(self, descriptor, offset, data):
        node, path = self.descriptors[descriptor]
        self._enter("write_at", path)
        part = bytes(data[:700])
        node.content[offset : offset + len(part)] = part
        return len(part)

    def read_into(self, descriptor, offset, buffer):
        node, path = self.descriptors[descriptor]
        self._enter("read_into", path)
        data = node.content[offset : offset + min(len(buffer), 20_000)]
        buffer[: len(data)] = data
        return len(data)

    def map(self, descriptor):
        node, path = self.descriptors[descriptor]
        self._enter("map", path)
        return np.frombuffer(bytes(node.content), np.uint8)

    def sync(self, descriptor):
        node, path = self.descriptors[descriptor]
        self._enter("sync", path)
        node.synced = node.content.copy()

    def truncate(self, descriptor, size):
        node, path = self.descriptors[descriptor]
        self._enter("truncate", path)
        del node.content[size:]

    def close(self, descriptor):
        del self.descriptors[descriptor]

    def make_directory(self, path):
        self._enter("make_directory", path)
        entries = self._find(path.parent).content
        if path.name in entries:
            raise FileExistsError(errno.EEXIST, "File exists", str(path))
        entries[path.name] = Node({})

    def rename(self, source, target):
        self._enter("rename", target)
        self._find(target.parent).content[target.name] = self._find(source)
        del self._find(source.parent).content[source.name]

    def link(self, source, target):
        self._enter("link", target)
        self._find(target.parent).content[target.name] = self._find(source)

    def remove(self, path):
        self._enter("remove", path)
        self._find(path)
        del self._find(path.parent).content[path.name]

    def names(self, directory):
        self._enter("names", directory)
        return sorted(self._find(directory).content)

    def is_directory(self, path):
        return self.exists(path) and self._find(path).is_directory

    def exists(self, path):
        try:
            return bool(self._find(path))
        except FileNotFoundError:
            return False

    def read(self, path):
        self._enter("read", path)
        return bytes(self._find(path).content)

    def size(self, path):
        self._enter("size", path)
        return len(self._find(path).content)

    def free(self, path):
        return math.inf


def open_on(disk):
    """A store with no thread of its own, so that it seals only when a test says so."""
    store = OpenStore(ROOT, disk, Limits())
    return store, Client(EmbeddedStore(store))
