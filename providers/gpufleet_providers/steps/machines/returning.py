"""Giving instances back. A machine is gone only when its cloud says so."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime

from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import HostError, HostRefused
from gpufleet.planning.sighting import Sighting
from gpufleet.planning.teardown import teardown_time
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import INTERRUPTED, RunRecord
from gpufleet.store.project import Store
from gpufleet_providers.clouds.base import Cloud, CloudError
from gpufleet_providers.clouds.registry import backend_of
from gpufleet_providers.steps.collecting import collect_all, write_off
from gpufleet_providers.steps.context import Context, instance_lock
from gpufleet_providers.steps.machines.inquiries import is_listed, may_be_unlisted
from gpufleet_providers.steps.machines.settling import settle

_POLL_SECONDS = 0.5


class HostBusy(GpufleetError):
    pass


def retire_if_due(context: Context, sighting: Sighting) -> bool:
    """Fence and delete an instance whose idle time is over. Returns whether it is gone."""
    store, fenced = context.store, bool(sighting.status and sighting.status.fenced)
    if not (fenced or _is_due(store, sighting)):
        return False
    with _resizing(context, sighting.instance):
        instance = store.instances.latest(sighting.instance)
        if not _is_due(store, sighting):
            if fenced and instance.phase == "ready":
                # A pass died after fencing it, and it is wanted after all.
                _unfence(context, instance)
            return False
        agent = context.agent(instance)
        try:
            agent.fence(instance.policy.least_idle_seconds)
        except HostRefused:
            return False
        collect_all(context, instance, agent.status())
        reason = "fleet_spec_mismatch" if instance.policy.draining else "idle_timeout"
        instance = condemn(context, instance, reason)
    release(context, instance, reason)
    return True


def vacate(context: Context, instance: InstanceRecord) -> None:
    """Ready a host for a deletion that the user asked for: no job on it, none to come, and its logs saved."""
    if instance.phase != "ready":
        return
    agent = context.agent(instance)
    try:
        collect_all(context, instance, agent.status())
        _refuse_if_working(context, instance, "")
        if instance.rental:
            agent.fence(force=True)
            collect_all(context, instance, agent.status())
    except HostRefused as refusal:
        raise HostBusy(f"{instance.label} is busy, so it was not deleted. {refusal}") from None
    except HostError as error:
        # Not only silence: a broken agent must not make its machine impossible to delete either.
        _refuse_if_working(context, instance, ", as far as is known: the host is unreachable")
        context.say(
            f"{instance.name} is unreachable, so logs and outputs that are only there cannot be saved. {error}"
        )


def give_back(context: Context, instance: InstanceRecord, reason: str = "terminated_by_user") -> None:
    """Delete a rented instance, paid time or not, or stop using one of the user's own."""
    (instance,) = condemn_together(context, [instance], reason)
    release(context, instance, reason)


def condemn_together(
    context: Context, instances: Sequence[InstanceRecord], reason: str = "terminated_by_user"
) -> list[InstanceRecord]:
    """Vacate and condemn some instances of one fleet; or none, if any is busy."""
    with vacated(context, instances) as current:
        return [condemn(context, instance, reason) for instance in current]


@contextmanager
def vacated(context: Context, instances: Sequence[InstanceRecord]) -> Iterator[list[InstanceRecord]]:
    """Vacate some instances of one fleet, or none if any is busy, and keep their fences up meanwhile."""
    with _resizing(context, instances[0]) if instances else nullcontext():
        current = [context.store.instances.latest(instance) for instance in instances]
        try:
            for instance in current:
                vacate(context, instance)
        except HostBusy:
            for instance in current:
                if instance.rental and instance.phase == "ready":
                    with suppress(HostError):
                        context.agent(instance).unfence()
            raise
        yield current


def condemn(context: Context, instance: InstanceRecord, reason: str) -> InstanceRecord:
    """Pass the point of no return: from here on, every pass of reconcile finishes the deletion."""

    def edit(current: InstanceRecord) -> InstanceRecord:
        if current.phase == "ready" and instance.phase != "ready":
            return current
        return current.but(phase="terminating", reason=current.reason or reason)

    stored = context.store.instances.change(instance, edit)
    if stored.phase == "ready" and instance.phase != "ready":
        # It has come up since the caller looked, so it was not fenced and may have work.
        vacate(context, stored)
        return condemn(context, stored, reason)
    return stored


def release(context: Context, instance: InstanceRecord, reason: str, *, wait: bool = True) -> None:
    """Delete the machine of an instance that has no work, and keep the record unless the cloud confirms it."""
    condemn(context, instance, reason)
    with context.working_on(instance, wait=wait) as instance:
        if instance.phase == "terminated":
            return
        try:
            instance = settle(context, instance, wait=wait)
            if instance.order and not _delete_machine(context, instance, wait):
                return
        except GpufleetError as error:
            problem = str(error)
            context.store.instances.change(instance, lambda i: i.but(problem=problem))
            raise GpufleetError(
                f"{instance.label} is not confirmed deleted, so it counts as billing. {problem} "
                "It stays on record, and `gpufleet reconcile` tries again."
            ) from None
        close(context, instance, reason, utc_now())


def _delete_machine(context: Context, instance: InstanceRecord, wait: bool) -> bool:
    """Returns False if it is too early to tell whether there is a machine."""
    rental = instance.rental
    if not (rental and rental.order and rental.machine_id):
        return False
    backend = backend_of(context.store, rental.order)
    # Absence from a list that does not show the machine yet would confirm nothing.
    while may_be_unlisted(instance, backend) and not is_listed(backend, rental.machine_id):
        if not wait:
            return False
        context.pause(backend.pause_after(utc_now() - rental.order.placed_at))
    context.say(f"{instance.name}: deleting {rental.machine_name}")
    terminate(context, backend.cloud, rental.machine_id)
    return True


def terminate(context: Context, cloud: Cloud, machine_id: str) -> None:
    """Delete a machine, and return only when it is absent from the cloud's list."""
    started = utc_now()
    failure = None
    try:
        cloud.terminate(machine_id)
    except CloudError as error:
        # Only the answer may have been lost.
        failure = error
    while any(machine.id == machine_id for machine in cloud.machines()):
        waited = (utc_now() - started).total_seconds()
        if failure or waited > cloud.deletion_seconds:
            raise failure or CloudError("The cloud took the request, but still lists the machine.")
        context.pause(min(max(_POLL_SECONDS, waited / 2), cloud.poll_seconds))


def close(context: Context, instance: InstanceRecord, reason: str, at: datetime) -> list[RunRecord]:
    """End the record of an instance that is gone. Returns the runs whose logs went with it."""
    store = context.store
    lost = write_off(context, instance, at, interrupted=reason == INTERRUPTED)
    store.instances.change(instance, lambda i: i.but(problem=None))
    store.instances.end(instance, reason, at)
    store.known_hosts_file(instance.id).unlink(missing_ok=True)
    store.locks.discard(instance_lock(instance))
    return lost


def _resizing(context: Context, instance: InstanceRecord) -> AbstractContextManager[None]:
    """Two passes must not each count on the other's machine for the fleet's minimum, nor lift its fence."""
    return context.hold(f"the size of fleet {instance.fleet_key}")


def _is_due(store: Store, sighting: Sighting) -> bool:
    instance = store.instances.latest(sighting.instance)
    if sighting.status and sighting.status.tearing_down:
        # It will never work again, and whoever began to delete it may be unable to finish.
        return instance.phase == "ready"
    fleet = store.instances.of_fleet(instance.fleet_key)
    deadline = teardown_time(Sighting(instance, sighting.at, sighting.status), fleet)
    return deadline is not None and deadline <= utc_now()


def _refuse_if_working(context: Context, instance: InstanceRecord, caveat: str) -> None:
    jobs = context.store.runs.jobs_on(instance.id)
    if working := [run.name for run, job in jobs if job.sent and not (job.finished or run.stop_requested)]:
        raise HostBusy(
            f"{instance.label} is running {', '.join(dict.fromkeys(working))}{caveat}. "
            f"Run `gpufleet stop {working[0]}` first, or let it finish."
        )


def _unfence(context: Context, instance: InstanceRecord) -> None:
    try:
        context.agent(instance).unfence()
    except HostRefused:
        context.say(f"{instance.name} is being deleted")
