"""The events that follow from changes to runs and instances, whichever command or program made them."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from gpufleet.planning.budget import OVER_BUDGET
from gpufleet.planning.costs import charge_between
from gpufleet.records.base import utc_now
from gpufleet.records.event import SYSTEM
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import INTERRUPTED, RunRecord
from gpufleet.spec.values import format_duration
from gpufleet.store.events import Events

_BY_USER = "terminated_by_user"
_REASONS = {
    _BY_USER: "a user asked for that",
    "fleet_spec_mismatch": "it no longer suited its fleet",
    "provisioning_timeout": "it did not come up",
    "unreachable": "its cloud no longer listed it, though this project had not deleted it",
    INTERRUPTED: "its cloud took the spot machine back",
    "no_offers": "none of its offers could be had",
    "error": "its order failed",
}


class Chronicle:
    def __init__(self, events: Events, project: str, find_run: Callable[[str], RunRecord | None]) -> None:
        self._events = events
        self._project = project
        self._find_run = find_run

    def run_changed(self, before: RunRecord | None, run: RunRecord) -> None:
        # A run that arrives finished is a copy of another home's.
        if before != run and (before or not (run.finished and run.sent)):
            with suppress(Exception):
                self._tell_of_run(before, run)

    def instance_changed(self, before: InstanceRecord, instance: InstanceRecord) -> None:
        if before != instance:
            with suppress(Exception):
                self._tell_of_instance(before, instance)

    def _tell_of_run(self, before: RunRecord | None, run: RunRecord) -> None:
        kind, title = (
            ("replica", f"Replica {run.replica.number} of {run.name}") if run.replica else ("run", run.name)
        )
        within = [("run", run.name), *(("fleet", host.rsplit("-", 1)[0]) for host in run.hosts)]

        def tell(what: str, message: str, by: str | None = SYSTEM) -> None:
            self._events.record(f"{kind}.{what}", run.name, f"{title} {message}", by=by, within=within)

        if before is None and not run.replica:
            tell("submitted", f"was submitted: a {run.type} for {run.resources}", run.user)
        if run.stop_requested and not (before and before.stop_requested):
            tell("stopping", "was asked to stop", None)
        if run.wait and not (before and before.wait):
            tell("queued", f"waits. {run.wait.reason}")
        if _started(run) and not (before and _started(before)):
            tell("running", f"started on {', '.join(run.hosts)}{_if_long_ago(run.job.started_at)}")
        # A scheduled run never finishes, so what is told is the end of each attempt.
        attempt = _attempt_just_ended(before, run)
        if attempt and not (attempt.will_retry and not attempt.sent):
            state = "terminated" if attempt.outcome.state == "aborted" else attempt.outcome.state
            tell("retrying" if attempt.will_retry else state, _ending(attempt))
        elif before and run.wait and not (before.attempt_over or run.retries) and before.job.id != run.job.id:
            tell("failed", f"missed its turn. {run.wait.reason}")
        why = run.wait.reason if run.wait else attempt and attempt.outcome.message
        if why and OVER_BUDGET in why:
            message = f"A budget holds back {run.name}. {why}"
            self._events.record(
                "project.budget", self._project, message, by=SYSTEM, within=within, once=run.id
            )

    def _tell_of_instance(self, before: InstanceRecord, instance: InstanceRecord) -> None:
        runs = [run for job in instance.expected if (run := self._find_run(job.run_id))]
        within = [("fleet", instance.fleet), *(("run", run.name) for run in runs)]
        tell = partial(self._events.record, name=instance.name, within=within, by=SYSTEM)
        if _machine(instance) and not _machine(before):
            why = f"for run {runs[0].name}" if runs else f"to bring fleet {instance.fleet} to its size"
            user = runs[0].user if runs else SYSTEM
            tell("instance.rented", message=f"Rented {instance.label} {why}", by=user)
        if instance.phase == before.phase:
            return
        asker = None if instance.reason == _BY_USER else SYSTEM
        if instance.phase == "ready":
            tell("instance.ready", message=f"{instance.name} is ready for work")
        elif instance.phase == "terminating" and instance.order and asker is None:
            tell("instance.terminating", message=f"Asked to delete {instance.label}", by=asker)
        elif instance.phase == "terminated":
            tell("instance.deleted", message=_farewell(instance), by=asker)


def _if_long_ago(moment: datetime | None) -> str:
    """An event bears the time at which it was learned of, which for a host that nobody watched can be much later."""
    late = moment and utc_now() - moment > timedelta(minutes=1)
    return f", at {moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if moment and late else ""


def _started(run: RunRecord) -> bool:
    return any(job.started_at for job in run.jobs)


def _machine(instance: InstanceRecord) -> str | None:
    return instance.rental.machine_id if instance.rental else None


def _attempt_just_ended(before: RunRecord | None, run: RunRecord) -> RunRecord | None:
    """Return the run as it was at the end of an attempt. One edit can end an attempt and begin the next."""
    if before and before.attempt_over:
        # One that was to be tried again may be given up instead.
        return run if run.finished and before.will_retry else None
    if run.attempt_over:
        return run
    ids = {job.id for job in before.jobs} if before else set()
    ended = [job for job in run.earlier_jobs if job.id in ids and job.finished]
    return run.but(jobs=ended) if ended else None


def _ending(run: RunRecord) -> str:
    job = run.outcome
    verb = {"done": "finished", "failed": "failed"}.get(job.state, "was stopped")
    lasted = job.finished_at - job.started_at if job.finished_at and job.started_at else None
    after = f" after {format_duration(max(1, round(lasted.total_seconds())))}" if lasted else ""
    code = f" with exit code {job.exit_code}" if job.exit_code and job.state == "failed" else ""
    repeats_code = job.message == f"The job exited with code {job.exit_code}."
    detail = f" {job.message}" if job.message and job.state == "failed" and not repeats_code else ""
    if job.state == "terminated" and not run.stop_requested:
        detail = f" {job.message or ''}".rstrip()
    return f"{verb}{code}{after}{_if_long_ago(job.finished_at)}.{detail}{' It will be tried again.' * run.will_retry}"


def _farewell(instance: InstanceRecord) -> str:
    if instance.rental is None:
        return f"{instance.name} left fleet {instance.fleet}; the host itself was not touched"
    why = _REASONS.get(instance.reason or "", instance.reason)
    if instance.reason == "idle_timeout":
        why = f"it was idle, and its limit for that was {format_duration(instance.policy.idle_seconds or 0)}"
    if instance.order is None:
        return f"Nothing was rented for {instance.name}: {why}"
    cost = charge_between(instance, instance.order.placed_at, None, utc_now())
    return f"Deleted {instance.label}: {why}. It cost ${cost:.2f}"
