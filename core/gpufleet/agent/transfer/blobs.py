"""A folder of contents named by their SHA-256. Hosts and the user's store each have one."""

from __future__ import annotations

import hashlib
import os
import re
import time
from contextlib import suppress
from typing import Collection, Iterator

from ..private_files import drafting
from ..wire import AgentError
from .manifest import Entry, Tree, decode

DIGEST = re.compile(r"[0-9a-f]{64}")
UNUSED_SECONDS = 14 * 24 * 3600
DRAFT_SECONDS = 3600


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Blobs:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def touch(self, digest: str, size: int | None = None) -> bool:
        """Mark a blob as just used. Return False if it is missing, or was cut short by a power failure."""
        try:
            os.utime(self._path(digest))
            found = os.path.getsize(self._path(digest))
        except FileNotFoundError:
            return False
        return found > 0 and size in (None, found)

    def add(self, content: bytes) -> str:
        digest = digest_of(content)
        os.makedirs(self.folder, 0o700, exist_ok=True)
        with drafting(self._path(digest)) as draft, open(draft, "xb") as file:
            file.write(content)
        return digest

    def read(self, digest: str) -> bytes:
        with suppress(FileNotFoundError):
            with open(self._path(digest), "rb") as file:
                content = file.read()
            if digest_of(content) == digest:
                return content
            os.unlink(self._path(digest))
        raise AgentError(f"Some of the job's files are missing or damaged in {self.folder}. Apply again.")

    def content(self, entry: Entry) -> Iterator[bytes]:
        return map(self.read, entry.chunks)

    def trees(self, digest: str) -> list[Tree]:
        return decode(self.read(digest))

    def evict(self, needed: Collection[str], spare_bytes: int) -> None:
        """Beside what is needed, keep the most recently used, up to `spare_bytes`."""
        spare, now = [], time.time()
        for name in os.listdir(self.folder) if os.path.isdir(self.folder) else []:
            with suppress(FileNotFoundError):
                found = os.stat(os.path.join(self.folder, name))
                being_written = name.startswith(".") and now - found.st_mtime < DRAFT_SECONDS
                if name not in needed and not being_written:
                    spare.append((found.st_mtime, max(found.st_size, 4096), name))
        for used_at, size, name in sorted(spare, reverse=True):
            spare_bytes -= size
            if spare_bytes < 0 or now - used_at > UNUSED_SECONDS or name.startswith("."):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(self.folder, name))

    def _path(self, digest: str) -> str:
        if not DIGEST.fullmatch(digest):
            raise AgentError(f"{digest!r} is not the id of a bundle or of a part of one.")
        return os.path.join(self.folder, digest)
