"""What a gateway needs, and what of its configuration is honoured."""

import ipaddress
import os
import re
import ssl
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.offers import Offer
from gpufleet.planning.fleet import wanted_hosts
from gpufleet.planning.resolution import resolve_fleet
from gpufleet.records.gateway import GatewayRecord
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.gateways import AcmeCertificate, GatewaySpec
from gpufleet.spec.interpolation import interpolate
from gpufleet.spec.text import Unreadable, read_text

PORTS = (80, 443)
MODELS_LABEL = "gateway"
"""The subdomain of the routes that all models share."""

_RENTAL_KEYS = ("backend", "region", "instance_type", "tags")
_SMALL_MACHINE = {"cpu": "1..", "memory": "1GB..", "disk": "10GB..", "gpu": "0.."}
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_MAX_DOMAIN_LENGTH = 200
_CHOICES_SHOWN = 20
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


def supported_gateway(spec: GatewaySpec) -> GatewaySpec:
    if refused := list(_refused(spec)):
        raise GpufleetError(f"Not supported, so remove it to apply this gateway: {', '.join(refused)}.")
    return spec


def resolve_gateway(spec: GatewaySpec, folder: Path) -> GatewaySpec:
    """Refuse what is not honoured, and take in the files that it names. Relative paths start at `folder`."""
    stored = supported_gateway(spec).to_stored()
    if spec.ssh_config:
        stored["ssh_config"] = resolve_fleet(host_fleet(spec), {}, {}, folder).to_stored()["ssh_config"]
    if isinstance(spec.certificate, AcmeCertificate) and spec.certificate.root:
        stored["certificate"]["root"] = _root_certificates(spec.certificate.root, folder)
    return GatewaySpec.from_stored(stored)


def in_project(spec: GatewaySpec, name: str, project: str) -> GatewaySpec:
    """Give it its name, and its domain in the form that certificates and routes use."""
    if spec.domain is None:
        return spec.with_overrides({"name": name})
    domain = interpolate(spec.domain, {"run": {"project_name": project}}).strip().rstrip(".").lower()
    if (
        len(domain) > _MAX_DOMAIN_LENGTH
        or not re.fullmatch(rf"(?:{_LABEL}\.)*{_LABEL}", domain)
        or _ip(domain)
    ):
        raise GpufleetError(
            f"`domain` should be a name such as example.com, with no scheme, port or `*.`, not {domain[:80]!r}."
        )
    return spec.with_overrides({"name": name, "domain": domain})


def host_fleet(spec: GatewaySpec) -> FleetSpec:
    """Return a fleet of the gateway's one host, which idleness never shrinks."""
    if spec.ssh_config:
        return FleetSpec.from_stored({"ssh_config": spec.ssh_config.to_stored()})
    size = {"instance_types": [spec.instance_type]} if spec.instance_type else {"resources": _SMALL_MACHINE}
    place = {"backends": [spec.backend], "regions": [spec.region], "tags": spec.tags}
    return FleetSpec.from_stored({"nodes": 1, "idle_duration": "off", **place, **size})


def offers_in_place(spec: GatewaySpec, offers: Sequence[Offer]) -> list[Offer] | str:
    """Return those of a backend's offers that have the gateway's region and type, or why none has."""
    left = [offer for offer in offers if offer.shape.arch == "x86"]  # Caddy can be sent only to those.
    for key in ("region", "instance_type"):
        wanted = getattr(spec, key)
        listed = sorted({getattr(offer, key) for offer in left})
        left = [offer for offer in left if wanted is None or getattr(offer, key).lower() == wanted.lower()]
        if not left:
            shown = ", ".join(listed[:_CHOICES_SHOWN]) + (", ..." if listed[_CHOICES_SHOWN:] else "")
            return f"{spec.backend} offers nothing with `{key}: {wanted}`. It has {shown}."
    return left


def without_gpus(offers: Sequence[Offer]) -> list[Offer]:
    """A machine with GPUs is not even a fallback, unless there is no other."""
    return [offer for offer in offers if not offer.shape.gpu_count] or list(offers)


def moving_keys(before: GatewaySpec, after: GatewaySpec) -> list[str]:
    """Return the changed keys that would need another machine, and so another address."""
    if before.ssh_config and after.ssh_config:
        old, new = (wanted_hosts(host_fleet(spec))[0].target for spec in (before, after))
        assert old
        assert new
        same = (old.hostname, old.port or 22, old.user) == (new.hostname, new.port or 22, new.user)
        return [] if same else ["ssh_config"]
    return [key for key in ("ssh_config", *_RENTAL_KEYS) if getattr(before, key) != getattr(after, key)]


def gateway_warnings(spec: GatewaySpec, offers: Sequence[Offer]) -> Iterator[str]:
    if offers and offers[0].shape.gpu_count:
        yield (
            f"{offers[0].instance_type} has GPUs, which a gateway never uses, and costs ${offers[0].price:.2f}/h. "
            "Prefer a backend with CPU machines, or a host of your own with `ssh_config`."
        )
    if spec.domain is None:
        yield "It has no `domain`, so no service can use it yet."
    if spec.certificate is None:
        yield "With `certificate: null`, requests and their tokens travel unencrypted."
    if spec.ssh_config:
        address = _ip(spec.ssh_config.hosts[0].hostname)
        if address and address.is_private and spec.certificate and spec.certificate.type == "lets-encrypt":
            yield (
                "Let's Encrypt must reach ports 80 and 443 from the internet. "
                "If it cannot, set `certificate: {type: internal}`."
            )
        yield from (
            f"`{key}` has no effect beside `ssh_config`." for key in _RENTAL_KEYS if getattr(spec, key)
        )


def dns_record(domain: str, address: str) -> tuple[str, str, str]:
    """Return the name, type and value of the one record that a gateway needs."""
    ip = _ip(address)
    return f"*.{domain}", "CNAME" if ip is None else "A" if ip.version == 4 else "AAAA", address


def should_be_default(spec: GatewaySpec, others: Sequence[GatewayRecord], was_default: bool) -> bool:
    if spec.default is not None:
        return spec.default
    return was_default or not any(other.default for other in others)


def _refused(spec: GatewaySpec) -> Iterator[str]:
    if spec.replicas > 1:
        yield "`replicas` above 1"
    if spec.load_balancer:
        yield "`load_balancer`"
    if not spec.public_ip:
        yield "`public_ip: false`"
    if spec.certificate and spec.certificate.type in ("acm", "gcp-cm"):
        yield f"a `certificate` of type {spec.certificate.type}"
    ssh = spec.ssh_config
    if ssh is None and spec.backend in ("kubernetes", "local", "remote"):
        yield f"`backend: {spec.backend}` (use a cloud, or `ssh_config`)"
    if ssh and ssh.has_inline_key:
        yield "`ssh_key` (use `identity_file` or ssh-agent)"


def _root_certificates(path_or_text: str, folder: Path) -> str:
    """Only certificates are kept, as such a file may hold its private key too."""
    text = path_or_text
    if not _PEM.search(text):
        try:
            text = read_text(folder / os.path.expanduser(path_or_text))
        except Unreadable as error:
            raise GpufleetError(f"`certificate.root`: {error}") from None
    found = "".join("\n".join(map(str.strip, block.splitlines())) + "\n" for block in _PEM.findall(text))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=found)
    except (ssl.SSLError, ValueError, TypeError):
        raise GpufleetError("`certificate.root` should be a file of PEM certificates.") from None
    return found


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
