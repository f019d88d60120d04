"""Where clouds and hosts differ from the records. Looking changes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpufleet.agent.protocol import Inventory
from gpufleet.errors import GpufleetError
from gpufleet.planning.sighting import Sighting
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.store.project import Store
from gpufleet_control.reports.listings import as_sighted
from gpufleet_providers.clouds.registry import open_backend, supported_backend_names
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.strays import find_strays
from gpufleet_providers.steps.machines.survey import survey
from gpufleet_providers.steps.volumes import has_vanished

_MEMORY_TOLERANCE = 0.02
"""What Linux reports moves a little from one kernel to the next."""


@dataclass(frozen=True)
class Drift:
    type: str
    name: str
    state: str
    """`gone`, `unrecorded`, `changed`, `missing`, or `unknown` for what could not be looked at."""
    message: str


def find_drift(context: Context) -> list[Drift]:
    store = context.store
    instances = [instance for instance in store.instances.live.all() if not instance.home]
    sightings = survey(context, instances, inventory=True)
    return [
        *(drift for pair in zip(instances, sightings, strict=True) for drift in instance_drift(*pair)),
        *_unrecorded_machines(store),
        *_missing_replicas(context, sightings),
        *_vanished_volumes(store),
    ]


def instance_drift(recorded: InstanceRecord, sighting: Sighting) -> Iterator[Drift]:
    name, seen = recorded.name, sighting.instance
    if sighting.gone:
        yield Drift("instance", name, "gone", f"{recorded.backend} no longer has {recorded.label}.")
    elif problem := sighting.problem or (seen.problem if seen.problem != recorded.problem else None):
        yield Drift("instance", name, "unknown", f"It could not be looked at. {problem}")
    elif differences := list(_differences(recorded.inventory, seen.inventory)):
        yield Drift("instance", name, "changed", f"It has {'; '.join(differences)}.")


def _differences(before: Inventory | None, now: Inventory | None) -> Iterator[str]:
    if before is None or now is None:
        return
    old, new = ({f"{gpu.name} {gpu.id}" for gpu in inventory.gpus} for inventory in (before, now))
    for verb, gpus in (("lost", old - new), ("gained", new - old)):
        if gpus:
            yield f"{verb} {', '.join(sorted(gpus))}"
    if now.cpus != before.cpus:
        yield f"{now.cpus} CPUs, not {before.cpus}"
    if abs(now.memory_gb - before.memory_gb) > before.memory_gb * _MEMORY_TOLERANCE:
        yield f"{now.memory_gb:.0f} GB of memory, not {before.memory_gb:.0f}"
    if now.docker != before.docker:
        yield f"{'gained' if now.docker else 'lost'} Docker"


def _unrecorded_machines(store: Store) -> Iterator[Drift]:
    for name in supported_backend_names(store) if store.keys.has_id else ():
        try:
            strays = find_strays(store, open_backend(store, name))
        except GpufleetError as error:
            yield Drift("backend", name, "unknown", f"Its machines could not be listed. {error}")
            continue
        for stray in strays:
            text = f"{stray.label} has this project's mark but no record. Run `gpufleet doctor`."
            yield Drift("machine", stray.machine.name, "unrecorded", text)


def _missing_replicas(context: Context, sightings: list[Sighting]) -> Iterator[Drift]:
    store = context.store
    replicas = [run for run in store.runs.live.all() if run.replica]
    # This machine and clusters are instances without a record.
    others = {run.job.instance_id for run in replicas if run.sent} - {s.instance.id for s in sightings}
    sightings = sightings + survey(context, [i for id in others if id and (i := store.instances.get(id))])
    ready = [run.replica for each in replicas if (run := as_sighted(each, sightings)).ready]
    for service in store.services.all():
        asleep = service.version.cron and service.not_before and utc_now() < service.not_before
        wanted = sum(group.wanted for group in service.version.groups)
        count = sum(replica is not None and replica.service_id == service.id for replica in ready)
        if count < wanted and not (service.ending or asleep):
            yield Drift("service", service.name, "missing", f"{count} of its {wanted} replicas are ready.")


def _vanished_volumes(store: Store) -> Iterator[Drift]:
    for volume in store.volumes.live.all():
        try:
            if has_vanished(store, volume):
                yield Drift("volume", volume.name, "gone", f"It no longer exists on {volume.place}.")
        except GpufleetError as error:
            yield Drift("volume", volume.name, "unknown", f"It could not be looked for. {error}")
