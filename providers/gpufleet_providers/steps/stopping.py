"""Ending runs."""

from functools import partial

from gpufleet.hosts.client import Unreachable
from gpufleet.records.base import utc_now
from gpufleet.records.instance import home_of_local
from gpufleet.records.run import RunRecord
from gpufleet_providers.steps.collecting import collect_job, conclude
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.jobs import release_places
from gpufleet_providers.steps.observing import without_host


def stop(context: Context, run: RunRecord, *, abort: bool = False) -> RunRecord:
    """End a run and save its logs. If a host is silent this raises, and reconcile stops its job later."""
    store = context.store
    state, reason = ("aborted", "aborted_by_user") if abort else ("terminated", "terminated_by_user")
    if store.runs.live.get(run.id) is None:
        return store.runs.latest(run)

    def request(current: RunRecord) -> RunRecord:
        if current.finished:
            return current
        return current.but(stop_requested=True).ended(state, reason, "Stopped before it started.", utc_now())

    insists = abort and store.runs.latest(run).stop_requested
    run = conclude(store, run, request)
    release_places(context, run)
    silence = None
    for job in run.jobs:
        instance = store.instances.host_of(job)
        if instance and insists and home_of_local(instance.id):
            # A home that is gone for good, as CI's is, would otherwise leave its run under way for ever.
            conclude(
                store,
                run,
                partial(without_host, job_id=job.id, instance=instance, at=utc_now(), interrupted=False),
            )
        elif instance and job.sent and not job.collected:
            try:
                agent = context.agent(instance)
                agent.stop(job.id, abort=abort)
                collect_job(context, instance, run, job, agent.status())
            except Unreachable as error:
                silence = error
    if silence:
        raise silence
    return store.runs.latest(run)


def abandon(context: Context, run: RunRecord, reason: str, message: str) -> RunRecord:
    """Fail the jobs of a run that no host has been sent."""
    before = context.store.runs.latest(run)
    release_places(context, before)
    return conclude(context.store, run, lambda r: r.ended("failed", reason, message, utc_now()))
