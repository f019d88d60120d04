from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypedDict, Unpack

import pulumi
from pulumi import Output, ResourceOptions

from gpufleet.errors import GpufleetError
from gpufleet.planning.descriptions import describe_rental
from gpufleet.planning.gateways import dns_record, gateway_warnings, host_fleet, in_project, resolve_gateway
from gpufleet.records.gateway import GatewayRecord
from gpufleet.spec.gateways import GatewaySpec
from gpufleet.spec.loading import parse_configuration
from gpufleet_providers.gateway import Entrance
from gpufleet_providers.steps.gateways.siting import Siting, site_gateway
from pulumi_gpufleet.arguments import SshConfigArgs
from pulumi_gpufleet.component import Component
from pulumi_gpufleet.instance import Instance
from pulumi_gpufleet.scope import plain_errors


class CertificateArgs(TypedDict, total=False):
    type: Literal["lets-encrypt", "acme", "internal"]
    directory: str
    email: str
    root: str


class GatewayArgs(TypedDict, total=False):
    backend: str
    region: str
    instance_type: str
    tags: Mapping[str, str]
    ssh_config: SshConfigArgs
    domain: str
    default: bool
    certificate: CertificateArgs | None


class Gateway(Component):
    """A public entrance for services, on a small rented machine or a host of your own.

    The keyword arguments are the keys of `type: gateway`; or pass a `spec` that was read from a file.
    """

    address: Output[str]
    dns_record: Output[dict[str, str] | None]
    """The `name`, `type` and `value` to give a DNS provider. None without a domain."""
    price: Output[float]
    """Dollars per hour."""

    _why_not_retained = "its machine would go on with no stack to delete it; use `protect`"

    def __init__(
        self,
        name: str,
        spec: GatewaySpec | None = None,
        opts: ResourceOptions | None = None,
        *,
        folder: Path | None = None,
        _siting: Siting | None = None,
        **fields: Unpack[GatewayArgs],
    ) -> None:
        super().__init__("gpufleet:index:Gateway", name, opts, kind="gateway")
        scope = self._scope
        with plain_errors():
            # The CLI has observed and planned already, under the gateway's lock.
            siting = _siting or self._plan(self._written("gateway", spec, fields), folder or Path.cwd())
        assert siting.instance
        self.record: GatewayRecord = siting.gateway
        self.instance = Instance(
            scope.project, siting.instance, host_fleet(self.record.spec), ResourceOptions(parent=self)
        )
        after_host = ResourceOptions(parent=self, depends_on=[self.instance.host])
        self.entrance = Entrance(name, scope.project, self.record, after_host)
        scope.gateways[name], scope.entrances[name] = self.record, self.entrance
        self.address = self.entrance.address
        self.dns_record = self.address.apply(self._dns_record)
        self.price = self.instance.price
        self.register_outputs({"address": self.address, "dns_record": self.dns_record, "price": self.price})

    def _plan(self, written: Mapping[str, object], folder: Path) -> Siting:
        scope, checked = self._scope, parse_configuration(written)
        assert isinstance(checked, GatewaySpec)
        spec = in_project(resolve_gateway(checked, folder), self.name, scope.project)
        siting = site_gateway(
            scope.context, spec, scope.market, scope.gateways, stack=scope.stack, preview=scope.preview
        )
        if siting.problem:
            raise GpufleetError(f"Gateway {self.name} has no machine. {siting.problem}")
        self._warn(*gateway_warnings(spec, siting.offers))
        if siting.offers:
            pulumi.log.info(f"{describe_rental(siting.offers)}. It bills until it is deleted.", self)
        return siting

    def _dns_record(self, address: str) -> dict[str, str] | None:
        domain = self.record.domain
        return (
            dict(zip(("name", "type", "value"), dns_record(domain, address), strict=True)) if domain else None
        )
