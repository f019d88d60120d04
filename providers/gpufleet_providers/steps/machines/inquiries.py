"""Asking clouds what they offer, and what has become of a machine. Nothing here changes anything."""

from dataclasses import replace
from typing import Literal

from gpufleet.errors import GpufleetError
from gpufleet.planning.market import Market
from gpufleet.planning.sighting import Sighting
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.store.project import Store
from gpufleet_providers.clouds.registry import Backend, backend_of, gather_offers


def look_at_market(store: Store) -> Market:
    offers, problems = gather_offers(store)
    rentals, volumes = store.instances.ledger(), store.volumes.ledger()
    return Market(offers, utc_now(), store.project, store.settings().budget, rentals, problems, volumes)


def is_gone(store: Store, instance: InstanceRecord) -> bool:
    """Whether the cloud says that an instance's machine will never work again. Raises if it does not answer."""
    return _fate(store, instance) is not None


def _fate(store: Store, instance: InstanceRecord) -> Literal["deleted", "interrupted", "remnant"] | None:
    if not (instance.rental and instance.order and instance.rental.machine_id):
        return None
    backend = backend_of(store, instance.order)
    if may_be_unlisted(instance, backend):
        return None
    machine = next((m for m in backend.cloud.machines() if m.id == instance.rental.machine_id), None)
    if machine is None:
        return "deleted"
    return "interrupted" if machine.interrupted else "remnant" if machine.remnant else None


def may_be_unlisted(instance: InstanceRecord, backend: Backend) -> bool:
    """Whether the machine is so new that the cloud's list may still lack it."""
    assert instance.order is not None
    return instance.inventory is None and utc_now() < instance.order.placed_at + backend.settling


def is_listed(backend: Backend, machine_id: str) -> bool:
    return any(machine.id == machine_id for machine in backend.cloud.machines())


def with_fate(store: Store, sighting: Sighting) -> Sighting:
    try:
        fate = _fate(store, sighting.instance)
        return replace(
            sighting, gone=fate is not None, interrupted=fate == "interrupted", remnant=fate == "remnant"
        )
    except GpufleetError as error:
        return replace(sighting, problem=" ".join(filter(None, [sighting.problem, str(error)])))
