"""Observing a gateway, and deciding its host and its proxy's job. Plans and updates do it the same way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from uuid import uuid4

from gpufleet.errors import GpufleetError
from gpufleet.offers import APPROVED_OFFERS, Offer
from gpufleet.planning.demand import Rent
from gpufleet.planning.fleet import FleetView
from gpufleet.planning.gateways import (
    PORTS,
    host_fleet,
    moving_keys,
    offers_in_place,
    should_be_default,
    without_gpus,
)
from gpufleet.planning.market import Market, offers_for
from gpufleet.planning.sighting import Sighting
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import Ceiling
from gpufleet.records.gateway import GatewayRecord, gateway_fleet
from gpufleet.records.instance import InstanceRecord
from gpufleet.spec.gateways import GatewaySpec
from gpufleet.store.project import Store
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.gateways.program import program_version
from gpufleet_providers.steps.machines.roster import Roster


@dataclass(frozen=True)
class Siting:
    gateway: GatewayRecord
    """As it is to be declared."""
    instance: InstanceRecord | None = None
    """None if there is a problem."""
    offers: list[Offer] = field(default_factory=list)
    """What will be rented, best first. Empty if nothing will."""
    problem: str | None = None


def site_gateway(
    context: Context,
    spec: GatewaySpec,
    market: Callable[[], Market],
    planned: Mapping[str, GatewayRecord],
    *,
    stack: str | None = None,
    preview: bool,
    restart: bool = False,
    ceiling: Ceiling | None = None,
    max_offers: int = APPROVED_OFFERS,
) -> Siting:
    """`spec` is resolved and named. `planned` holds the plan's earlier gateways. Nothing over `ceiling` is rented."""
    store, gateway = context.store, _as_declared(context.store, spec, stack, planned)
    fleet = FleetView(gateway_fleet(gateway.id), host_fleet(spec), stack=stack)
    roster = Roster.observe(context, fleet, store.instances.of_fleet(fleet.key), preview=preview)
    roster.conform(market, to_target=True, may_rent=False)
    sighting = next((s for s in roster.view.sightings if s.instance in roster.declared), None)
    if sighting:
        job_id = None if restart else _job_to_keep(gateway, sighting)
        return Siting(_on(gateway, sighting.instance, job_id), sighting.instance)
    if roster.view.room == 0:
        return Siting(
            gateway, problem="Its last machine is still being deleted. Run `gpufleet reconcile` first."
        )
    listed = market()
    own = replace(listed, offers=[offer for offer in listed.offers if offer.backend == spec.backend])
    if not own.offers:
        why = "; ".join(listed.problems) or f"Check that {store.home.config_file} has that backend."
        return Siting(gateway, problem=f"No offers came from {spec.backend}. {why}")
    offers = offers_in_place(spec, own.offers)
    if isinstance(offers, str):
        return Siting(gateway, problem=offers)
    choice = offers_for(roster.view, replace(own, offers=offers), ceiling=ceiling)
    if not isinstance(choice, Rent):
        return Siting(gateway, problem=f"It {str(choice).removeprefix(f'fleet {fleet.name} ')}.")
    offers = without_gpus(choice.offers)[:max_offers]
    instance = _with_open_ports(roster.would_rent(offers), spec)
    return Siting(_on(gateway, instance, None), instance, offers)


def other_gateways(store: Store, name: str) -> Sequence[GatewayRecord]:
    return [gateway for gateway in store.gateways.all() if gateway.id != name and not gateway.deleting]


def _as_declared(
    store: Store, spec: GatewaySpec, stack: str | None, planned: Mapping[str, GatewayRecord]
) -> GatewayRecord:
    assert spec.name is not None
    before = store.gateways.get(spec.name)
    others = [*planned.values(), *(g for g in other_gateways(store, spec.name) if g.id not in planned)]
    if twin := next((other for other in others if spec.domain and other.domain == spec.domain), None):
        raise GpufleetError(
            f"Gateway {twin.id} has the domain {spec.domain} already. Choose another `domain`."
        )
    if before:
        _check_update(store, before, spec, stack)
    record = before or GatewayRecord(
        id=spec.name, uid=uuid4().hex[:12], stored_spec={}, created_at=utc_now(), stack=stack
    )
    return record.but(stored_spec=spec.to_stored(), default=should_be_default(spec, others, record.default))


def _check_update(store: Store, before: GatewayRecord, spec: GatewaySpec, stack: str | None) -> None:
    name = before.id
    if before.stack != stack:
        owner = f"the Pulumi stack {before.stack}" if before.stack else "`gpufleet apply`"
        raise GpufleetError(f"Gateway {name} belongs to {owner}. Change it there, or choose another name.")
    if before.deleting:
        raise GpufleetError(f"Gateway {name} is being deleted. Run `gpufleet reconcile` to finish that.")
    has_host = any(i.order or before.folder for i in store.instances.of_fleet(before.fleet_key))
    if has_host and (keys := moving_keys(before.spec, spec)):
        raise GpufleetError(
            f"`{keys[0]}` of gateway {name} cannot change, as that needs another machine and so another DNS "
            "record. Delete the gateway first, or add one with another name."
        )
    if before.domain and not spec.domain and any(s.publication.gateway == name for s in store.services.all()):
        raise GpufleetError(f"Gateway {name} has services, so it must keep a `domain`.")


def _job_to_keep(gateway: GatewayRecord, sighting: Sighting) -> str | None:
    """A silent host's proxy may well be serving."""
    if gateway.instance_id != sighting.instance.id or gateway.program != program_version():
        return None
    return gateway.job_id if sighting.status is None or gateway.job_id in _running(sighting) else None


def _running(sighting: Sighting) -> list[str]:
    return [job.job_id for job in sighting.status.jobs if not job.finished] if sighting.status else []


def _on(gateway: GatewayRecord, instance: InstanceRecord, job_id: str | None) -> GatewayRecord:
    return gateway.but(instance_id=instance.id, job_id=job_id or uuid4().hex)


def _with_open_ports(instance: InstanceRecord, spec: GatewaySpec) -> InstanceRecord:
    assert instance.rental is not None
    wishes = {"open_ports": list(PORTS), "tags": spec.tags or {}}
    return instance.with_rental(wishes=instance.rental.wishes.model_copy(update=wishes))
