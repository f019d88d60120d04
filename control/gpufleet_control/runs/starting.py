"""Taking a submitted run to its hosts, using nothing but its record."""

from collections.abc import Sequence
from functools import partial

from gpufleet.errors import GpufleetError
from gpufleet.planning.queue import in_order, without_capacity
from gpufleet.records.base import utc_now
from gpufleet.records.run import NO_CAPACITY, RunRecord
from gpufleet.spec.runs import JobSpec
from gpufleet_control.infrastructure.fleets import demand_of
from gpufleet_control.runs.finding import find_place
from gpufleet_control.runs.pushing import push_image
from gpufleet_control.stacks.engine import Stack, hold_stack, run_stack
from gpufleet_providers.steps.collecting import collect_run, conclude
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.images import as_pushed
from gpufleet_providers.steps.jobs import peer_addresses, spec_of
from gpufleet_providers.steps.stopping import abandon

_HOSTS_TRIED = 5
_NO_BEARING_ON_PLACE = ("name", "commands", "env")


def start_all(context: Context, runs: Sequence[RunRecord]) -> list[RunRecord]:
    """Start the runs that fit first, so that none of them waits for another's machine to boot."""
    by_priority = sorted(runs, key=lambda run: -run.priority)
    started: dict[str, RunRecord] = {}
    turned_away: dict[str, str] = {}
    for run in by_priority:
        # A sweep's runs ask for the same, so the hosts' answer to one stands for those behind it.
        wish = _wish(context, run)
        if wish and wish in turned_away:
            started[run.id] = conclude(context.store, run, partial(_queued_behind, why=turned_away[wish]))
            continue
        started[run.id] = run = start(context, run, grow=len(runs) == 1, defer_to_queue=True)
        if wish and run.waiting and not (run.waiting.refused or run.waiting.not_before):
            turned_away[wish] = run.waiting.reason
    grown = [start(context, run) if started[run.id].renting_in else started[run.id] for run in runs]
    # A replica that needs its peers' addresses could not be submitted until they all had places.
    return [start(context, run) if run.replica and run.queued and run.placed else run for run in grown]


def _wish(context: Context, run: RunRecord) -> str | None:
    """Return all that decides where a new, patient run fits. None for a run that needs a look of its own."""
    spec = spec_of(context.store, run)
    if spec is None or spec.build or run.replica or run.pod or run.wait or not run.wait_until:
        return None
    fields = {key: value for key, value in spec.to_stored().items() if key not in _NO_BEARING_ON_PLACE}
    return repr((fields, run.fleets, run.ceiling))


def _queued_behind(run: RunRecord, why: str) -> RunRecord:
    # The watcher may have got to it first.
    return run if run.placed or run.renting_in or run.wait else without_capacity(run, why, utc_now())


def start(
    context: Context, run: RunRecord, *, wait: bool = True, grow: bool = True, defer_to_queue: bool = False
) -> RunRecord:
    """Return the run once hosts have taken it, or it waits or has failed. Raises if a host's answer was lost.

    Without `grow`, a run that needs a new machine only asks its fleet for one.
    """
    store = context.store
    with hold_stack(context, run_stack(run.id), wait=wait) as stack:
        push_image(context, store.runs.latest(run), wait=wait)
        for _ in range(_HOSTS_TRIED):
            run = store.runs.latest(run)
            if in_order([run], utc_now()) and not run.placed:
                run = find_place(context, run, wait=wait, grow=grow, defer_to_queue=defer_to_queue)
            if not (run.queued and run.placed) or peer_addresses(store, run) is None:
                return run
            _submit(context, stack, run)
        run = store.runs.latest(run)
        if not run.queued:
            return run
        return abandon(context, run, NO_CAPACITY, "Every host that was tried turned it away.")


def _submit(context: Context, stack: Stack, run: RunRecord) -> None:
    try:
        spec = as_pushed(context.store, demand_of(context.store, run).task, run.bundle)
        stack.up(partial(_run_program, run, spec))
    except GpufleetError as error:
        run = context.store.runs.latest(run)
        if run.queued and (job := next((j for j in run.jobs if j.sent and not j.accepted_at), None)):
            raise GpufleetError(
                f"It is not known whether {job.instance} got {job.name}, so no other host is tried. {error} "
                "`gpufleet reconcile` asks it again."
            ) from error
        # A host that turned a run away has been taken off its record, and another is tried.
        if run.queued and run.placed:
            run = abandon(context, run, "executor_error", str(error))
        collect_run(context, run)


def _run_program(run: RunRecord, spec: JobSpec) -> None:
    from pulumi_gpufleet.run import declare_placed

    declare_placed(run, spec)
