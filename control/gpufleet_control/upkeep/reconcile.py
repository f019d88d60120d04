"""One pass over a project. It is safe to repeat, and to run twice at once."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from gpufleet.bundles import keeping
from gpufleet.errors import GpufleetError
from gpufleet.planning.queue import in_order
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.instances import BUILT_IN
from gpufleet.store.locks import LockHeld
from gpufleet.store.project import Store
from gpufleet_control.access.aliases import tend_aliases
from gpufleet_control.infrastructure.fleets import delete_fleet, needs_update, update_fleet
from gpufleet_control.infrastructure.gateways import gateway_work
from gpufleet_control.presets.records import stop_abandoned_trials
from gpufleet_control.stacks.engine import fleet_stack, hold_stack, is_being_updated, run_stack, stack_lock
from gpufleet_control.upkeep.announcing import announce, note_budgets
from gpufleet_control.upkeep.volume_upkeep import tend_volumes, volume_work
from gpufleet_control.watcher.needs import is_for_a_teammate, namespaces_of
from gpufleet_providers.steps.collecting import conclude
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.jobs import peer_addresses, submission_lock
from gpufleet_providers.steps.machines.strays import sweep_strays
from gpufleet_providers.steps.machines.tending import ABANDONED_AFTER, tend
from gpufleet_providers.steps.steering import steer
from gpufleet_providers.steps.stopping import abandon

_AT_ONCE = 32


@dataclass
class Report:
    problems: list[str] = field(default_factory=list)
    """What costs money and could not be dealt with."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Update:
    """A piece of work that may need Pulumi."""

    subject: str
    run: Callable[[Context], object]
    tidies: bool = True
    """False for work that may never succeed, and so must not keep the watcher alive."""


def reconcile(context: Context) -> Report:
    store, report = context.store, Report()
    # Machines come first, and need no Pulumi, so that nothing wrong with a stack can keep one billing.
    instances = instances_to_tend(store)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for tended in pool.map(partial(tend, context), instances):
            if tended.problem:
                (report.problems if tended.instance.rental else report.warnings).append(tended.problem)
    report.problems += sweep_strays(context)
    report.problems += tend_volumes(context)
    report.problems += stop_abandoned_trials(context)
    report.warnings += steer_services(context)
    report.warnings += converge(context)
    report.warnings += announce(store)
    return report


def steer_services(context: Context) -> list[str]:
    """Returns what failed."""
    failures = []
    for service in context.store.services.all():
        try:
            steer(context, service.id)
        except GpufleetError as error:
            failures.append(f"service {service.name}: {error}")
    return failures


def instances_to_tend(store: Store) -> list[InstanceRecord]:
    """Return the rented instances, and the others that have a run."""
    with_runs = {job.instance_id for run in store.runs.live.all() for job in run.jobs}
    instances = [i for i in (*store.instances.live.all(), BUILT_IN) if not i.home]
    instances += namespaces_of(store.runs.live.all())
    return [i for i in instances if i.rental or i.leaving or i.id in with_runs]


def converge(context: Context, head_start: timedelta = timedelta(0), *, freed: bool = True) -> list[str]:
    """Bring the CLI's stacks in line with the records. Returns what failed."""
    failures = []
    for update in pending_updates(context.store, head_start, freed=freed):
        try:
            update.run(context)
        except LockHeld:
            continue
        except GpufleetError as error:
            failures.append(f"{update.subject}: {error}")
    context.store.logs.prune()
    context.store.events.prune()
    context.store.metrics.prune()
    note_budgets(context.store)
    tend_aliases(context.store.home)
    keeping.prune(context.store)
    return failures


def pending_updates(
    store: Store, head_start: timedelta = timedelta(0), *, freed: bool = False
) -> Iterator[Update]:
    """Find the work to do, from the records alone, the most urgent first.

    A run's submitter gets `head_start` to start it itself. A run that waits is tried when its pause is over,
    or at once if a host may have been `freed`.
    """
    yield from _starts(store, head_start, freed)
    yield from _fleet_updates(store)
    yield from (Update(subject, work) for subject, work in volume_work(store))
    yield from (Update(subject, work, tidies=False) for subject, work in gateway_work(store))
    yield from _run_tidying(store)


def _starts(store: Store, head_start: timedelta, freed: bool) -> Iterator[Update]:
    now = utc_now()
    queue = [
        run
        for run in in_order(store.runs.live.all(), now)
        if (run.wait or now - run.submitted_at >= head_start)
        and not is_for_a_teammate(store, run)
        and not is_being_updated(store, run_stack(run.id))
        and not (run.placed and peer_addresses(store, run) is None)
        and (freed or not (run.renting_in and is_being_updated(store, fleet_stack(run.renting_in))))
    ]
    if freed or any(run.waiting is None or run.waiting.try_at <= now for run in queue):
        # When one run's turn comes, those ahead of it are tried first.
        yield from (
            Update(f"run {run.name}", partial(_start, run=run, wait=False, grow=False)) for run in queue
        )
        # Read again only now, after those have run: the ones that asked their fleets for a machine.
        for run in queue:
            if (latest := store.runs.live.get(run.id)) and latest.renting_in:
                yield Update(f"run {run.name}", partial(_start, run=latest, wait=False))


def is_being_placed(store: Store) -> bool:
    """Whether some waiting run is in the hands of a pass that may have looked at the hosts already."""
    return any(run.waiting and is_being_updated(store, run_stack(run.id)) for run in store.runs.live.all())


def _fleet_updates(store: Store) -> Iterator[Update]:
    for fleet in store.fleets.all():
        if is_being_updated(store, fleet_stack(fleet.id)):
            continue
        if fleet.deleting:
            if all(instance.phase != "terminating" for instance in store.instances.of_fleet(fleet.id)):
                yield Update(f"fleet {fleet.id}", partial(delete_fleet, name=fleet.id, wait=False))
        elif needs_update(store, fleet):
            yield Update(f"fleet {fleet.id}", partial(_update_fleet, name=fleet.id), tidies=not fleet.problem)


def _run_tidying(store: Store) -> Iterator[Update]:
    # Stacks are listed first, so that the stack of a run submitted meanwhile cannot look finished.
    stacks = store.checkpoints.stacks()
    runs = store.runs.live.all()
    for run in runs:
        unsent = [job for job in run.jobs if not (job.sent or job.finished)]
        if run.collected or (run.ending and unsent):
            yield Update(f"run {run.name}", partial(_conclude, run=run))
        elif run.stack and unsent and _stalled(store, run):
            why = "The update that declared it ended before submitting it."
            yield Update(f"run {run.name}", partial(abandon, run=run, reason="executor_error", message=why))
    wanted = {run_stack(run.id) for run in runs}
    for name in stacks:
        if name.startswith(run_stack("")) and name not in wanted:
            yield Update(f"stack {name}", partial(_remove_stack, name=name))


def _stalled(store: Store, run: RunRecord) -> bool:
    sending = any(store.locks.held(submission_lock(job.id)) for job in run.jobs)
    return not sending and utc_now() > run.submitted_at + ABANDONED_AFTER


def _start(context: Context, run: RunRecord, *, wait: bool, grow: bool = True) -> None:
    # The watcher only lists updates, and leaves them to a subprocess, so it need not hold their code.
    from gpufleet_control.runs.starting import start

    start(context, run, wait=wait, grow=grow)


def _update_fleet(context: Context, name: str) -> None:
    with hold_stack(context, fleet_stack(name), wait=False) as stack:
        update_fleet(context, stack, name)


def _conclude(context: Context, run: RunRecord) -> None:
    conclude(context.store, run)


def _remove_stack(context: Context, name: str) -> None:
    from gpufleet_providers.kubernetes.steering import delete_leftovers

    with hold_stack(context, name, wait=False) as stack:
        if (run := context.store.runs.get(name.removeprefix(run_stack("")))) and run.pod:
            delete_leftovers(context, run)
        stack.remove()
    context.store.locks.discard(stack_lock(name))
