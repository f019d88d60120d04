"""Checks of the records themselves, and of the CLI's stacks against them."""

import shlex
from collections.abc import Iterator
from functools import partial
from typing import Any

from gpufleet.planning.fleet import rents, wanted_hosts
from gpufleet.records.fleet import FleetRecord
from gpufleet.store.shelf import DamagedRecord, Shelf
from gpufleet.store.storage import Folder
from gpufleet_control.doctor.findings import Finding, Repair, problem, safely, warning
from gpufleet_control.doctor.patient import Patient, each, readable
from gpufleet_control.infrastructure.fleets import fleet_spec
from gpufleet_control.stacks.engine import fleet_stack, hold_stack, is_being_updated
from gpufleet_providers.steps.context import Context

_RECONCILE = "gpufleet reconcile"


def damaged_records(patient: Patient) -> Iterator[Finding]:
    store = patient.store
    shelves: list[Shelf[Any]] = [store.instances.live, store.instances.ended, store.fleets, store.runs.live]
    for shelf in [*shelves, store.guards]:
        yield from each(shelf.keys(), partial(_damage, shelf))
    for _ in store.runs.history():  # Raises at a damaged one, with its path.
        pass


def against_the_records(patient: Patient) -> Iterator[Finding]:
    yield from each(patient.store.checkpoints.stacks(), partial(_check_stack, patient))


def fleets(patient: Patient) -> Iterator[Finding]:
    yield from each(readable(patient.store.fleets), partial(_check_fleet, patient))


def _damage(shelf: Shelf[Any], key: str) -> Iterator[Finding]:
    try:
        shelf.get(key)
    except DamagedRecord:
        if not isinstance(shelf.storage, Folder):
            yield problem(f"{shelf.where(key)} is damaged. Restore an earlier version, or move it away.")
            return
        path = shelf.folder / f"{key}.json"
        aside = path.with_suffix(".damaged")
        yield problem(
            f"{path} is damaged. Restore it from a backup if you have one.",
            Repair("Move it aside", shlex.join(["mv", str(path), str(aside)]), partial(path.rename, aside)),
        )


def _check_stack(patient: Patient, name: str) -> Iterator[Finding]:
    store = patient.store
    locks = store.checkpoints.engine_locks(name)
    if is_being_updated(store, name) or any(lock.live for lock in locks):
        return  # It is being updated.
    try:
        state = store.checkpoints.read(name)
    except ValueError:
        yield problem(f"The state of stack {name} is damaged. Restore it under {store.checkpoints.storage}.")
        return
    if state is None:
        return
    left = [
        what for what, found in (("a stale lock", locks), ("pending operations", state.interrupted)) if found
    ]
    if left:
        yield problem(
            f"An update of stack {name} died, and left {' and '.join(left)}.",
            safely(f"Recover stack {name}", partial(_recover, patient.context, name)),
        )
    fleet = name.removeprefix(fleet_stack(""))
    if fleet != name and fleet not in store.fleets.keys():  # noqa: SIM118
        yield problem(f"Stack {name} has no fleet on record. Apply the fleet's file again.")
    known = {*store.instances.live.keys(), *store.instances.ended.keys()}
    for instance in state.instances():
        if instance.id not in known:
            yield warning(f"Stack {name} declares {instance.label}, which has no record.")


def _recover(context: Context, name: str) -> None:
    with hold_stack(context, name, wait=False) as stack:
        stack.recover()


def _check_fleet(patient: Patient, fleet: FleetRecord) -> Iterator[Finding]:
    store = patient.store
    if is_being_updated(store, fleet_stack(fleet.id)):
        return
    if fleet.deleting:
        yield problem(f"The deletion of fleet {fleet.id} is unfinished.", Repair("Finish it", _RECONCILE))
        return
    spec = fleet_spec(store, fleet)
    present = [instance for instance in patient.present if instance.fleet_key == fleet.id]
    size = sum(not (instance.leaving or instance.policy.draining) for instance in present)
    least = spec.nodes.min if rents(spec) and spec.nodes else len(wanted_hosts(spec))
    state = store.checkpoints.read(fleet_stack(fleet.id))
    if size < least:
        # Reconcile rents only at a price that has been agreed to.
        command = _RECONCILE if fleet.ceiling or not rents(spec) else "gpufleet apply -f FLEET_FILE"
        yield problem(
            f"Fleet {fleet.id} has {size} of its {least} instances. {fleet.problem or ''}".strip(),
            Repair("Rent what is missing" if rents(spec) else "Add what is missing", command),
        )
    elif {i.id for i in (state.instances() if state else [])} != {i.id for i in present}:
        yield warning(
            f"The stack of fleet {fleet.id} is behind its records.", Repair("Update it", _RECONCILE)
        )
