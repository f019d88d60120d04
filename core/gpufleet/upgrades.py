"""How a long-lived process notices that gpufleet's files have been replaced under it."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

LOOK_SECONDS = 5.0

_PACKAGES = ("gpufleet", "gpufleet_providers", "gpufleet_control")
_LONGEST_PAUSE_SECONDS = 3600.0


class Upgrade:
    """It goes by the files, not the version, which a pull into an editable install leaves as it is."""

    def __init__(self, folders: Sequence[str] = (), clock: Callable[[], float] = time.monotonic) -> None:
        self._folders = folders or [f for p in _PACKAGES if p in sys.modules for f in sys.modules[p].__path__]
        self._clock = clock
        self._running = self._installed = _fingerprint(self._folders)
        self._looked_at = self._changed_at = self._try_at = clock()

    def waiting_seconds(self) -> float:
        """For how long other code has been seen to lie ready. 0 if none does, or an installer may be at work."""
        now = self._clock()
        if now - self._looked_at >= LOOK_SECONDS:
            self._looked_at, found = now, _fingerprint(self._folders)
            if found != self._installed:
                self._installed, self._changed_at, self._try_at = found, now, now
        return 0.0 if self._installed == self._running else self._looked_at - self._changed_at

    def take_try(self) -> bool:
        """Whether to try the new code now. Code that does not start is tried ever more rarely."""
        waited, now = self.waiting_seconds(), self._clock()
        if not waited or now < self._try_at:
            return False
        self._try_at = now + min(waited + LOOK_SECONDS, _LONGEST_PAUSE_SECONDS)
        return True


def _fingerprint(folders: Iterable[str]) -> int:
    found = set()
    for folder in folders:
        for parent, inner, names in os.walk(folder):
            inner[:] = [name for name in inner if name != "__pycache__"]
            for path in (f"{parent}/{name}" for name in names if name.endswith(".py")):
                with suppress(OSError):
                    stat = os.stat(path)
                    found.add((path, stat.st_size, stat.st_mtime_ns))
    return hash(frozenset(found))
