"""Instances: those that may exist, and those that are confirmed gone, which are the cost ledger."""

from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from gpufleet.records.base import Record
from gpufleet.records.instance import LOCAL, InstanceRecord, home_of_local, kubernetes_instance
from gpufleet.records.job import JobRecord
from gpufleet.records.kubernetes import Namespace
from gpufleet.store.locks import Locks
from gpufleet.store.shelf import Shelf, observing
from gpufleet.store.storage import Storage

if TYPE_CHECKING:
    from gpufleet.store.origins import Origin

BUILT_IN = InstanceRecord(
    id=LOCAL, number=0, fleet=LOCAL, phase="ready", blocks="auto", created_at=datetime.fromtimestamp(0, UTC)
)


class _Numbers(Record):
    next_by_fleet: dict[str, int] = {}


class Instances:
    def __init__(
        self,
        folder: Storage,
        locks: Locks,
        changed: Callable[[InstanceRecord, InstanceRecord], None],
        origin: "Origin | None" = None,
    ) -> None:
        """`changed` is given each instance before and after an edit."""
        self._changed = changed
        self.live = Shelf(folder / "instances", InstanceRecord, locks, origin)
        self.ended = Shelf(folder / "ledger", InstanceRecord, locks)
        self.given_up = Shelf(folder / "given-up", InstanceRecord, locks)
        """Ended instances with the order that brought no machine, while one is still looked out for."""
        self._numbers = Shelf(folder / "counters", _Numbers, locks)

    def get(self, instance_id: str) -> InstanceRecord | None:
        if instance_id == LOCAL:
            return BUILT_IN
        if home := home_of_local(instance_id):
            return BUILT_IN.but(id=instance_id, home=home)
        if namespace := Namespace.of_instance(instance_id):
            return kubernetes_instance(namespace)
        return self.live.get(instance_id) or self.ended.get(instance_id)

    def latest(self, record: InstanceRecord) -> InstanceRecord:
        """Return an instance as it is on record now, or as given if it is on none."""
        return self.get(record.id) or record

    def host_of(self, job: JobRecord) -> InstanceRecord | None:
        return self.get(job.instance_id) if job.instance_id else None

    def of_fleet(self, fleet_key: str) -> list[InstanceRecord]:
        return sorted((i for i in self.live.all() if i.fleet_key == fleet_key), key=lambda i: i.number)

    def are_out_of_reach(self, fleets: Collection[str]) -> bool:
        """Whether any of these fleets has a machine that only a teammate can reach."""
        return any(map(home_of_local, fleets)) or any(
            i.home and i.fleet_key in fleets for i in self.live.all()
        )

    def ledger(self) -> list[InstanceRecord]:
        """Return every instance for which a machine was, or may have been, rented."""
        # Live ones are read first, so that one that ends meanwhile is seen twice rather than never.
        by_id = {i.id: i for shelf in (self.live, self.ended) for i in shelf.all()}
        return [i for i in by_id.values() if i.order]

    def add(self, record: InstanceRecord) -> InstanceRecord:
        """Store a record unless its id is known, and return what is stored."""
        with self.live.editing():
            if known := self.get(record.id):
                return known
            numbers = self._next_numbers()
            numbers[record.fleet_key] = max(numbers.get(record.fleet_key, 0), record.number + 1)
            self._numbers.put(_Numbers(id="instances", next_by_fleet=numbers))
            return self.live.put(record)

    def change(
        self, record: InstanceRecord, edit: Callable[[InstanceRecord], InstanceRecord]
    ) -> InstanceRecord:
        """Edit the stored form of a record. One that has ended is returned as it is."""
        with observing(edit, self._changed) as observed:
            return self.live.change(record.id, observed) or self.latest(record)

    def end(self, record: InstanceRecord, reason: str, at: datetime) -> InstanceRecord:
        with self.live.editing():
            current = self.live.get(record.id)
            if current is None:
                return self.ended.get(record.id) or record
            ended = current.but(
                phase="terminated", reason=current.reason or reason, ended_at=at, sealed_env=None
            )
            self.ended.put(ended)
            self.live.remove(record.id)
        self._changed(current, ended)
        return ended

    def give_up(self, record: InstanceRecord, at: datetime) -> InstanceRecord:
        """End an instance whose order has brought no machine. Nothing is charged for it."""
        self.given_up.put(record)
        self.change(record, lambda i: i.with_rental(order=None))
        return self.end(record, "error", at)

    def reopen(self, record: InstanceRecord) -> InstanceRecord:
        """Take back the end of an instance, as its machine exists after all."""
        with self.live.editing():
            reopened = self.live.get(record.id) or self.live.put(record.but(ended_at=None))
            self.ended.remove(record.id)
            self.given_up.remove(record.id)
        return reopened

    def next_number(self, fleet_key: str) -> int:
        return self._next_numbers().get(fleet_key, 0)

    def _next_numbers(self) -> dict[str, int]:
        numbers = self._numbers.get("instances")
        return dict(numbers.next_by_fleet) if numbers else {}
