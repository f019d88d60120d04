"""What the templates show of fleets, runs and costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from gpufleet.planning.capacity import Capacity
from gpufleet.planning.metrics import Curve, curves
from gpufleet.records.base import utc_now
from gpufleet.records.metrics import JobMetrics
from gpufleet.records.run import NO_CAPACITY, RunRecord
from gpufleet.spec.values import format_duration
from gpufleet_control.reports.costs import CostReport
from gpufleet_control.reports.fleet_listings import FleetListing, InstanceListing
from gpufleet_control.reports.listings import RunListing

_TONES = {"running": "good", "done": "quiet", "terminated": "quiet", "failed": "bad"}
_INSTANCE_TONES = {"busy": "good", "idle": "warn", "unreachable": "bad"}


@dataclass(frozen=True)
class GpuCell:
    state: str
    """`busy`, `idle`, `faulty` or `unknown`."""
    label: str
    run: RunRecord | None = None


@dataclass(frozen=True)
class InstanceCard:
    listing: InstanceListing
    tone: str
    hardware: str
    cells: list[GpuCell]
    runs: list[RunRecord]
    fate: str
    """What becomes of it, where there is no time to count down to."""
    problem: str | None


@dataclass(frozen=True)
class RunRow:
    run: RunRecord
    status: str
    tone: str
    why: str | None
    hosts: str
    price: float
    seconds: float | None


def fleet_cards(
    fleets: Sequence[FleetListing], runs: Sequence[RunListing]
) -> list[tuple[FleetListing, list[InstanceCard]]]:
    owners = {job.id: listing.run for listing in runs for job in listing.run.jobs}
    return [(fleet, [_card(instance, owners) for instance in fleet.instances]) for fleet in fleets]


def run_row(listing: RunListing) -> RunRow:
    run, job = listing.run, listing.run.outcome
    status, tone = run.status, _TONES.get(run.status, "warn")
    if listing.silence:
        status, tone = "unreachable", "bad"
    elif listing.position:
        status = f"queued #{listing.position}"
    elif status == "failed":
        code = f" ({job.exit_code})" if job.exit_code else ""
        status = "no capacity" if job.reason == NO_CAPACITY else f"failed{code}"
    elif status == "terminated":
        status = "stopped"
    why = (
        listing.silence
        or (run.service and run.service.waits)
        or (run.waiting.reason if run.waiting else None if status == "done" else job.message)
    )
    hosts = ", ".join(run.hosts)
    began = run.submitted_at if run.service and not run.finished else job.started_at
    seconds = ((job.finished_at or utc_now()) - began).total_seconds() if began else None
    return RunRow(
        run, status, tone, why or None, hosts, sum(each.price * each.share for each in run.jobs), seconds
    )


def spend_chart(report: CostReport) -> dict[str, Any]:
    """Stack each day's idle cost on what was used, for every day of the month so far."""
    by_day = {line.name: line for line in report.lines}
    days = [report.since + timedelta(days=n) for n in range((utc_now() - report.since).days + 1)]
    lines = [by_day.get(f"{day:%Y-%m-%d}") for day in days]
    return {
        "bars": True,
        "unit": "$",
        "times": [datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp() for day in days],
        "series": [
            {"label": "Used", "values": [round(line.used, 2) if line else 0 for line in lines]},
            {"label": "Idle", "values": [round(line.idle, 2) if line else 0 for line in lines]},
        ],
    }


def metric_charts(metrics: JobMetrics) -> list[dict[str, Any]]:
    """Return a chart for each quantity, with a line for each GPU. The GPUs come first."""
    alike: dict[str, list[Curve]] = {}
    for curve in sorted(curves(metrics), key=lambda curve: curve.gpu is None):
        alike.setdefault(curve.quantity if curve.gpu is None else f"GPU {curve.quantity}", []).append(curve)
    return [_chart(title, lines, [sample.at for sample in metrics.samples]) for title, lines in alike.items()]


def _chart(title: str, lines: list[Curve], times: list[float]) -> dict[str, Any]:
    first, latest = lines[0], [line.last for line in lines if line.last is not None]
    small = first.unit == "GB" and first.gpu is None and first.peak < 1
    scale = 1024 if small else 1
    of = f" of {first.describe(first.limit)}" if first.limit and first.unit != "%" else ""
    return {
        "title": title,
        "latest": f"{first.describe(sum(latest) / len(latest))}{of}" if latest else "",
        "unit": "MB" if small else first.unit,
        "limit": first.limit if first.gpu is not None else None,
        "times": times,
        "series": [
            {
                "label": title if line.gpu is None else f"GPU {line.gpu}",
                "values": [None if value is None else round(value * scale, 2) for value in line.values],
            }
            for line in lines
        ],
    }


def _card(listing: InstanceListing, owners: dict[str, RunRecord]) -> InstanceCard:
    sighting, capacity = listing.sighting, Capacity.of_instance(listing.sighting.instance)
    holders = {gpu_id: job_id for job_id, claim in sighting.claims.items() for gpu_id in claim.gpus}
    cells = []
    for gpu in capacity.gpus if capacity else ():
        run = owners.get(holders.get(gpu.id, ""))
        if sighting.status is None:
            cells.append(GpuCell("unknown", f"{gpu.name}: {sighting.state}"))
        elif fault := sighting.gpu_faults.get(gpu.id):
            cells.append(GpuCell("faulty", f"{gpu.name} {fault}", run))
        elif gpu.id in holders:
            cells.append(GpuCell("busy", f"{gpu.name}: {run.name if run else 'reserved'}", run))
        else:
            cells.append(GpuCell("idle", f"{gpu.name}: idle"))
    runs = {run.name: run for job_id in sighting.claims if (run := owners.get(job_id))}
    faulty = sighting.gpu_problem and f"{sighting.gpu_problem}, so it takes no new work."
    problem = sighting.problem or sighting.instance.problem or faulty
    tone = _INSTANCE_TONES.get(sighting.state, "quiet")
    return InstanceCard(
        listing, tone, _hardware(capacity), cells, list(runs.values()), _fate(listing), problem
    )


def _hardware(capacity: Capacity | None) -> str:
    if capacity is None:
        return ""
    names = [gpu.name for gpu in capacity.gpus]
    gpus = [f"{names.count(name)}x {name}" for name in dict.fromkeys(names)]
    return " · ".join([*gpus, f"{capacity.cpus} CPUs", f"{capacity.memory_gb:.0f} GB"])


def _fate(listing: InstanceListing) -> str:
    instance = listing.sighting.instance
    if instance.rental is None:
        return "Your own host"
    if instance.leaving:
        return "Being deleted"
    if instance.policy.draining:
        return "Deleted as soon as it is idle"
    if instance.policy.idle_seconds is None or listing.sighting.state == "idle":
        return "Kept, even when idle"
    return f"Deleted after {format_duration(instance.policy.idle_seconds)} idle"
