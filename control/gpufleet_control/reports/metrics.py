"""What jobs use: from their hosts while they are there, and from the store afterwards."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gpufleet.agent.metrics.samples import Sample
from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import HostError
from gpufleet.planning.capacity import Capacity
from gpufleet.planning.metrics import GIB
from gpufleet.records.instance import LOCAL, InstanceRecord
from gpufleet.records.job import JobRecord
from gpufleet.records.metrics import JobMetrics
from gpufleet.records.run import RunRecord
from gpufleet_control.reports.listings import LISTING_TIMEOUT_SECONDS, current
from gpufleet_providers.steps.context import Context


def job_metrics(context: Context, run: RunRecord, rank: int) -> JobMetrics:
    """Return those of the latest attempt that a host was sent."""
    store = context.store
    run.check_job(rank)
    run = store.runs.latest(run)
    name, job = run.jobs[rank].name, run.last_sent(rank)
    if job is None:
        return JobMetrics(
            job=name, absence="It never started." if run.finished else "It has not started yet."
        )
    instance = store.instances.host_of(job)
    metrics, samples = allotment(job, instance), []
    if instance and instance.kubernetes:
        return metrics.but(absence="Pods are not sampled. Use the cluster's own monitoring.")
    if instance and not job.collected:
        try:
            samples = context.agent(instance).samples([job.id])[job.id]
        except HostError as error:
            return metrics.but(absence=f"{instance.name} gave none. {error}")
    if samples := samples or store.metrics.of(job):
        return metrics.but(samples=samples)
    job = current(context, run).run.find_job(job.id) or job
    over = "No sample of it was kept: it ended within a second, its host was lost, or it is very old."
    return metrics.but(absence=over if job.finished else "Its first sample comes a second after it starts.")


def allotment(job: JobRecord, instance: InstanceRecord | None) -> JobMetrics:
    """Return what a job was given, without samples."""
    gpu_ids = job.claim.gpus if job.claim else []
    capacity = Capacity.of_instance(instance) if instance else None
    names = {gpu.id: gpu.name for gpu in capacity.gpus} if capacity else {}
    metrics = JobMetrics(job=job.name, gpu_names=[names.get(gpu_id, "GPU") for gpu_id in gpu_ids])
    if capacity is None or job.backend == LOCAL:
        return metrics
    if not job.share:
        return metrics.but(cpus=(job.claim and job.claim.spare_cpus) or None)
    return metrics.but(
        cpus=capacity.cpus * job.share, memory_total_bytes=int(capacity.memory_gb * job.share * GIB)
    )


def latest_samples(context: Context, jobs: Iterable[JobRecord]) -> dict[str, Sample]:
    """Ask each host once. The jobs of one that is silent are left out."""
    by_host: dict[str, list[str]] = defaultdict(list)
    for job in jobs:
        if job.instance_id:
            by_host[job.instance_id].append(job.id)

    def ask(instance_id: str) -> dict[str, list[Sample]]:
        with suppress(GpufleetError):
            if instance := context.store.instances.get(instance_id):
                return context.agent(instance).samples(by_host[instance_id], 1, LISTING_TIMEOUT_SECONDS)
        return {}

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(ask, by_host))
    return {job_id: samples[-1] for answer in answers for job_id, samples in answer.items() if samples}
