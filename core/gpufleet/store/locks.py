"""Named locks between processes and threads. The system frees a lock when its holder dies."""

import fcntl
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from gpufleet.errors import GpufleetError
from gpufleet.store.files import private_folder
from gpufleet.store.storage import OPEN, Gate

PATIENCE_SECONDS = 90 * 60
"""Longer than the slowest thing done under a lock: booting a bare-metal server."""

_QUIET_SECONDS = 2.0
_GLANCE_SECONDS = 0.1
"""Even who will not wait waits this long, as `held` takes a lock for an instant."""


class LockHeld(GpufleetError):
    pass


class Wait:
    """One caller's wait for a lock."""

    def __init__(
        self, name: str, seconds: float, say: Callable[[str], None] | None, check: Callable[[], object]
    ) -> None:
        self.name, self._seconds, self._say, self._check = name, seconds, say, check
        self._began = time.monotonic()

    def go_on(self, holder: Callable[[], str], ends: str) -> None:
        """Raise if it is time to give up. `ends` says what becomes of the lock when its holder dies."""
        waited = time.monotonic() - self._began
        if waited >= self._seconds:
            raise LockHeld(f"{self.name} is locked by {holder()}. Wait for it, or end that process: {ends}.")
        if self._say and waited >= _QUIET_SECONDS:
            self._say(f"Waiting for {holder()}, which is working on {self.name}")
            self._say = None
        self._check()


class Locks:
    def __init__(self, folder: Path, gate: Gate = OPEN) -> None:
        self._folder = folder
        self._gate = gate

    def hold(
        self,
        name: str,
        *,
        wait_seconds: float = PATIENCE_SECONDS,
        say: Callable[[str], None] | None = None,
        check: Callable[[], object] = bool,
    ) -> AbstractContextManager[None]:
        """Hold a lock, which is not reentrant. A wait is told to `say`, and `check` can end it by raising."""
        return self._holding(Wait(name, wait_seconds, say, check))

    def check(self) -> None:
        """Raise if this process has lost a lock, as it can in a shared project. Call it before doing harm."""

    @contextmanager
    def _holding(self, wait: Wait) -> Iterator[None]:
        from filelock import FileLock, Timeout

        with self._gate.passing():
            lock = FileLock(self._path(wait.name, ".lock"), mode=0o600)
            while True:
                with suppress(Timeout):
                    lock.acquire(timeout=_GLANCE_SECONDS, poll_interval=0.02)
                    break
                wait.go_on(partial(self.holder, wait.name), "its lock goes with it")
            note = self._path(wait.name, ".holder")
            try:
                with suppress(OSError):  # A full disk must not stop a teardown.
                    note.write_text(this_process())
                yield
            finally:
                note.unlink(missing_ok=True)
                lock.release()

    def held(self, name: str) -> bool:
        try:
            with (self._folder / _file_name(name, ".lock")).open("rb") as file:
                # Shared, so that two who look at once do not take each other for the holder.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def holder(self, name: str) -> str:
        try:
            return self._path(name, ".holder").read_text() or "another process"
        except FileNotFoundError:
            return "another process"

    def discard(self, name: str) -> None:
        """Remove the file of a lock whose subject is gone for good."""
        self._path(name, ".lock").unlink(missing_ok=True)

    def _path(self, name: str, suffix: str) -> Path:
        return private_folder(self._folder) / _file_name(name, suffix)


def _file_name(name: str, suffix: str) -> str:
    return quote(name.replace(" ", "-"), safe="") + suffix


def this_process() -> str:
    return f"process {os.getpid()} ({_command()}, since {time.strftime('%H:%M:%S')})"


def _command() -> str:
    # Only the program and its verb: later arguments can hold secrets.
    program = Path(sys.argv[0])
    if program.name == "__main__.py":
        return f"{program.parent.parent.name} {program.parent.name}"
    return " ".join([program.stem, *(word for word in sys.argv[1:2] if word.isalpha())])
