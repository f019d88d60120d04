"""What a member may apply, delete and enter. Whatever reaches a host itself is for admins."""

from typing import TypeVar

from gpufleet.planning.launch import image_for
from gpufleet.planning.privileges import reach_of, reach_on
from gpufleet.records.instance import LOCAL
from gpufleet.records.run import RunRecord
from gpufleet.spec.containers import RunBase
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.model import Spec
from gpufleet_control.api import require
from gpufleet_control.infrastructure.fleets import fleet_spec
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.jobs import spec_of

S = TypeVar("S", bound=Spec)


def permitted(context: Context, spec: S) -> S:
    """Return a configuration as the caller may apply it, or raise an error that names what they may not."""
    if context.store.role == "admin":
        return spec
    if reach := reach_of(spec, context.store.settings().host_folders):
        require(context, "admin", reach[0].upper() + reach[1:])
    if isinstance(spec, FleetSpec) and spec.name:
        require_fleet_rights(context, spec.name)
    # Its host is chosen later, perhaps many times, so the rule has to travel with it.
    return spec.with_overrides({"confined": True}) if isinstance(spec, RunBase) else spec


def require_fleet_rights(context: Context, name: str) -> None:
    """A member changes and deletes only the fleets that a member could have made."""
    store = context.store
    fleet = store.fleets.get(name) if store.role != "admin" else None
    if fleet and (reach := reach_of(fleet_spec(store, fleet), ())):
        require(context, "admin", f"Fleet {name} has {reach}, so changing it")


def require_entry(context: Context, run: RunRecord, rank: int) -> None:
    """A shell in a job reaches whatever the job does, whoever started it."""
    store = context.store
    if store.role == "admin":
        return
    spec, instance = spec_of(store, run), store.instances.host_of(run.jobs[rank])
    reach = reach_of(spec, store.settings().host_folders) if spec else None
    if spec and instance and instance.backend == LOCAL:
        reach = "a job on the server's own machine"
    elif spec and instance and image_for(spec, instance, None) is None:
        reach = "a job outside a container"
    elif instance and not reach:
        reach = reach_on(instance, run.jobs[rank].claim, host_network=run.host_network or len(run.jobs) > 1)
    if reach or spec is None:
        require(context, "admin", f"{run.name} has {reach or 'no configuration on record'}, so entering it")
