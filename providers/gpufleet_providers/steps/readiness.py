"""Waiting for the new replicas of a user's own stack."""

from contextlib import suppress

from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import Unreachable
from gpufleet.planning.services.outcomes import is_out_of_time
from gpufleet.records.base import utc_now
from gpufleet.records.run import RunRecord
from gpufleet.records.service import ServiceRecord
from gpufleet.spec.values import format_duration
from gpufleet.store.logs import tail_of
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.steering import looked_at
from gpufleet_providers.steps.stopping import stop

_POLL_SECONDS = 1.0
_TAIL_BYTES = 4000


def await_newcomers(context: Context, service: ServiceRecord) -> None:
    """Return once the members that take no requests yet are ready. If one fails, stop them all and raise."""
    runs, told = context.store.runs, set()
    published = context.store.services.get(service.id)
    newcomers = [key for key in service.members if published is None or key not in published.members]
    while True:
        seen = looked_at(context, list(filter(None, map(runs.get, newcomers))))
        if not (waiting := [run for run in seen if not run.ready]):
            return
        for run in waiting:
            if why := _failure(service, run):
                for each in filter(None, map(runs.get, newcomers)):
                    with suppress(Unreachable):
                        stop(context, each)
                raise GpufleetError(f"{run.job.name} did not become ready. {why}{_tail(context, run)}")
            if run.job.message and (news := f"{run.job.name}: {run.job.message}") not in told:
                told.add(news)
                context.say(news)
        context.pause(_POLL_SECONDS)


def _failure(service: ServiceRecord, run: RunRecord) -> str | None:
    if run.finished:
        return run.job.message or "It ended."
    if run.replica and run.replica.lost:
        return f"{run.job.instance} has stopped answering."
    if (limit := service.version.ready_seconds) and is_out_of_time(service.version, run, utc_now()):
        return f"Its `ready_timeout` of {format_duration(limit)} ran out."
    return None


def _tail(context: Context, run: RunRecord) -> str:
    logs = context.store.logs
    tail = tail_of(lambda: logs.read(run.job.id), _TAIL_BYTES) if logs.has(run.job.id) else ""
    return f" The end of its log:\n{tail}" if tail else ""
