"""A folder of records of one kind, a JSON object each."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Generic, TypeVar

from pydantic import ValidationError

from gpufleet.errors import GpufleetError
from gpufleet.records.base import FORMAT, Record
from gpufleet.store.locks import Locks
from gpufleet.store.storage import ABSENT, Folder, Storage

if TYPE_CHECKING:
    from gpufleet.store.origins import Origin

R = TypeVar("R", bound=Record)

_SUFFIX = ".json"


class DamagedRecord(GpufleetError):
    pass


class _Edit(threading.local):
    versions: dict[str, str] | None = None
    """What this thread has read since it began to edit."""


class Shelf(Generic[R]):
    def __init__(
        self, folder: Storage | Path, kind: type[R] | str, locks: Locks, origin: "Origin | None" = None
    ) -> None:
        """A `kind` given as `module:Class` is imported only once there is a record to read.

        A shelf of a shared project needs `origin` if its records can speak of `local`.
        """
        self.storage = (
            Folder(folder, ballast=folder.parent / "ballast") if isinstance(folder, Path) else folder
        )
        self._kind = kind
        self._locks = locks
        self._origin = origin
        self._edit = _Edit()
        self.memory: dict[str, R] | None = None
        """What has been read, and is not read again. `all` notices a record that has changed, and `each` does not."""

    @property
    def folder(self) -> Path:
        """Only for a shelf on this machine."""
        assert isinstance(self.storage, Folder)
        return self.storage.path

    def keys(self) -> list[str]:
        return self.storage.names(_SUFFIX)

    def get(self, key: str) -> R | None:
        item = self.storage.read(_name(key))
        if self._edit.versions is not None:
            self._edit.versions[key] = item.version if item else ABSENT
        return self._parse(item.content, key) if item else None

    def all(self) -> list[R]:
        if self.memory is None:
            return [self._parse(content, key) for key, content in self.storage.read_all(_SUFFIX).items()]
        entries = [entry for entry in self.storage.entries() if entry.name.endswith(_SUFFIX)]
        return list(self._recall({e.name.removesuffix(_SUFFIX): f"{self.storage.name} {e}" for e in entries}))

    def each(self, keys: Sequence[str]) -> Iterator[R]:
        """Yield these records, reading little more than is asked for."""
        return self._recall({key: key for key in keys})

    def _recall(self, labels: Mapping[str, str]) -> Iterator[R]:
        """`labels` has, for each key, what its record is remembered under."""
        known = dict(self.memory or {})
        items = self.storage.read_many([_name(key) for key, label in labels.items() if label not in known])
        for key, label in labels.items():
            if label in known:
                yield known[label]
            elif item := next(items):
                record = self._parse(item.content, key)
                if self.memory is not None:
                    self.memory[label] = record
                yield record

    def put(self, record: R, key: str | None = None) -> R:
        """Store a record under its id, or under another key."""
        key, stored = key or record.id, self._origin.signed(record) if self._origin else record
        # An editor that was frozen for longer than its lock lasted must not undo what was written meanwhile.
        over = (self._edit.versions or {}).pop(key, None)
        self.storage.write(_name(key), stored.model_dump_json(indent=1).encode(), over=over)
        return record

    def change(self, key: str, edit: Callable[[R], R]) -> R | None:
        """Edit a record in one step. Returns None, and writes nothing, if it is no longer here."""
        with self.editing():
            before = self.get(key)
            if before is None:
                return None
            after = edit(before)
            return after if after == before else self.put(after, key)

    @contextmanager
    def editing(self) -> Iterator[None]:
        with self._locks.hold(f"the {self.storage.name} records"):
            self._edit.versions = {}
            try:
                yield
            finally:
                self._edit.versions = None

    def remove(self, key: str) -> None:
        (self._edit.versions or {}).pop(key, None)
        self.storage.remove(_name(key))

    def stamp(self) -> object:
        """Return, cheaply, a value that differs whenever the records are worth reading again."""
        return self.storage.stamp()

    def moved_to(self, storage: Storage, origin: "Origin") -> "Shelf[R]":
        return Shelf(storage, self._kind, self._locks, origin)

    def where(self, key: str) -> str:
        return str(self.storage / _name(key))

    def _parse(self, content: bytes, key: str) -> R:
        kind: type[R] = resolve_name(self._kind) if isinstance(self._kind, str) else self._kind
        try:
            fields = json.loads(content)
            if fields["format"] > FORMAT:
                raise GpufleetError(
                    f"{self.where(key)} was written by a newer gpufleet. Upgrade gpufleet to read it."
                )
            record = kind.model_validate(fields)
        except (ValidationError, ValueError, KeyError, TypeError):
            raise DamagedRecord(
                f"{self.where(key)} is damaged. Restore it from a backup, or move it away and run "
                "`gpufleet doctor`, which finds rented machines that have no record."
            ) from None
        return self._origin.own_view(record) if self._origin else record


@contextmanager
def observing(edit: Callable[[R], R], changed: Callable[[R, R], None]) -> Iterator[Callable[[R], R]]:
    """Wrap an edit, and report what it did once that is stored and the record's lock is free."""
    edits: list[tuple[R, R]] = []

    def observed(before: R) -> R:
        edits.append((before, edit(before)))
        return edits[-1][1]

    yield observed
    if edits:
        changed(*edits[-1])


def _name(key: str) -> str:
    if not key or "/" in key or key.startswith("."):
        raise GpufleetError(f"{key!r} is not a valid name.")
    return key + _SUFFIX
