"""The folder in which a running job's keys lie, and the count of who is connected."""

from __future__ import annotations

import fcntl
import os
import shutil
from contextlib import contextmanager, suppress
from typing import ContextManager, Iterator

from ..locks import is_locked, locked
from ..private_files import drafting, replace_file

FOLDER = "access"
ENTRANCE = "connect"
"""The script that a client runs, with no need of an agent call."""
UNATTENDED = "GPUFLEET_UNATTENDED"
"""Set for a connection that does not count as a visit."""


class Door:
    def __init__(self, job_folder: str) -> None:
        self.job_folder = job_folder
        self.folder = os.path.join(job_folder, FOLDER)
        self._visitors = os.path.join(job_folder, "visitors")

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def locked(self) -> ContextManager[None]:
        return locked(os.path.join(self.job_folder, "access.lock"))

    def read(self, name: str) -> str:
        """Return a file's text, which is empty if there is no such file."""
        with suppress(FileNotFoundError), open(self.path(name), encoding="utf-8") as file:
            return file.read()
        return ""

    def write(self, name: str, text: str) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        replace_file(self.path(name), text, durable=False)

    def keep_agent(self, archive: str) -> str:
        """Return a copy of the agent, which upgrades do not remove."""
        copy = self.path("agent.pyz")
        if not os.path.exists(copy):
            os.makedirs(self.folder, 0o700, exist_ok=True)
            with drafting(copy) as draft:
                shutil.copyfile(archive, draft)
        return copy

    def remove(self) -> bool:
        """Return whether there was anything to remove."""
        existed = os.path.isdir(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)
        return existed

    @contextmanager
    def visit(self) -> Iterator[None]:
        """Count as a connection. The kernel drops the lock of a process that dies."""
        descriptor = os.open(self._visitors, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(descriptor)
            yield
        finally:
            os.utime(descriptor)
            os.close(descriptor)

    def last_visited_at(self) -> float:
        """Return when a connection was last known to be open: now if one is, and 0 if none ever was."""
        if not os.path.exists(self._visitors):
            return 0.0
        if is_locked(self._visitors):
            os.utime(self._visitors)
        return os.stat(self._visitors).st_mtime
