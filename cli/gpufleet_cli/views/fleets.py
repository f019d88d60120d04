from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from gpufleet.planning.capacity import Capacity
from gpufleet.planning.descriptions import describe_capacity
from gpufleet.planning.fleet import on_kubernetes
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.values import format_duration
from gpufleet_cli.terminal import plain, table
from gpufleet_control.reports.fleet_listings import FleetListing, InstanceListing
from gpufleet_control.reports.units import ago, ahead, hourly, roughly

_STYLES = {"idle": "green", "busy": "blue", "unreachable": "red"}


def fleets_view(fleets: Sequence[FleetListing], *, verbose: bool) -> RenderableType:
    if not fleets:
        return "No fleets, so tasks run on this machine. Add one with `gpufleet apply -f FILE`."
    headings = ["NAME", "BACKEND", "RESOURCES", "PRICE", "STATUS", "TEARDOWN"]
    rows: list[list[str | Text]] = []
    notes = []
    for fleet in fleets:
        size = f"stack {fleet.stack}" if fleet.spec is None else describe_size(fleet.spec)
        rows.append([plain(fleet.name, "bold"), "", plain(size, "dim"), "", fleet.status, ""])
        rows += [_row(listing, verbose) for listing in fleet.instances]
        problems = [(entry.sighting.instance.name, _problem(entry)) for entry in fleet.instances]
        notes += [
            plain(f"{name}: {why}", "yellow") for name, why in [(fleet.name, fleet.problem), *problems] if why
        ]
    billing = sum(entry.sighting.instance.price for fleet in fleets for entry in fleet.instances)
    total = [plain(f"Billing now: {hourly(billing)}")] if billing else []
    extra = ["HOST", "CREATED"] if verbose else []
    return Group(table([*headings, *extra], rows), *([""] if notes or total else []), *total, *notes)


def describe_size(spec: FleetSpec) -> str:
    if spec.ssh_config:
        return f"{len(spec.ssh_config.hosts)} over SSH"
    if on_kubernetes(spec):
        return "the nodes of Kubernetes"
    if spec.nodes is None:
        return "this machine"
    least, most = spec.nodes.min, spec.nodes.max
    return f"nodes: {least}" if least == most else f"nodes: {least}..{'' if most is None else most}"


def fleet_json(fleet: FleetListing) -> dict[str, Any]:
    return {
        "name": fleet.name,
        "status": fleet.status,
        "stack": fleet.stack,
        "problem": fleet.problem,
        "instances": [_instance_json(listing) for listing in fleet.instances],
    }


def deletion_lines(instances: Sequence[InstanceRecord]) -> Iterator[str]:
    for instance in instances:
        left = (instance.paid_until - utc_now()).total_seconds() if instance.paid_until else 0
        if instance.rental is None:
            yield f"  {instance.name} will leave the fleet; the host itself is not touched"
        else:
            yield f"  {instance.label} will be deleted" + (
                f", with {roughly(left)} of paid time unused" if left > 0 else ""
            )


def _instance_json(listing: InstanceListing) -> dict[str, Any]:
    sighting, instance = listing.sighting, listing.sighting.instance
    capacity = Capacity.of_instance(instance)
    return {
        "name": instance.name,
        "status": sighting.state,
        "backend": instance.backend,
        "price": instance.price,
        "idle_since": sighting.idle_since,
        "teardown_at": listing.teardown_at,
        "paid_until": instance.paid_until,
        "hostname": instance.target.hostname if instance.target else None,
        "machine": instance.rental.machine_name if instance.rental else None,
        "gpus": [{"name": gpu.name, "memory": gpu.memory_gb} for gpu in capacity.gpus] if capacity else [],
        "problem": _problem(listing),
    }


def _row(listing: InstanceListing, verbose: bool) -> list[str | Text]:
    sighting, instance = listing.sighting, listing.sighting.instance
    capacity = Capacity.of_instance(instance)
    brief = (
        capacity.describe_gpus()
        if capacity and capacity.gpus
        else describe_capacity(capacity).split(" disk")[0]
    )
    status = Text(sighting.state, _STYLES.get(sighting.state, "yellow"))
    if capacity and capacity.block_count > 1 and sighting.state == "busy":
        taken = round(sum(claim.share for claim in sighting.claims.values()) * capacity.block_count)
        status.append(f" {taken}/{capacity.block_count}")
    row: list[str | Text] = [
        f"  {instance.name}",
        instance.backend,
        describe_capacity(capacity) if verbose else brief,
        hourly(instance.price),
        status,
        _teardown(listing),
    ]
    return [*row, str(instance.target or "-"), ago(instance.created_at)] if verbose else row


def _teardown(listing: InstanceListing) -> str:
    instance = listing.sighting.instance
    policy = instance.policy
    if listing.teardown_at:
        return ahead(listing.teardown_at) + (
            " (paid time)" if listing.teardown_at == instance.paid_until else ""
        )
    if instance.rental is None or instance.leaving:
        return "-"
    if policy.draining:
        return "when idle (draining)"
    if policy.idle_seconds is None or listing.sighting.state == "idle":
        return "kept"
    return f"after {format_duration(policy.idle_seconds)} idle"


def _problem(listing: InstanceListing) -> str | None:
    sighting = listing.sighting
    faulty = sighting.gpu_problem and f"{sighting.gpu_problem}, so it takes no new work."
    return " ".join(filter(None, [sighting.problem or sighting.instance.problem, faulty])) or None
