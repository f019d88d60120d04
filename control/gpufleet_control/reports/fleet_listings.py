"""Fleets as they are now. Nothing here starts Pulumi."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime

from gpufleet.planning.sighting import Sighting
from gpufleet.planning.teardown import teardown_time
from gpufleet.records.gateway import is_gateway_host
from gpufleet.spec.fleets import FleetSpec
from gpufleet_control.infrastructure.fleets import fleet_spec
from gpufleet_control.reports.listings import look_at
from gpufleet_providers.steps.context import Context


@dataclass(frozen=True)
class InstanceListing:
    sighting: Sighting
    teardown_at: datetime | None


@dataclass(frozen=True)
class FleetListing:
    name: str
    instances: list[InstanceListing]
    spec: FleetSpec | None = None
    """None for a fleet of a user's own stack."""
    stack: str | None = None
    status: str = "active"
    problem: str | None = None


def list_fleets(context: Context, *, hurried: bool = True) -> list[FleetListing]:
    store = context.store
    by_fleet: dict[tuple[str | None, str], list[Sighting]] = defaultdict(list)
    instances = [instance for instance in store.instances.live.all() if not is_gateway_host(instance)]
    instances.sort(key=lambda instance: instance.number)
    for sighting in look_at(context, instances, hurried=hurried):
        if not sighting.gone:
            by_fleet[sighting.instance.stack, sighting.instance.fleet].append(sighting)
    listings = [
        FleetListing(
            fleet.id,
            _instances(by_fleet.pop((None, fleet.id), [])),
            fleet_spec(store, fleet),
            status="terminating" if fleet.deleting else "active",
            problem=fleet.problem,
        )
        for fleet in store.fleets.all()
    ]
    return listings + [
        FleetListing(name, _instances(s), stack=stack) for (stack, name), s in by_fleet.items()
    ]


def _instances(sightings: list[Sighting]) -> list[InstanceListing]:
    fleet = [sighting.instance for sighting in sightings]
    return [
        InstanceListing(_without_jobs(sighting), teardown_time(sighting, fleet)) for sighting in sightings
    ]


def _without_jobs(sighting: Sighting) -> Sighting:
    """A host tells of every project's jobs, whose names and errors are not for this one's users."""
    return replace(sighting, status=sighting.status and replace(sighting.status, jobs=[]))
