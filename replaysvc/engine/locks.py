"""A lock for each name, so that slow work on one dataset holds up no other."""

import contextlib
import threading
import weakref
from collections.abc import Iterator


class NamedLocks:
    """Locks that exist only while some thread holds or awaits them."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: weakref.WeakValueDictionary[str, threading.RLock]
        self._locks = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def hold(self, *names: str) -> Iterator[None]:
        """Several are taken in the order of their names, so that two callers cannot deadlock."""
        with self._guard:
            locks = [self._locks.setdefault(name, threading.RLock()) for name in sorted(names)]
        with contextlib.ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            yield

    def wait_for_all(self) -> None:
        """Return once each lock that is held now has been free."""
        with self._guard:
            names = list(self._locks)
        for name in names:
            with self.hold(name):
                pass
