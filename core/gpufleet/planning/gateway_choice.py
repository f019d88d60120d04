"""Which gateway a service gets."""

from collections.abc import Mapping

from gpufleet.errors import GpufleetError
from gpufleet.planning.gateways import MODELS_LABEL
from gpufleet.records.gateway import GatewayRecord
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.services import ServiceSpec


def choose_gateway(
    service: ServiceSpec,
    project: str,
    gateways: Mapping[str, GatewayRecord],
    *,
    out_of_reach: bool = False,
) -> GatewayRecord | None:
    """Return the gateway that a service's `gateway` field leads to. Raises if it cannot be used."""
    choice = service.gateway
    if choice is False or (choice is None and out_of_reach):
        return None
    usable = {name: gateway for name, gateway in gateways.items() if not gateway.deleting}
    if choice is None or choice is True:
        found = next((gateway for gateway in usable.values() if gateway.default), None)
        if found is None and choice:
            raise GpufleetError(
                f"`gateway: true` needs a default gateway, and project {project} has none. "
                "Apply a `type: gateway` file, or run `gpufleet gateway update NAME --set-default`."
            )
    elif choice.project not in (None, project):
        raise GpufleetError(f"`gateway: {choice}` is another project's, and gateways are not shared.")
    elif (found := usable.get(choice.name)) is None:
        raise GpufleetError(
            f"Project {project} has no gateway named {choice.name}. `gpufleet gateway` lists them."
        )
    if found and (problem := _misfit(service, found, out_of_reach)):
        raise GpufleetError(f"Gateway {found.id} {problem}, or set `gateway: false` on the service.")
    return found


def has_ssh(fleet: FleetSpec) -> bool:
    """A gateway reaches replicas only through their hosts' SSH."""
    return not (fleet.backends and set(fleet.backends) <= {"local", "kubernetes"})


def _misfit(service: ServiceSpec, gateway: GatewayRecord, out_of_reach: bool) -> str | None:
    if gateway.domain is None:
        return f"has no domain. Run `gpufleet gateway update {gateway.id} --domain DOMAIN`"
    if out_of_reach:
        return "cannot reach replicas on this machine or on Kubernetes. Use a fleet with SSH"
    if service.name == MODELS_LABEL:
        return f"keeps {MODELS_LABEL}.{gateway.domain} for the routes of models. Choose another `name`"
    if service.name and service.name.endswith("-"):
        return "cannot make a host name that ends in a dash. Choose another `name`"
    if service.https is True and "https" in service.model_fields_set and gateway.spec.certificate is None:
        return "has no `certificate`, so it cannot serve `https: true`. Set `https: auto`"
    return None
