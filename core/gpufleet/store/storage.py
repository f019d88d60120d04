"""Where a project's records are kept: the one interface, and its form on this machine's disk."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from gpufleet.errors import GpufleetError, is_full
from gpufleet.store.files import names_in, private_folder, write_file

T = TypeVar("T")

ABSENT = "absent"
"""The version of an object that does not exist."""
CHUNK_BYTES = 1024 * 1024

_BALLAST_BYTES = 1024 * 1024


class Conflict(GpufleetError):
    """An object has changed since it was read, so it was not written."""


class Item(NamedTuple):
    content: bytes
    version: str


class Entry(NamedTuple):
    name: str
    size: int
    modified_at: float


class Storage(Protocol):
    """A folder of objects, on disk or in a bucket. A write shows whole or not at all, and at once."""

    @property
    def name(self) -> str: ...

    def __truediv__(self, name: str) -> "Storage": ...

    def names(self, suffix: str = "") -> list[str]:
        """Return the sorted names, less the suffix, of the objects directly in it."""

    def entries(self) -> list[Entry]:
        """Return the objects at any depth, named by their paths."""

    def size(self, name: str) -> int | None: ...

    def read(self, name: str) -> Item | None: ...

    def read_many(self, names: Sequence[str]) -> Iterator[Item | None]: ...

    def read_all(self, suffix: str) -> dict[str, bytes]:
        """Return the content for each of `names(suffix)`."""

    def stream(self, name: str, start: int = 0) -> Iterator[bytes]:
        """Yield an object of any size. Raises FileNotFoundError."""

    def write(self, name: str, content: bytes, *, over: str | None = None) -> None:
        """Write a small object. Storage whose locks can be lost raises Conflict unless its version is `over`."""

    def write_stream(self, name: str, chunks: Iterable[bytes]) -> None: ...

    def remove(self, name: str) -> None: ...

    def clear(self) -> None:
        """Remove everything in it."""

    def stamp(self) -> object:
        """Return, cheaply, a value that differs whenever the objects directly in it are worth reading again."""


class Gate(Protocol):
    """Keeps a process away from a folder that has ceased to be the project's."""

    def check(self) -> None: ...

    def passing(self) -> AbstractContextManager[None]:
        """Surround a change."""


class OpenGate:
    def check(self) -> None:
        pass

    def passing(self) -> AbstractContextManager[None]:
        return nullcontext()


OPEN = OpenGate()


@dataclass(frozen=True)
class Folder:
    path: Path
    gate: Gate = OPEN
    ballast: Path | None = None
    """A file that sets space aside, so that a machine's deletion can still be recorded on a full disk."""

    @property
    def name(self) -> str:
        return self.path.name

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=self.path / name)

    def names(self, suffix: str = "") -> list[str]:
        return self._looking(lambda: names_in(self.path, suffix), [])

    def entries(self) -> list[Entry]:
        found = []
        for parent, _, names in os.walk(self.path):
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                with suppress(FileNotFoundError):
                    stat = path.stat()
                    found.append(Entry(path.relative_to(self.path).as_posix(), stat.st_size, stat.st_mtime))
        self.gate.check()
        return sorted(found)

    def size(self, name: str) -> int | None:
        return self._looking(lambda: (self.path / name).stat().st_size, None)

    def read(self, name: str) -> Item | None:
        return self._looking(lambda: Item((self.path / name).read_bytes(), ""), None)

    def read_many(self, names: Sequence[str]) -> Iterator[Item | None]:
        return map(self.read, names)

    def read_all(self, suffix: str) -> dict[str, bytes]:
        return {name: item.content for name in self.names(suffix) if (item := self.read(name + suffix))}

    def stream(self, name: str, start: int = 0) -> Iterator[bytes]:
        self.gate.check()
        with (self.path / name).open("rb") as file:
            file.seek(start)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def write(self, name: str, content: bytes, *, over: str | None = None) -> None:
        with self.gate.passing():
            try:
                write_file(self.path / name, content)
            except OSError as error:
                if not is_full(error) or self.ballast is None:
                    raise
                self.ballast.unlink(missing_ok=True)
                write_file(self.path / name, content)
            else:
                if self.ballast and not self.ballast.exists():
                    with suppress(OSError):
                        write_file(self.ballast, bytes(_BALLAST_BYTES))

    def write_stream(self, name: str, chunks: Iterable[bytes]) -> None:
        path = self.path / name
        with self.gate.passing():
            # One name for every try, so that what a killed process left behind does not stay.
            draft = private_folder(path.parent) / f".{path.name}.draft"
            try:
                with draft.open("wb") as file:
                    file.writelines(chunks)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        if self.size(name) is not None:
            with self.gate.passing():
                (self.path / name).unlink(missing_ok=True)

    def clear(self) -> None:
        with self.gate.passing(), suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def stamp(self) -> object:
        return self._looking(lambda: self.path.stat().st_mtime_ns, None)

    def _looking(self, look: Callable[[], T], otherwise: T) -> T:
        try:
            return look()
        except FileNotFoundError:
            return otherwise
        finally:
            # Afterwards, so that a folder which has just been moved away cannot pass for an empty one.
            self.gate.check()
