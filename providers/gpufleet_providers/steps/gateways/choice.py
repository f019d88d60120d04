"""Which of a project's gateways a service gets."""

from collections.abc import Iterable, Mapping

from gpufleet.errors import GpufleetError
from gpufleet.planning.gateway_choice import choose_gateway, has_ssh
from gpufleet.records.gateway import GatewayRecord
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.services import ServiceSpec
from gpufleet.store.project import Store


def gateway_for(
    store: Store, service: ServiceSpec, planned: Mapping[str, GatewayRecord], fleets: Iterable[FleetSpec]
) -> str | None:
    """`planned` holds the gateways of the same plan or program. Raises if the one asked for cannot be used."""
    stored = {gateway.id: gateway for gateway in store.gateways.all() if gateway.id not in planned}
    # A planned default comes first, as it will take the place of the stored one.
    known = {**planned, **stored}
    chosen = choose_gateway(service, store.project, known, out_of_reach=not any(map(has_ssh, fleets)))
    if chosen and chosen.id in stored and not (chosen.folder and store.instances.of_fleet(chosen.fleet_key)):
        raise GpufleetError(
            f"Gateway {chosen.id} is not running. Apply it again, or set `gateway: false` on the service."
        )
    return chosen.id if chosen else None
