"""Looking at instances. Nothing here changes a record, a host's work or a cloud."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from threading import Semaphore, Thread

from gpufleet.agent.protocol import Claim
from gpufleet.hosts.client import HostError, Unreachable
from gpufleet.planning.sighting import Sighting
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.store.project import Store
from gpufleet_providers.steps.context import Context

HOST_TIMEOUT_SECONDS = 10.0

_AT_ONCE = 32
_STRAGGLER_SECONDS = 1.5


def survey(
    context: Context,
    instances: Sequence[InstanceRecord],
    *,
    inventory: bool = False,
    timeout: float = HOST_TIMEOUT_SECONDS,
) -> list[Sighting]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(lambda i: sight(context, i, inventory=inventory, timeout=timeout), instances))


def glance(context: Context, instances: Sequence[InstanceRecord], *, timeout: float) -> list[Sighting]:
    """Survey for somebody who waits: once half the remote hosts have answered, the last few get little longer.

    A call that is left behind goes on, so a host that is only slow has a connection open for the next look.
    """
    remote = [instance for instance in instances if instance.target and instance.phase == "ready"]
    turns, began = Semaphore(_AT_ONCE), time.monotonic()
    calls = {instance.id: _call(context, instance, turns, timeout) for instance in remote}
    others = survey(
        context, [instance for instance in instances if instance.id not in calls], timeout=timeout
    )
    waiting, patience = set(calls.values()), None
    while waiting and (done := wait(waiting, patience, FIRST_COMPLETED).done):
        waiting -= done
        answered = sum(call.result().status is not None for call in calls.values() if call.done())
        if 2 * answered >= len(calls) and len(waiting) <= _AT_ONCE:
            # Where all are slow, as on a busy laptop, the stragglers are given as long again.
            patience = max(_STRAGGLER_SECONDS, time.monotonic() - began)
    why = f"No answer in {time.monotonic() - began:.1f} s, though the other hosts had answered."
    heard = [
        calls[i.id].result() if calls[i.id].done() else Sighting(i, utc_now(), problem=why) for i in remote
    ]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        heard = list(pool.map(lambda seen: seen if seen.status else _ask_cloud(context.store, seen), heard))
    by_id = {sighting.instance.id: sighting for sighting in (*others, *heard)}
    return [by_id[instance.id] for instance in instances]


def _call(context: Context, instance: InstanceRecord, turns: Semaphore, timeout: float) -> Future[Sighting]:
    """In a thread that, unlike a pool's, does not keep the process from exiting."""
    call: Future[Sighting] = Future()

    def ask() -> None:
        try:
            with turns:
                call.set_result(_ask_host(context, instance, timeout))
        except BaseException as error:
            call.set_exception(error)

    Thread(target=ask, daemon=True).start()
    return call


def sight(
    context: Context,
    instance: InstanceRecord,
    *,
    inventory: bool = False,
    timeout: float = HOST_TIMEOUT_SECONDS,
) -> Sighting:
    """Ask the host, and if it is silent, the cloud. With `inventory`, also look at the hardware again."""
    if instance.phase == "terminated":
        return Sighting(instance, utc_now(), gone=True)
    if instance.phase != "ready":
        return _ask_cloud(
            context.store, Sighting(instance, utc_now(), planned=_expected_claims(context, instance))
        )
    sighting = _ask_host(context, instance, timeout)
    if sighting.status is None:
        return _ask_cloud(context.store, sighting)
    return _with_inventory(context, sighting) if inventory else sighting


def _ask_host(context: Context, instance: InstanceRecord, timeout: float) -> Sighting:
    try:
        status = context.agent(instance).status(timeout)
    except HostError as error:
        return Sighting(instance, utc_now(), problem=str(error))
    return Sighting(instance, utc_now(), status)


def _ask_cloud(store: Store, sighting: Sighting) -> Sighting:
    if sighting.instance.rental is None:
        return sighting
    from gpufleet_providers.steps.machines.inquiries import with_fate

    return with_fate(store, sighting)


def _with_inventory(context: Context, sighting: Sighting) -> Sighting:
    instance = sighting.instance
    try:
        instance = instance.but(inventory=context.agent(instance).inventory(), problem=None)
    except Unreachable as error:
        return replace(sighting, status=None, problem=str(error))
    except HostError as error:
        instance = instance.but(problem=str(error))
    return replace(sighting, instance=instance)


def _expected_claims(context: Context, instance: InstanceRecord) -> dict[str, Claim]:
    """Return the places that a machine still on its way will hold for the runs that wait for it."""
    from gpufleet.planning.capacity import Capacity, fit, take_port
    from gpufleet.spec.resources import Resources

    claims: dict[str, Claim] = {}
    capacity = Capacity.of_instance(instance)
    for job in instance.expected:
        run = context.store.runs.live.get(job.run_id)
        if capacity and run and run.queued and job.job_id in (j.id for j in run.jobs):
            claim = fit(Resources.from_stored(job.resources), capacity, claims.values())
            claim = take_port(claim, job.ports, claims.values())
            if isinstance(claim, Claim):
                claims[job.job_id] = claim
    return claims
