"""Volumes: those that exist or may exist, by name, and past ones for the bill."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError
from gpufleet.store.locks import Locks
from gpufleet.store.shelf import Shelf
from gpufleet.store.storage import Storage

if TYPE_CHECKING:
    from gpufleet.records.volume import VolumeRecord

_KIND = "gpufleet.records.volume:VolumeRecord"


class Volumes:
    def __init__(self, folder: Storage, locks: Locks) -> None:
        self.live: Shelf[VolumeRecord] = Shelf(folder / "volumes", _KIND, locks)
        self.past: Shelf[VolumeRecord] = Shelf(folder / "past-volumes", _KIND, locks)

    def current(self, volume: VolumeRecord) -> VolumeRecord | None:
        """Return a volume as it is now, and never another that has taken its name."""
        found = self.live.get(volume.name)
        return found if found and found.id == volume.id else None

    def add(self, volume: VolumeRecord) -> VolumeRecord:
        """Store a volume unless its id is known, and return what is stored."""
        with self.live.editing():
            found = self.live.get(volume.name) or self.past.get(volume.id)
            if found and found.id != volume.id:
                raise GpufleetError(f"A volume named {volume.name} has just been made by another command.")
            return found or self.live.put(volume, volume.name)

    def change(self, volume: VolumeRecord, edit: Callable[[VolumeRecord], VolumeRecord]) -> VolumeRecord:
        changed = self.live.change(volume.name, lambda v: edit(v) if v.id == volume.id else v)
        return changed if changed and changed.id == volume.id else volume

    def note_use(self, names: Iterable[str], now: datetime) -> None:
        for name in names:
            self.live.change(name, lambda volume: volume.but(last_used_at=now))

    def end(self, volume: VolumeRecord, now: datetime) -> None:
        with self.live.editing():
            if current := self.current(volume):
                self.past.put(current.but(phase="deleted", attachment=None, ended_at=now))
                self.live.remove(volume.name)

    def ledger(self) -> list[VolumeRecord]:
        """Return every volume that has cost money."""
        volumes = {volume.id: volume for volume in (*self.live.all(), *self.past.all())}
        return [volume for volume in volumes.values() if volume.price]
