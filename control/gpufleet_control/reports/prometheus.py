"""Projects as Prometheus metrics. The names and labels that begin with `dstack_` are dstack's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from prometheus_client import CollectorRegistry, Metric, generate_latest

from gpufleet.agent.metrics.samples import Sample
from gpufleet.errors import GpufleetError
from gpufleet.planning.capacity import Capacity
from gpufleet.planning.costs import charges, month_start
from gpufleet.records.base import utc_now
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.project import Store
from gpufleet_control.reports.costs import budget_uses, with_past_replicas
from gpufleet_control.reports.fleet_listings import InstanceListing, list_fleets
from gpufleet_control.reports.listings import list_runs
from gpufleet_control.reports.metrics import allotment, latest_samples
from gpufleet_providers.steps.context import Context

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PROVISIONING = "dstack_submit_to_provision_duration_seconds"
_BUCKETS = (15, 30, 45, 60, 90, 120, 180, 240, 300, 360, 420, 480, 540, 600, 900, 1200, 1800, float("inf"))

HELP = {
    "dstack_instance_duration_seconds_total": "The age of an instance",
    "dstack_instance_price_dollars_per_hour": "The price of an instance",
    "dstack_instance_gpu_count": "The GPUs of an instance",
    "dstack_run_count_total": "Runs that were submitted",
    "dstack_run_count_terminated_total": "Runs that were stopped",
    "dstack_run_count_failed_total": "Runs that failed",
    "dstack_run_count_done_total": "Runs that ended well",
    "dstack_job_duration_seconds_total": "The time since a job reached its host",
    "dstack_job_price_dollars_per_hour": "A job's share of its instance's price",
    "dstack_job_gpu_count": "The GPUs of a job",
    "dstack_job_cpu_count": "A job's share of its instance's CPUs",
    "dstack_job_cpu_time_seconds_total": "The CPU time that a job has used",
    "dstack_job_memory_total_bytes": "A job's share of its instance's memory",
    "dstack_job_memory_usage_bytes": "The memory that a job uses, with its file cache",
    "dstack_job_memory_working_set_bytes": "The memory that a job uses, without what can be taken back",
    "dstack_job_gpu_usage_ratio": "How busy a GPU is, from 0 to 1",
    "dstack_job_gpu_memory_total_bytes": "The memory of a GPU",
    "dstack_job_gpu_memory_usage_bytes": "The memory in use on a GPU",
    _PROVISIONING: "The time from submitting a run until a host had its first job",
    "dstack_pending_runs_total": "Runs that have had to wait",
    "gpufleet_job_gpu_power_watts": "The power that a GPU draws",
    "gpufleet_job_gpu_temperature_celsius": "The temperature of a GPU",
    "gpufleet_instance_up": "Whether the host of a ready instance answers",
    "gpufleet_instance_faulty_gpu_count": "GPUs that take no work",
    "gpufleet_instance_idle_seconds": "For how long an instance has been idle",
    "gpufleet_instance_idle_dollars_per_hour": "The part of an instance's price that no job pays",
    "gpufleet_instance_teardown_timestamp_seconds": "When an instance will be deleted if it stays idle",
    "gpufleet_month_cost_dollars": "What a fleet has cost in this calendar month (UTC)",
    "gpufleet_month_idle_cost_dollars": "The part of that which no job used",
    "gpufleet_month_budget_used_ratio": "How much of a monthly budget is spent",
    "gpufleet_queued_runs": "Runs that wait for capacity now",
    "gpufleet_project_up": "Whether a project's records could be read",
}

Labels = Mapping[str, str]


class _Sheet:
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, name: str, labels: Labels, value: float | None, suffix: str = "") -> None:
        """What is unknown is left out."""
        kind = "histogram" if name == _PROVISIONING else "counter" if name.endswith("_total") else "gauge"
        if value is not None:
            family = self._families.setdefault(name, Metric(name.removesuffix("_total"), HELP[name], kind))
            family.add_sample(name + suffix, dict(labels), value)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def exposition(stores: Iterable[Store]) -> bytes:
    sheet = _Sheet()
    for store in stores:
        try:
            _add_project(sheet, Context(store))
            readable = True
        except (GpufleetError, OSError):
            readable = False  # One project's trouble must not blind the others.
        sheet.add("gpufleet_project_up", _dstack(project_name=store.project), readable)
    registry = CollectorRegistry()
    registry.register(sheet)
    return generate_latest(registry)


def _dstack(**labels: object) -> dict[str, str]:
    return {f"dstack_{key}": str(value) for key, value in labels.items()}


def _add_project(sheet: _Sheet, context: Context) -> None:
    store, listings = context.store, list_runs(context, finished=None)
    runs, now = [listing.run for listing in listings], utc_now()
    # A host that is only slower than the others must not set off the alert for one that is down.
    for fleet in list_fleets(context, hurried=False):
        for instance in fleet.instances:
            _add_instance(sheet, store.project, instance, now)
    jobs = [(run, job) for run in runs for job in run.jobs if job.accepted_at and not job.finished]
    samples = latest_samples(context, [job for _, job in jobs])
    for run, job in jobs:
        _add_job(sheet, store, run, job, samples.get(job.id, Sample()), now)
    own = [run for run in runs if run.replica is None]
    _add_run_counts(sheet, store.project, own)
    _add_waits(sheet, store.project, own)
    _add_costs(sheet, store, runs, now)
    queued = sum(listing.position is not None for listing in listings)
    sheet.add("gpufleet_queued_runs", _dstack(project_name=store.project), queued)


def _add_instance(sheet: _Sheet, project: str, listing: InstanceListing, now: datetime) -> None:
    sighting, instance = listing.sighting, listing.sighting.instance
    capacity = Capacity.of_instance(instance)
    gpus = capacity.gpus if capacity else ()
    labels = _dstack(
        project_name=project,
        fleet_name=instance.fleet,
        fleet_id=instance.fleet_key,
        instance_name=instance.name,
        instance_id=instance.id,
        instance_type=instance.offer.instance_type if instance.offer else instance.backend,
        backend=instance.backend,
        gpu=gpus[0].name if gpus else "",
    )
    sheet.add("dstack_instance_duration_seconds_total", labels, (now - instance.created_at).total_seconds())
    sheet.add("dstack_instance_price_dollars_per_hour", labels, instance.price)
    sheet.add("dstack_instance_gpu_count", labels, len(gpus))
    if instance.phase == "ready":
        sheet.add("gpufleet_instance_up", labels, sighting.status is not None)
    if status := sighting.status:
        # As on the bill, jobs on spare CPUs pay for a machine that they alone keep.
        taken = sum(claim.share for claim in status.claims.values()) or bool(status.claims)
        sheet.add("gpufleet_instance_idle_dollars_per_hour", labels, instance.price * max(1 - taken, 0))
        sheet.add("gpufleet_instance_idle_seconds", labels, status.idle_seconds or 0)
        sheet.add("gpufleet_instance_faulty_gpu_count", labels, len(sighting.gpu_faults))
    if listing.teardown_at:
        sheet.add("gpufleet_instance_teardown_timestamp_seconds", labels, listing.teardown_at.timestamp())


def _add_job(
    sheet: _Sheet, store: Store, run: RunRecord, job: JobRecord, sample: Sample, now: datetime
) -> None:
    assert job.accepted_at is not None
    rank = run.jobs.index(job)
    given = allotment(job, store.instances.host_of(job))
    labels = _dstack(
        project_name=store.project,
        user_name=run.user,
        run_name=run.name,
        run_id=run.id,
        job_name=job.name,
        job_id=job.id,
        job_num=0 if run.service else rank,
        replica_num=run.service.replicas[rank].membership.number if run.service else 0,
        run_type=run.type,
        backend=job.backend,
        gpu=next(iter(given.gpu_names), ""),
    )
    sheet.add("dstack_job_duration_seconds_total", labels, max((now - job.accepted_at).total_seconds(), 0))
    sheet.add("dstack_job_price_dollars_per_hour", labels, job.price * job.share)
    sheet.add("dstack_job_gpu_count", labels, len(given.gpu_names))
    sheet.add("dstack_job_cpu_count", labels, given.cpus)
    sheet.add("dstack_job_memory_total_bytes", labels, given.memory_total_bytes)
    sheet.add("dstack_job_cpu_time_seconds_total", labels, sample.cpu_seconds)
    sheet.add("dstack_job_memory_usage_bytes", labels, sample.memory_bytes)
    sheet.add("dstack_job_memory_working_set_bytes", labels, sample.working_set_bytes)
    for number, gpu in enumerate(sample.gpus):
        own = labels | _dstack(gpu_num=number)
        sheet.add("dstack_job_gpu_usage_ratio", own, None if gpu.percent is None else gpu.percent / 100)
        sheet.add("dstack_job_gpu_memory_total_bytes", own, gpu.memory_total_bytes)
        sheet.add("dstack_job_gpu_memory_usage_bytes", own, gpu.memory_bytes)
        sheet.add("gpufleet_job_gpu_power_watts", own, gpu.watts)
        sheet.add("gpufleet_job_gpu_temperature_celsius", own, gpu.celsius)


def _add_run_counts(sheet: _Sheet, project: str, runs: Sequence[RunRecord]) -> None:
    by_status = Counter((run.user, run.status) for run in runs)
    for user, total in Counter(run.user for run in runs).items():
        labels = _dstack(project_name=project, user_name=user)
        sheet.add("dstack_run_count_total", labels, total)
        for status in ("terminated", "failed", "done"):
            sheet.add(f"dstack_run_count_{status}_total", labels, by_status[user, status])


def _add_waits(sheet: _Sheet, project: str, runs: Sequence[RunRecord]) -> None:
    by_type: dict[str, list[RunRecord]] = defaultdict(list)
    for run in runs:
        by_type[run.type].append(run)
    for run_type, alike in by_type.items():
        labels = {"project_name": project, "run_type": run_type}
        sheet.add("dstack_pending_runs_total", labels, sum(run.has_waited for run in alike))
        # A scheduled run waits on purpose, and a service's first replica may be long gone.
        firsts = [
            (run, [*run.earlier_jobs, *run.jobs][0])
            for run in alike
            if not (run.repetition.cron or run.service)
        ]
        delays = [
            max((job.accepted_at - run.submitted_at).total_seconds(), 0)
            for run, job in firsts
            if job.accepted_at
        ]
        for bound in _BUCKETS:
            bucket = labels | {"le": str(float(bound)).replace("inf", "+Inf")}
            sheet.add(_PROVISIONING, bucket, sum(delay <= bound for delay in delays), "_bucket")
        sheet.add(_PROVISIONING, labels, len(delays), "_count")
        sheet.add(_PROVISIONING, labels, sum(delays), "_sum")


def _add_costs(sheet: _Sheet, store: Store, runs: Sequence[RunRecord], now: datetime) -> None:
    billed = charges(store.instances.ledger(), with_past_replicas(store, runs), month_start(now), now)
    for fleet in dict.fromkeys(charge.fleet for charge in billed):
        labels, own = (
            _dstack(project_name=store.project, fleet_name=fleet),
            [c for c in billed if c.fleet == fleet],
        )
        sheet.add("gpufleet_month_cost_dollars", labels, sum(c.dollars for c in own))
        sheet.add("gpufleet_month_idle_cost_dollars", labels, sum(c.dollars for c in own if c.run is None))
    for use in budget_uses(store):
        if limit := use.budget.per_month:
            labels = _dstack(project_name=store.project) | {"budget": use.owner}
            sheet.add("gpufleet_month_budget_used_ratio", labels, use.this_month / limit)
