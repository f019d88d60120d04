"""`type: fleet`: machines to rent, or hosts to reach over SSH."""

import ipaddress
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpufleet.spec.budget import Budget
from gpufleet.spec.environment import Env
from gpufleet.spec.model import Model, Sensitive, Spec
from gpufleet.spec.placement import Provisioning
from gpufleet.spec.problems import Misfit, quote
from gpufleet.spec.resources import Resources
from gpufleet.spec.values import BadValue, Count, Port, Text, matching, parse_count, parse_range, parse_whole


def _blocks(value: object) -> object:
    try:
        if value == "auto":
            return value
        if (count := parse_whole(value)) >= 1:
            return count
    except BadValue:
        pass
    raise BadValue("Should be auto, or a whole number from 1.")


def _private_network(text: str) -> str:
    try:
        network = ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise BadValue(f"{quote(text)} is not a network. Write it like 10.0.0.0/24.") from None
    if not network.is_private:
        raise BadValue(f"{quote(text)} is a public network. Use a private one.")
    return text


def _private_address(text: str) -> str:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise BadValue(f"{quote(text)} is not an IP address.") from None
    if not address.is_private:
        raise BadValue(f"{quote(text)} is a public address. Use a private one.")
    return text


Blocks = Annotated[int | Literal["auto"], BeforeValidator(_blocks)]
# These become arguments of ssh, which would take a leading dash for an option.
SshWord = Annotated[str, matching(r"[^\s-]\S*", "Should be one word that does not start with a dash.")]


class Nodes(Model):
    min: Count = 0
    """The fleet never shrinks below this."""
    target: Count = 0
    """How many to rent on applying. Unset, `min`."""
    max: Count | None = None
    """Runs never grow it beyond this. Unset, no limit."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            span = parse_range(value, parse_count)
            value = {"min": span.min, "max": span.max}
        return {**value, "target": value.get("min")} if value.get("target") is None else value

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if self.max is not None and self.min > self.max:
            raise Misfit(f"Should not be above 'max' ({self.max}).", "min")
        if self.target < self.min or (self.max is not None and self.target > self.max):
            raise Misfit("Should be between 'min' and 'max'.", "target")
        return self


class SshKey(Model):
    public: str
    """The public half."""
    private: Sensitive | None = Field(default=None, repr=False)
    """The private half."""


class SshLogin(Model):
    """What is None is left to the fleet's shared values, then to ssh's own configuration."""

    user: SshWord | None = None
    """Whom to log in as. Unset, `~/.ssh/config` decides."""
    port: Port | None = None
    """The SSH port. Unset, `~/.ssh/config` decides."""
    identity_file: Text | None = None
    """The private key's file. Unset, `~/.ssh/config` or your agent supplies one."""
    ssh_key: SshKey | None = None
    """Not supported: use `identity_file`."""


class ProxyJump(SshLogin):
    hostname: SshWord
    """The jump host's name or address."""


class SshHost(SshLogin):
    hostname: SshWord
    """A name, an address or an alias of `~/.ssh/config`."""
    proxy_jump: ProxyJump | None = None
    """A jump host for this host alone."""
    internal_ip: Annotated[str, AfterValidator(_private_address)] | None = None
    """Where the cluster's other hosts reach it."""
    blocks: Blocks | None = None
    """Replaces the fleet's `blocks` for this host."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"hostname": value} if isinstance(value, str) else value


class SshConfig(SshLogin):
    hosts: Annotated[list[SshHost], Field(min_length=1)]
    """The hosts. One written as a mapping can have a login of its own."""
    proxy_jump: ProxyJump | None = None
    """A host to reach them through."""
    network: Annotated[str, AfterValidator(_private_network)] | None = None
    """The private network, such as 10.0.0.0/24, in which they reach each other."""

    @property
    def has_inline_key(self) -> bool:
        hosts = (login for host in self.hosts for login in (host, host.proxy_jump))
        return any(login and login.ssh_key for login in (self, self.proxy_jump, *hosts))


class FleetSpec(Provisioning, Spec):
    type: Literal["fleet"] = "fleet"
    placement: Literal["any", "cluster"] = "any"
    """With `cluster` the machines share a network, as runs of several nodes need."""
    blocks: Blocks = 1
    """Into how many equal parts each machine is split between jobs. `auto` is as many as can be."""
    nodes: Nodes | None = None
    """How many machines to rent."""
    resources: Resources | None = None
    """What each rented machine must have. Unset, anything."""
    env: Env = Field(default_factory=dict)
    """Variables for every job on the hosts of `ssh_config`."""
    ssh_config: SshConfig | None = None
    """Hosts of your own, instead of rented ones."""
    setup: list[Annotated[str, matching(r"[^\0]*", "Should hold no NUL.")]] = Field(default_factory=list)
    """Commands that run once on each new host, before it takes work."""
    teardown: Literal["self"] | None = None
    """With `self` an idle machine also deletes itself, which puts a cloud key on it."""
    budget: Budget | None = None
    """Limits on what the fleet spends."""
