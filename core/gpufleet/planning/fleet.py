"""Which instances a fleet should have."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Literal

from gpufleet.hosts.target import SshTarget
from gpufleet.planning.capacity import Blocks
from gpufleet.planning.offers import fleet_offer_problem
from gpufleet.planning.sighting import Sighting
from gpufleet.planning.teardown import due_for_teardown
from gpufleet.records.instance import LOCAL, InstanceRecord, Policy, fleet_key
from gpufleet.records.kubernetes import KUBERNETES
from gpufleet.spec.fleets import FleetSpec

FLEET_IDLE_SECONDS = 3 * 24 * 3600
RUN_IDLE_SECONDS = 5 * 60

Duration = int | Literal["off"] | None


@dataclass(frozen=True)
class FleetView:
    """A fleet's spec beside what was seen of its instances."""

    name: str
    spec: FleetSpec
    sightings: Sequence[Sighting] = ()
    stack: str | None = None
    protected: bool = False
    """Pulumi's `protect`: idleness never deletes its machines."""
    spared: bool = False
    """None is dropped for idleness by this plan, whatever its policy is from now on."""

    @property
    def key(self) -> str:
        return fleet_key(self.stack, self.name)

    @property
    def room(self) -> int | None:
        """How many more machines it may rent, if there is a limit. One counts until it is confirmed gone."""
        most = self.spec.nodes.max if self.spec.nodes else 0
        return None if most is None else max(0, most - sum(not s.gone for s in self.sightings))

    @cached_property
    def internal_ips(self) -> dict[SshTarget | None, str]:
        """The addresses that its file gives to hosts."""
        ssh = self.spec.ssh_config
        hosts = zip(ssh.hosts, wanted_hosts(self.spec), strict=True) if ssh else ()
        return {wanted.target: host.internal_ip for host, wanted in hosts if host.internal_ip}


@dataclass(frozen=True)
class WantedHost:
    target: SshTarget | None
    blocks: Blocks


@dataclass(frozen=True)
class FleetPlan:
    kept: list[Sighting] = field(default_factory=list)
    """With their records as they should be from now on."""
    dropped: list[tuple[Sighting, str]] = field(default_factory=list)
    """With dstack's name for the reason."""
    new_hosts: list[WantedHost] = field(default_factory=list)
    rentals: int = 0


def local_fleet() -> FleetSpec:
    return FleetSpec.from_stored({"type": "fleet", "name": LOCAL, "backends": [LOCAL]})


def rents(spec: FleetSpec) -> bool:
    return spec.ssh_config is None and list(spec.backends or []) not in ([LOCAL], [KUBERNETES])


def on_kubernetes(spec: FleetSpec) -> bool:
    """Such a fleet has no instances. It sends its runs to a cluster, and says which nodes they may have."""
    return spec.ssh_config is None and spec.backends == [KUBERNETES]


def plan_fleet(fleet: FleetView, now: datetime, *, to_target: bool = False) -> FleetPlan:
    """`to_target` asks for `nodes.target` rather than `nodes.min`, as applying a new or changed fleet does."""
    return _plan_rented(fleet, now, to_target) if rents(fleet.spec) else _plan_owned(fleet)


def idle_seconds(fleet: Duration, run: Duration = None, *, rented_for_run: bool) -> int | None:
    """Return how long an instance may be idle; None is for ever. A written value beats a default."""
    written = [duration for duration in (fleet, run) if duration is not None]
    if not written:
        return RUN_IDLE_SECONDS if rented_for_run else FLEET_IDLE_SECONDS
    return min((duration for duration in written if isinstance(duration, int)), default=None)


def with_policies(
    spec: FleetSpec, instances: Sequence[InstanceRecord], *, protected: bool = False, staying: int = 0
) -> list[InstanceRecord]:
    """Give each of a fleet's instances, most worth keeping first, the policy that follows from the spec.

    `staying` counts those that come before these, and stay.
    """
    assert spec.nodes is not None
    result = []
    for instance in instances:
        outdated = instance.offer is None or fleet_offer_problem(spec, instance.offer) is not None
        # One that was rented before its fleet became a cluster is closed to the others.
        if (
            instance.rental
            and instance.offer
            and instance.offer.private_network
            and spec.placement == "cluster"
        ):
            outdated |= instance.rental.wishes.cluster is None
        draining = outdated or (spec.nodes.max is not None and staying >= spec.nodes.max)
        run_idle = instance.expected[0].idle_duration if instance.expected else None
        idle = idle_seconds(spec.idle_duration, run_idle, rented_for_run=bool(instance.expected))
        # A machine that deletes itself cannot count its fleet, so those that make up the minimum never do.
        if protected or (spec.teardown == "self" and not draining and staying < spec.nodes.min):
            idle = None
        deletes_itself = spec.teardown == "self" and (draining or idle is not None)
        policy = Policy(
            idle_seconds=idle, keep=spec.nodes.min, draining=draining, deletes_itself=deletes_itself
        )
        result.append(instance.but(policy=policy, blocks=instance.blocks if outdated else spec.blocks))
        staying += not (draining or instance.leaving)
    return result


def _plan_rented(fleet: FleetView, now: datetime, to_target: bool) -> FleetPlan:
    nodes = fleet.spec.nodes
    assert nodes is not None
    dropped = [(s, reason) for s in fleet.sightings if (reason := _reason_to_drop_rented(s))]
    rest = [s for s in fleet.sightings if not _reason_to_drop_rented(s)]
    # When the fleet must shrink, busy machines are the ones to stay.
    shrinking = nodes.max is not None and len(rest) > nodes.max
    rest.sort(key=lambda s: (shrinking and s.state != "busy", s.instance.number))
    records = with_policies(fleet.spec, [s.instance for s in rest], protected=fleet.protected)
    revised = [replace(s, instance=record) for s, record in zip(rest, records, strict=True)]

    due = [] if fleet.spared else due_for_teardown(revised, now)
    dropped += [(s, "fleet_spec_mismatch" if s.instance.policy.draining else "idle_timeout") for s in due]
    kept = [s for s in revised if s not in due]
    useful = sum(not (s.instance.policy.draining or s.instance.leaving) for s in kept)
    missing = max(0, (nodes.target if to_target else nodes.min) - useful)
    room = replace(fleet, sightings=kept).room
    return FleetPlan(kept, dropped, rentals=missing if room is None else min(missing, room))


def _reason_to_drop_rented(sighting: Sighting) -> str | None:
    if sighting.gone:
        return "unreachable"
    if sighting.instance.rental is None:
        return "terminated_by_user"
    # Its offers are stale by now, and whatever still needs a machine will ask for one again.
    return "no_offers" if sighting.instance.order is None else None


def _plan_owned(fleet: FleetView) -> FleetPlan:
    wanted = {_login(host.target): host for host in wanted_hosts(fleet.spec)}
    plan = FleetPlan()
    for sighting in fleet.sightings:
        instance = sighting.instance
        if instance.rental:
            # The fleet used to rent. Its machines finish their work and go.
            draining = instance.but(policy=instance.policy.but(draining=True))
            plan.kept.append(replace(sighting, instance=draining))
        elif host := wanted.pop(_login(instance.target), None):
            plan.kept.append(replace(sighting, instance=instance.but(target=host.target, blocks=host.blocks)))
        else:
            plan.dropped.append((sighting, "terminated_by_user"))
    plan.new_hosts.extend(wanted.values())
    return plan


def wanted_hosts(spec: FleetSpec) -> list[WantedHost]:
    ssh = spec.ssh_config
    if ssh is None:
        return [] if on_kubernetes(spec) else [WantedHost(None, "auto")]
    hosts = []
    for host in ssh.hosts:
        jump = host.proxy_jump or ssh.proxy_jump
        target = SshTarget(
            hostname=host.hostname,
            port=host.port or ssh.port,
            user=host.user or ssh.user,
            identity_file=host.identity_file or ssh.identity_file,
            proxy_jump=jump
            and SshTarget(
                hostname=jump.hostname, port=jump.port, user=jump.user, identity_file=jump.identity_file
            ),
        )
        hosts.append(WantedHost(target, host.blocks or spec.blocks))
    return hosts


def _login(target: SshTarget | None) -> tuple[object, ...] | None:
    """Identify an agent, which belongs to a login. Behind two jump hosts, one address can be two machines."""
    if target is None:
        return None
    return target.hostname, target.port or 22, target.user, target.proxy_jump and target.proxy_jump.hostname
