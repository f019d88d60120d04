from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from gpufleet.planning.descriptions import describe_rental
from gpufleet.planning.gateways import dns_record
from gpufleet.records.gateway import GatewayRecord
from gpufleet.spec.gateways import AcmeCertificate, GatewaySpec
from gpufleet_cli.terminal import plain, table
from gpufleet_control.changes import GatewayChange
from gpufleet_control.reports.gateway_listings import GatewayListing
from gpufleet_control.reports.units import ago, hourly

_STYLES = {"running": "green", "failed": "red", "unreachable": "red"}


def gateways_view(listings: Sequence[GatewayListing], *, verbose: bool) -> RenderableType:
    if not listings:
        return "No gateways, so services are reached through the local proxy. Add one with `gpufleet apply -f FILE`."
    headings = ["NAME", "BACKEND", "HOSTNAME", "DOMAIN", "DEFAULT", "PRICE", "STATUS"]
    headings += ["CERTIFICATE", "SERVICES", "CREATED"] if verbose else []
    notes = [plain(f"{each.gateway.id}: {why}", "yellow") for each in listings for why in each.problems]
    if verbose:
        notes += [plain(line) for each in listings for line in next_steps(each.gateway)]
        notes += [plain(f"{each.gateway.id} logged: {line}", "dim") for each in listings for line in each.log]
    return Group(
        table(headings, [_row(each)[: len(headings)] for each in listings]), *([""] if notes else []), *notes
    )


def gateway_json(listing: GatewayListing) -> dict[str, Any]:
    gateway, spec, record = listing.gateway, listing.gateway.spec, _dns(listing.gateway)
    return {
        "name": gateway.id,
        "status": listing.status,
        "default": gateway.default,
        "domain": gateway.domain,
        "hostname": gateway.address,
        "dns_record": record and dict(zip(("name", "type", "value"), record, strict=True)),
        "certificate": spec.certificate and spec.certificate.type,
        "backend": "remote" if spec.ssh_config else spec.backend,
        "region": None if spec.ssh_config else spec.region,
        "price": listing.instance.price if listing.instance else 0.0,
        "services": listing.services,
        "stack": gateway.stack,
        "created_at": gateway.created_at,
        "problems": listing.problems,
        "log": listing.log,
    }


def next_steps(gateway: GatewayRecord) -> Iterator[str]:
    if record := _dns(gateway):
        yield f"DNS record to set: {'  '.join(record)}"
    certificate = gateway.spec.certificate
    if certificate and certificate.type == "internal":
        yield f"Clients must trust its root: gpufleet gateway get {gateway.id} --root-certificate > root.pem"


def gateway_facts(change: GatewayChange) -> Iterator[tuple[str, str]]:
    spec, instance = change.spec, change.instance
    if change.changed_keys:
        yield "Changes", ", ".join(change.changed_keys)
    if change.offers:
        yield "Runs on", f"a new machine. {describe_rental(change.offers)}"
    elif instance:
        yield "Runs on", instance.label if instance.rental else f"{instance.target}, ports 80 and 443"
    if spec.domain:
        yield "Serves", f"{'https' if spec.certificate else 'http'}://<service>.{spec.domain}/"
        known = instance and instance.target
        yield (
            "DNS",
            "  ".join(dns_record(spec.domain, known.hostname))
            if known
            else f"*.{spec.domain}, once it has an address",
        )
    yield "Certificate", _certificate(spec)
    yield "Default", "yes, so services use it unless they say otherwise" if change.gateway.default else "no"


def _dns(gateway: GatewayRecord) -> tuple[str, str, str] | None:
    return dns_record(gateway.domain, gateway.address) if gateway.domain and gateway.address else None


def _certificate(spec: GatewaySpec) -> str:
    if isinstance(spec.certificate, AcmeCertificate):
        return spec.certificate.directory
    return spec.certificate.type if spec.certificate else "none"


def _row(listing: GatewayListing) -> list[str | Text]:
    gateway, spec = listing.gateway, listing.gateway.spec
    return [
        plain(gateway.id, "bold"),
        "remote" if spec.ssh_config else f"{spec.backend} ({spec.region})",
        gateway.address or "-",
        gateway.domain or "-",
        "yes" if gateway.default else "",
        hourly(listing.instance.price if listing.instance else 0),
        Text(listing.status, _STYLES.get(listing.status, "yellow")),
        _certificate(spec),
        ", ".join(listing.services) or "-",
        ago(gateway.created_at),
    ]
