"""What a plan says of each change, as labels and texts."""

from collections.abc import Iterator

from gpufleet.bundles.progress import size_text
from gpufleet.planning.capacity import Capacity
from gpufleet.planning.descriptions import describe_capacity, describe_rental
from gpufleet.planning.fleet import idle_seconds, rents
from gpufleet.records.instance import LOCAL, InstanceRecord
from gpufleet.records.service import Group
from gpufleet.spec.values import format_duration
from gpufleet_cli.views.fleets import describe_size
from gpufleet_cli.views.gateways import gateway_facts
from gpufleet_cli.views.volumes import volume_facts
from gpufleet_control.changes import Change, FleetChange, GatewayChange, RunChange, ServicePlan, VolumeChange

_REMOVALS = {
    "idle_timeout": "idle for too long",
    "fleet_spec_mismatch": "no longer fits the fleet",
    "unreachable": "already gone",
    "no_offers": "never rented",
}


def facts(change: Change) -> Iterator[tuple[str, str]]:
    if isinstance(change, VolumeChange):
        return volume_facts(change)
    if isinstance(change, GatewayChange):
        return gateway_facts(change)
    return _fleet_facts(change) if isinstance(change, FleetChange) else _run_facts(change)


def _fleet_facts(change: FleetChange) -> Iterator[tuple[str, str]]:
    spec = change.spec
    yield "Size", describe_size(spec)
    if spec.setup:
        kept = ", and not on those that it has" if change.kept else ""
        yield "Setup", f"{len(spec.setup)} command{'s' * (len(spec.setup) > 1)}, once on each new host{kept}"
    if change.changed_keys:
        yield "Changes", ", ".join(change.changed_keys)
    if rents(spec) and spec.nodes and spec.nodes.min != spec.nodes.max:
        seconds = idle_seconds(spec.idle_duration, rented_for_run=not spec.nodes.target)
        yield "Idle time", "off, so machines stay" if seconds is None else format_duration(seconds)
        yield "Growth", "machines are rented as runs need them"
    for instance in change.kept:
        yield ("Drains" if instance.policy.draining else "Keeps"), _named(instance)
    for instance in change.added:
        yield "Adds", _named(instance)
    for instance, reason in change.removed:
        yield "Removes", f"{_named(instance)}: {_REMOVALS.get(reason, 'no longer listed')}"


def details(change: Change) -> Iterator[tuple[str, str]]:
    if isinstance(change, FleetChange | RunChange) and change.spec.env:
        yield "Variables", ", ".join(change.spec.env)
    if isinstance(change, RunChange):
        yield "Fleets", ", ".join(change.run.fleets)
        yield "Priority", str(change.run.priority)
        for instance in change.instances:
            yield (
                "Hardware",
                f"{instance.name}: {describe_capacity(Capacity.of_instance(instance)) or 'not seen yet'}",
            )


def _named(instance: InstanceRecord) -> str:
    if instance.rental and instance.order is None and instance.rental.approved:
        return f"{instance.name}. {describe_rental(instance.rental.approved)}"
    return instance.label if instance.rental else f"{instance.name} ({instance.target or 'this machine'})"


def _run_facts(change: RunChange) -> Iterator[tuple[str, str]]:
    spec, run = change.spec, change.run
    yield "Resources", run.resources
    if change.action == "none":
        yield "Status", f"{run.status} already; --force starts it afresh"
        return
    if change.service:
        yield from _service_facts(change, change.service)
    if change.instances:
        python = f", with Python {spec.python}" if spec.python else ""
        yield "Image", change.image or f"none: a plain process{python}"
    if change.bundle:
        yield (
            "Sends",
            f"{change.bundle.files} file{'s' * (change.bundle.files != 1)}, {size_text(change.bundle.bytes)}",
        )
    if run.volumes:
        yield "Mounts", ", ".join(" or ".join(names) for names in run.volumes)
    if spec.outputs:
        yield "Collects", ", ".join(spec.outputs)
    if isinstance(spec.max_duration, int):
        yield "Time limit", format_duration(spec.max_duration)
    if spec.retry:
        yield (
            "Retry",
            f"on {', '.join(spec.retry.on_events)}, waiting up to {format_duration(spec.retry.duration)}",
        )
    yield from _place_facts(change)


def _place_facts(change: RunChange) -> Iterator[tuple[str, str]]:
    run = change.run
    if change.waits:
        yield "Waits", change.waits
        if change.offers:
            yield "May rent", describe_rental(change.offers).removeprefix("Rents ")
    places = [_place(instance, new=instance in change.rentals) for instance in change.instances]
    for place in dict.fromkeys(places):
        yield "Runs on", place
    if change.service:
        if change.offers and not (change.rentals or change.waits):
            yield "May rent", describe_rental(change.offers).removeprefix("Rents ")
        return
    may_grow = change.spec.creation_policy != "reuse" and not change.spec.instances
    if change.instances and run.ceiling and may_grow and not change.rentals:
        terms = f"${run.ceiling.price:.2f}/h, minimum charge ${run.ceiling.minimum_charge:.2f}"
        yield "If taken", f"should that place go first, the fleet may rent one like it ({terms})"


def _place(instance: InstanceRecord, *, new: bool) -> str:
    if instance.kubernetes:
        return str(instance.kubernetes)
    if instance.id == LOCAL:
        return "this machine (the built-in `local` fleet)"
    if new:
        return f"a new machine, {_named(instance)}"
    if instance.phase == "ready":
        return _named(instance) + (", which is rented already" if instance.rental else "")
    return f"{instance.name}, once it is ready" + ("" if instance.rental else " and if it suits")


def warnings_of(change: Change) -> list[str]:
    guard = change.outlook.warning if change.outlook else None
    badly = isinstance(change, RunChange) and change.over and change.run.status == "failed"
    failure = f"It failed, and is not run again until it changes. See `gpufleet logs {change.name}`."
    return [*change.warnings, *filter(None, [guard, failure if badly else None])]


def _service_facts(change: RunChange, plan: ServicePlan) -> Iterator[tuple[str, str]]:
    version = plan.record.version
    if plan.changed_keys:
        yield "Changes", ", ".join(plan.changed_keys)
    for group in version.groups:
        yield "Replicas", (f"{group.name}: " if version.groups[1:] else "") + _group_size(group)
    if plan.downtime:
        yield "Downtime", f"{plan.downtime} Old replicas stop before their successors are ready."
    elif plan.rolls:
        spare = "; an old machine goes once it has been idle" if change.rentals else ""
        yield "Rollout", f"replaces {plan.rolls}, one at a time, each once its successor is ready{spare}"
    if change.run.service and change.run.service.url:
        access = "with a token" if version.publication.auth else "with no token"
        yield "URL", f"{change.run.service.url} ({access})"


def _group_size(group: Group) -> str:
    if group.scaling is None:
        return f"{group.wanted}" + (f" ({group.router} router)" if group.router else "")
    unit = "requests a second" if group.scaling.metric == "rps" else "requests in flight"
    return f"{group.wanted} now, from {group.least} to {group.most}: one for every {group.scaling.target:g} {unit}"
