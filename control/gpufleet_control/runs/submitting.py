"""Putting a planned run on record, in place of any that has its name."""

from gpufleet.bundles.keeping import keep
from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import Unreachable
from gpufleet.records.base import utc_now
from gpufleet.records.run import NO_CAPACITY, Repetition, RunRecord
from gpufleet_control.changes import RunChange
from gpufleet_control.reports import listings
from gpufleet_control.runs.finding import hold_for_successor
from gpufleet_providers.steps.collecting import collect_run
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.stopping import stop

RUN_NAMES = "the names of runs"


def submit(context: Context, change: RunChange) -> RunRecord:
    store, run = context.store, change.run
    if change.action == "none":
        return run
    # Until its end is on record, an earlier run of this name would pass for the one under way.
    for other in store.runs.live.all():
        if other.name == run.name and listings.current(context, other).run.finished:
            collect_run(context, other)
    if change.problem:
        hopeless = run.but(repetition=Repetition(), wait_until=None)
        return store.runs.archive(
            store.runs.add(hopeless.ended("failed", NO_CAPACITY, change.problem, utc_now()))
        )
    if change.bundle:
        keep(store, change.bundle, context.say)
    run = run.but(sealed_spec=store.keys.seal(change.spec.to_stored()))
    with context.hold(RUN_NAMES):
        for other in store.runs.live.all():
            if other.name == run.name and not other.finished:
                if not (change.replaces and change.replaces.id == other.id):
                    raise GpufleetError(f"A run named {run.name} has just been started by another command.")
                if run.wait is None:
                    hold_for_successor(context, run, other)
                stop_or_explain(context, other)
        # The time that the user took to answer is not taken from the time that the run may wait.
        delay = utc_now() - run.submitted_at
        until = run.wait_until + delay if run.wait_until and not run.wait else run.wait_until
        return store.runs.add(run.but(submitted_at=run.submitted_at + delay, wait_until=until))


def stop_or_explain(context: Context, run: RunRecord, *, abort: bool = False) -> RunRecord:
    try:
        return stop(context, run, abort=abort)
    except Unreachable as error:
        if (latest := listings.current(context, context.store.runs.latest(run)).run).finished:
            return latest
        raise GpufleetError(
            f"A host of {run.name} is unreachable, so it may still be running. {error} "
            "The request is on record, and reconcile stops it once the host answers."
        ) from None
