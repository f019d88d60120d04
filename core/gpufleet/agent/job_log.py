"""A job's output, in segments that are named by the offset of their first byte.

Old segments are dropped, and on a full disk so is new output. Offsets count every byte all the same, so a
reader sees either loss as a gap.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Iterator

from .private_files import replace_file

SEGMENT_BYTES = 16 * 2**20
MAX_SEGMENTS = 16
CHUNK_BYTES = 256 * 1024
MAX_INDEX_BYTES = 512 * 1024


def _segment_path(job_folder: str, start: int) -> str:
    return os.path.join(job_folder, "log", str(start))


def _segment_starts(job_folder: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(os.path.join(job_folder, "log")) if name.isdigit())
    except FileNotFoundError:
        return []


def log_size(job_folder: str) -> int:
    """Return the offset after the last byte that was stored."""
    for start in reversed(_segment_starts(job_folder)):
        with suppress(FileNotFoundError):
            return start + os.path.getsize(_segment_path(job_folder, start))
    return 0


def last_written_at(job_folder: str) -> float:
    starts = _segment_starts(job_folder)
    return os.path.getmtime(_segment_path(job_folder, starts[-1])) if starts else 0.0


def gap_notice(size: int) -> bytes:
    return f"[gpufleet: {size} bytes of output were dropped here]\n".encode()


def read_chunks(job_folder: str, offset: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Yield the output from `offset` to `end`, each chunk with the offset after it."""
    for start in _segment_starts(job_folder):
        if start >= end:
            break
        with suppress(FileNotFoundError), open(_segment_path(job_folder, start), "rb") as segment:
            if start > offset:
                yield start, gap_notice(start - offset)
                offset = start
            segment.seek(offset - start)
            while offset < end:
                chunk = segment.read(min(CHUNK_BYTES, end - offset))
                if not chunk:
                    break
                offset += len(chunk)
                yield offset, chunk
    if offset < end:
        yield end, gap_notice(end - offset)


def read_index(job_folder: str) -> list[tuple[float, int]]:
    entries = []
    with suppress(FileNotFoundError), open(os.path.join(job_folder, "index")) as index:
        for line in index:
            with suppress(ValueError):
                at, offset, _ = line.split(";")
                entries.append((float(at), int(offset)))
    return entries


class LogWriter:
    """Never raises, and so never holds up a job because the disk is full."""

    def __init__(self, job_folder: str, segment_bytes: int = SEGMENT_BYTES) -> None:
        self.size = log_size(job_folder)
        self._folder = job_folder
        self._segment_bytes = segment_bytes
        self._segment: int | None = None
        self._start = self._stored_until = self.size
        self._indexed_at = 0.0

    def write(self, data: bytes) -> None:
        if not data:
            return
        with suppress(OSError):
            self._index(time.time())
        end = self.size + len(data)
        while self.size < end:
            try:
                self._append(data[self.size - end :])
            except OSError:
                if not self._drop_oldest(keep=1):
                    self.size = end

    def _append(self, data: bytes) -> None:
        full = self.size - self._start >= self._segment_bytes
        if self._segment is None or full or self._stored_until != self.size:
            self._segment = self._next_segment()
        self.size += os.write(self._segment, data)
        self._stored_until = self.size

    def _next_segment(self) -> int:
        if self._segment is None:
            # A replica's every start has a writer of its own, and short segments would push out the others.
            for start in _segment_starts(self._folder)[-1:]:
                if self.size == log_size(self._folder) and self.size - start < self._segment_bytes:
                    self._start, self._stored_until = start, self.size
                    return os.open(_segment_path(self._folder, start), os.O_WRONLY | os.O_APPEND)
        else:
            os.close(self._segment)
            self._segment = None
            if self._stored_until == self._start:
                os.unlink(_segment_path(self._folder, self._start))
        self._start = self._stored_until = self.size
        self._drop_oldest(keep=MAX_SEGMENTS - 1)
        return os.open(_segment_path(self._folder, self.size), os.O_WRONLY | os.O_CREAT, 0o600)

    def _drop_oldest(self, keep: int) -> bool:
        starts = _segment_starts(self._folder)
        # The segment being written may be empty, and then it is no substitute for the one before.
        if keep == 1 and self._stored_until == self._start:
            keep = 2
        if len(starts) <= keep:
            return False
        try:
            os.unlink(_segment_path(self._folder, starts[0]))
        except OSError:
            return False
        return True

    def _index(self, now: float) -> None:
        if now - self._indexed_at < 1:
            return
        self._indexed_at = now
        path = os.path.join(self._folder, "index")
        with open(path, "a") as index:
            index.write(f"{now:.3f};{self.size};\n")
            if index.tell() < MAX_INDEX_BYTES:
                return
        with open(path) as index:
            replace_file(path, "".join(index.readlines()[::2]), durable=False)
