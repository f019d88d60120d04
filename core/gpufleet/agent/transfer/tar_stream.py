"""Tar files as streams of bytes, so that none is ever whole in memory or on disk."""

from __future__ import annotations

import io
import os
import stat
import tarfile
from typing import Any, BinaryIO, Callable, Iterable, Iterator

from .manifest import FILE, FOLDER, LINK, Entry

PIECE_BYTES = 2**20
END = bytes(2 * tarfile.BLOCKSIZE)

_TYPES = {FILE: tarfile.REGTYPE, FOLDER: tarfile.DIRTYPE, LINK: tarfile.SYMTYPE}


def header(name: str, entry: Entry, mtime: int = 0) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    info.type, info.mode, info.size = _TYPES[entry.kind], entry.mode, entry.size
    info.mtime, info.linkname = mtime, entry.link
    return info


def member(info: tarfile.TarInfo, content: Iterable[bytes] = ()) -> Iterator[bytes]:
    yield info.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
    yield from content
    yield bytes(-info.size % tarfile.BLOCKSIZE)


def in_pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Join small parts, as each piece costs a frame or a system call."""
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)


def of_path(root: str, note: Callable[[str], None]) -> Iterator[bytes]:
    """Pack a file or folder that may be changing. Only a link at the root is followed."""
    pending = [(os.path.realpath(root), "root")]
    while pending:
        path, name = pending.pop()
        try:
            info, file = _look_at(path, name)
            if info and info.isdir():
                children = sorted(os.listdir(path), reverse=True)
                pending += [(os.path.join(path, child), f"{name}/{child}") for child in children]
        except FileNotFoundError:
            continue
        except PermissionError:
            note(f"{path} could not be read, and was left out.")
            continue
        if info:
            yield from member(info, _exactly(file, info.size, path, note) if file else ())
    yield END


def _look_at(path: str, name: str) -> tuple[tarfile.TarInfo | None, BinaryIO | None]:
    found, info = os.lstat(path), tarfile.TarInfo(name)
    info.mode, info.mtime = stat.S_IMODE(found.st_mode), int(found.st_mtime)
    if stat.S_ISREG(found.st_mode):
        info.size = found.st_size
        return info, open(path, "rb")
    if stat.S_ISLNK(found.st_mode):
        info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)
    elif stat.S_ISDIR(found.st_mode):
        info.type = tarfile.DIRTYPE
    else:
        return None, None
    return info, None


def _exactly(file: BinaryIO, size: int, path: str, note: Callable[[str], None]) -> Iterator[bytes]:
    with file:
        while size and (piece := file.read(min(size, PIECE_BYTES))):
            size -= len(piece)
            yield piece
    if size:
        note(f"{path} shrank while it was read, so its copy ends in zeros.")
    for left in range(size, 0, -PIECE_BYTES):
        yield bytes(min(left, PIECE_BYTES))


def open_stream(pieces: Iterator[bytes]) -> tarfile.TarFile:
    return tarfile.open(fileobj=io.BufferedReader(_Reader(pieces)), mode="r|", encoding="utf-8")


class _Reader(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
