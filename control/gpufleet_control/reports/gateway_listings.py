"""Gateways as they are now. Nothing here starts Pulumi."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpufleet.errors import GpufleetError
from gpufleet.hosts import gateway as calls
from gpufleet.planning.sighting import Sighting
from gpufleet.records.gateway import GatewayRecord
from gpufleet.records.instance import InstanceRecord
from gpufleet_control.reports.listings import LISTING_TIMEOUT_SECONDS
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.gateways.routes import host_of, unreached
from gpufleet_providers.steps.gateways.tables import services_on
from gpufleet_providers.steps.machines.survey import survey
from gpufleet_providers.steps.machines.tending import note_if_gone

_LOG_BYTES = 4000
_LOG_LINES = 5


@dataclass(frozen=True)
class GatewayListing:
    gateway: GatewayRecord
    status: str
    """`submitted`, `provisioning`, `running`, `unreachable`, `failed` or `terminating`."""
    instance: InstanceRecord | None = None
    services: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    """The last lines of its proxy, which writes only errors, such as those of certificates."""


def list_gateways(context: Context, gateways: Sequence[GatewayRecord]) -> list[GatewayListing]:
    store = context.store
    hosts = [instance for gateway in gateways for instance in store.instances.of_fleet(gateway.fleet_key)]
    sightings = survey(context, hosts, timeout=LISTING_TIMEOUT_SECONDS)
    for sighting in sightings:
        note_if_gone(context, sighting)
    seen = {sighting.instance.fleet_key: sighting for sighting in sightings if not sighting.gone}
    return [_listed(context, gateway, seen.get(gateway.fleet_key)) for gateway in gateways]


def root_certificate(context: Context, gateway: GatewayRecord) -> str:
    certificate, instance = gateway.spec.certificate, host_of(context.store, gateway)
    if certificate is None or certificate.type != "internal":
        raise GpufleetError(
            f"Gateway {gateway.id} has no root of its own: its `certificate` is not `internal`."
        )
    if root := instance and calls.internal_root(context.agent(instance), gateway.uid):
        return root
    raise GpufleetError(f"Gateway {gateway.id} is not running. See `gpufleet gateway get {gateway.id}`.")


def _listed(context: Context, gateway: GatewayRecord, sighting: Sighting | None) -> GatewayListing:
    status, why = _status(gateway, sighting)
    problems, log = [why or gateway.problem], []
    if status == "running" and sighting and gateway.job_id:
        agent = context.agent(sighting.instance)
        try:
            problems += unreached(context, gateway)
            size = (
                next(job.log_bytes for job in sighting.status.jobs if job.job_id == gateway.job_id)
                if sighting.status
                else 0
            )
            tail = (
                b"".join(chunk for _, chunk in agent.read_log(gateway.job_id, size - _LOG_BYTES))
                if size
                else b""
            )
            log = tail.decode(errors="replace").splitlines()[-_LOG_LINES:]
        except GpufleetError as error:
            problems.append(str(error))
    names = [service.name for service in services_on(context.store, gateway)]
    return GatewayListing(
        gateway, status, sighting.instance if sighting else None, names, list(filter(None, problems)), log
    )


def _status(gateway: GatewayRecord, sighting: Sighting | None) -> tuple[str, str | None]:
    again = "Apply it again."
    if gateway.deleting:
        return "terminating", sighting.instance.problem if sighting else None
    if gateway.folder is None:
        return ("failed" if gateway.problem else "provisioning" if sighting else "submitted"), None
    if sighting is None:
        return "failed", f"Its machine is gone. {again} The new one will need a new DNS record."
    if sighting.status is None:
        return "unreachable" if sighting.instance.phase == "ready" else "provisioning", sighting.problem
    job = next((job for job in sighting.status.jobs if job.job_id == gateway.job_id), None)
    if job is None or job.finished:
        return "failed", f"Its proxy has ended. {job.message + ' ' if job and job.message else ''}{again}"
    return ("running", None) if job.serving and job.serving.ready else ("provisioning", job.message)
