"""Making a host ready for work: first contact, inventory, and the places held for expected jobs."""

from collections.abc import Callable
from datetime import timedelta

from gpufleet.agent.protocol import Inventory, SelfTeardown
from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import HostError, Unreachable
from gpufleet.hosts.scripts import run_script
from gpufleet.planning.capacity import Capacity
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.store.project import Store
from gpufleet_providers.clouds.base import CloudError, Refused
from gpufleet_providers.clouds.registry import Backend, backend_of
from gpufleet_providers.steps.context import Context, ignore
from gpufleet_providers.steps.jobs import hold_places
from gpufleet_providers.steps.machines.host_setup import set_up
from gpufleet_providers.steps.machines.inquiries import may_be_unlisted
from gpufleet_providers.steps.machines.returning import release
from gpufleet_providers.steps.machines.settling import ssh_target

_FAILED_BOOT = "provisioning_timeout"

_LEAST_SELF_TEARDOWN_SECONDS = 10
"""Leaves an attached client the time to save the last job's log."""


class _NotYet(GpufleetError):
    pass


class _WillNotBoot(GpufleetError):
    pass


def prepare(context: Context, instance: InstanceRecord, *, wait: bool = True) -> InstanceRecord:
    """Make a host ready. A rented one is waited for, and given back if it will not come up."""
    if instance.rental is None:
        return _first_contact(context, instance)
    try:
        with context.working_on(instance, wait=wait) as instance:
            return _boot(context, instance, wait, _first_contact)
    except _WillNotBoot as failure:
        raise give_up_on(context, instance, failure) from None


def await_login(context: Context, instance: InstanceRecord) -> InstanceRecord:
    """Wait until a rented machine takes a login, without making it ready. The caller holds its lock."""

    def log_in(context: Context, booted: InstanceRecord) -> InstanceRecord:
        run_script(context.agent(booted).transport, ":", {}, ignore, lambda: context.pause(0))
        return booted

    return _boot(context, instance, True, log_in) if instance.rental else instance


def give_up_on(context: Context, instance: InstanceRecord, failure: GpufleetError) -> GpufleetError:
    """Give back a machine that will never be ready, and return the error to raise."""
    context.tell(instance, f"giving it back: {str(failure).splitlines()[0]}")
    _stop_renting_if_hopeless(context.store, instance)
    release(context, instance, _FAILED_BOOT)
    return GpufleetError(f"{instance.label} did not come up, and was given back. {failure}")


def brief(context: Context, instance: InstanceRecord) -> InstanceRecord:
    """Tell a ready rented host its policy, unless it has been told already."""
    if instance.rental is None or instance.phase != "ready" or instance.briefed == instance.policy:
        return instance
    with context.working_on(instance) as instance:
        if instance.phase != "ready" or instance.briefed == instance.policy:
            return instance
        # If the host's answer is lost, it may have either policy.
        context.store.instances.change(instance, lambda i: i.but(briefed=None, stays_until=None))
        arm(context, instance)
        return context.store.instances.change(instance, lambda i: i.but(briefed=instance.policy))


def arm(context: Context, instance: InstanceRecord) -> None:
    """Tell a rented host's keeper whether, and when, to delete its own machine, and leave it its record."""
    assert instance.rental is not None
    policy, plan = instance.policy, None
    if policy.deletes_itself and instance.order and instance.paid_until and instance.rental.machine_id:
        plan = SelfTeardown(
            call=backend_of(context.store, instance.order).cloud.termination_call(instance.rental.machine_id),
            idle_seconds=self_teardown_seconds(instance),
            paid_seconds=0 if policy.draining else max(0, (instance.paid_until - utc_now()).total_seconds()),
        )
    agent = context.agent(instance)
    if agent.keep(plan) == "contact" and plan:
        context.tell(instance, "it has neither systemd nor cron, so after a reboot it will not delete itself")
    # A guard on another machine has none of our records, and goes by this copy.
    agent.leave_note(instance.but(phase="ready", briefed=policy, sealed_env=None).model_dump_json())


def self_teardown_seconds(instance: InstanceRecord) -> int:
    return max(instance.policy.least_idle_seconds, _LEAST_SELF_TEARDOWN_SECONDS)


def _boot(
    context: Context,
    instance: InstanceRecord,
    wait: bool,
    contact: Callable[[Context, InstanceRecord], InstanceRecord],
) -> InstanceRecord:
    if instance.phase == "provisioning" and wait and not instance.set_up_at:
        context.tell(instance, "booting")
    faulty_since = None
    while instance.phase == "provisioning" and instance.order:
        backend = backend_of(context.store, instance.order)
        deadline = (instance.set_up_at or instance.order.placed_at) + timedelta(
            seconds=instance.order.offer.boot_timeout_seconds
        )
        try:
            booted = _once_booted(context, instance, backend)
            # One that has had its fleet's `setup` was equipped before that.
            return contact(context, booted if booted.set_up_at else _equipped(context, booted, backend))
        except (_NotYet, Unreachable, CloudError) as error:
            last_word: GpufleetError = error
        except HostError as error:
            # It answers, but lacks something. Drivers and Docker get a little longer to start.
            last_word, faulty_since = error, faulty_since or utc_now()
            deadline = min(deadline, faulty_since + backend.settling)
        if utc_now() >= deadline:
            raise _WillNotBoot(str(last_word))
        if not wait:
            return instance
        context.pause(backend.pause_after(utc_now() - instance.order.placed_at))
        instance = context.store.instances.latest(instance)
    if instance.phase != "ready":
        raise GpufleetError(f"{instance.name} was deleted before it was ready.")
    return instance


def _once_booted(context: Context, instance: InstanceRecord, backend: Backend) -> InstanceRecord:
    assert instance.rental is not None
    machine_id = instance.rental.machine_id
    assert machine_id is not None
    # Its address may already be a stranger's, whose host key must not be pinned.
    machine = next((machine for machine in backend.cloud.machines() if machine.id == machine_id), None)
    if machine is None:
        if may_be_unlisted(instance, backend):
            raise _NotYet(f"{backend.name} does not list the machine yet.")
        raise _WillNotBoot(f"{backend.name} no longer lists the machine.")
    if machine.interrupted:
        raise _WillNotBoot(f"{backend.name} has taken the machine back.")
    if machine.remnant:
        raise _WillNotBoot(f"{backend.name} lists only what is left of the machine.")
    try:
        booted = backend.cloud.booted(machine_id)
    except Refused as error:
        raise _WillNotBoot(str(error)) from None
    instance = context.store.instances.change(instance, lambda i: i.but(target=ssh_target(machine)))
    if not booted or instance.target is None:
        raise _NotYet(f"{backend.name} still says that it is starting.")
    return instance


def _equipped(context: Context, instance: InstanceRecord, backend: Backend) -> InstanceRecord:
    rental = instance.rental
    assert rental is not None
    assert rental.machine_id is not None
    try:
        private = backend.cloud.complete(rental.machine_id, rental.wishes)
    except Refused as error:
        raise _WillNotBoot(str(error)) from None
    if backend.cloud.needs_setup or rental.wishes.open_ports:
        set_up(context, instance, private)
    if private is None:
        return instance
    return context.store.instances.change(instance, lambda i: i.with_rental(private_ip=private.ip))


def _first_contact(context: Context, instance: InstanceRecord) -> InstanceRecord:
    store = context.store
    if instance.awaits_setup:
        raise _NotYet("Its fleet's `setup` has not been run to its end.")
    inventory = context.agent(instance).inventory()
    _check_hardware(instance, inventory)
    pins = store.known_hosts_file(instance.id)
    found = {"inventory": inventory, "host_keys": pins.read_text() if pins.exists() else "", "problem": None}
    if instance.rental:
        hold_places(context, instance.but(**found))
        found["briefed"] = instance.policy
        arm(context, instance.but(**found))
    ready = store.instances.change(
        instance, lambda i: i if i.leaving else i.but(phase="ready", last_active_at=utc_now(), **found)
    )
    capacity = Capacity.of_instance(ready)
    context.tell(ready, f"ready, with {capacity.describe_gpus() if capacity else 'no GPU'}")
    return ready


def _stop_renting_if_hopeless(store: Store, failed: InstanceRecord) -> None:
    """Or a fleet with a minimum size would pay one minimum charge after another, with nobody watching."""
    fleet = store.fleets.get(failed.fleet) if failed.stack is None else None
    others = [
        i for i in store.instances.ledger() if i.fleet_key == failed.fleet_key and i.number < failed.number
    ]
    previous = max(others, key=lambda i: i.number, default=None)
    if fleet and fleet.ceiling and previous and previous.reason == _FAILED_BOOT:
        store.fleets.change(fleet.id, lambda f: f.but(ceiling=None))
        store.notices.post(
            f"{previous.label} and {failed.label} did not come up, so fleet {fleet.id} rents no more to keep its "
            "size. Apply it again to try once more."
        )


def _check_hardware(instance: InstanceRecord, inventory: Inventory) -> None:
    if instance.offer and len(inventory.gpus) < instance.offer.shape.gpu_count:
        raise HostError(
            f"It shows {len(inventory.gpus)} of the {instance.offer.shape.gpu_count} GPUs that were sold."
        )
    if instance.offer and not inventory.docker:
        raise HostError(f"Docker cannot be used there: {inventory.docker_problem or 'it is not installed'}.")
    capacity = Capacity.of_instance(instance.but(inventory=inventory))
    if capacity and capacity.blocks_problem:
        raise HostError(f"{capacity.blocks_problem}. Choose a number that does, or `auto`.")
