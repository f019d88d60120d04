"""Looking from the cloud's side, for machines that the records do not account for."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from gpufleet.errors import GpufleetError
from gpufleet.offers import CloudMachine, Offer
from gpufleet.planning.offers import offer_for
from gpufleet.planning.orders import NeverLanded, Settling
from gpufleet.records.event import SYSTEM
from gpufleet.records.instance import InstanceRecord, marked_instance, ownership_mark
from gpufleet.store.locks import LockHeld
from gpufleet.store.project import Store
from gpufleet_providers.clouds.registry import Backend, former_names, open_backend, supported_backend_names
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.inquiries import is_listed
from gpufleet_providers.steps.machines.renting import ADMISSION_LOCK
from gpufleet_providers.steps.machines.returning import terminate
from gpufleet_providers.steps.machines.settling import judge, unmarked_orders
from gpufleet_providers.steps.machines.tending import tend

_STRAY = "instance.stray"

LATE_SETTLINGS = 15
"""For how many settling times the machine of a lost order is looked out for."""


@dataclass(frozen=True)
class Stray:
    backend: Backend
    machine: CloudMachine
    kind: Literal["surplus", "unrecorded"]
    """Surplus: a late answer to one of our leases, so it never had work. Unrecorded: it has this project's
    mark, but this home has no record of the lease."""
    offer: Offer | None
    """The listed offer of the same shape, as a machine does not tell its price."""

    @property
    def label(self) -> str:
        price = f"about ${self.offer.price:.2f}/h" if self.offer else "price unknown"
        return f"{self.machine.name} ({self.backend.name}, {price})"


def find_strays(store: Store, backend: Backend) -> list[Stray]:
    """Return those with this project's mark."""
    machines = backend.cloud.machines()
    # Records are read after the list, so that a machine rented meanwhile cannot look unrecorded.
    kinds = [(machine, kind) for machine in machines if (kind := _kind(store, machine))]
    offers = _known_offers(store, backend) if kinds else []
    return [Stray(backend, machine, kind, offer_for(machine, offers)) for machine, kind in kinds]


def _known_offers(store: Store, backend: Backend) -> list[Offer]:
    taken = [i.order.offer for i in store.instances.ledger() if i.order and i.backend == backend.name]
    # A price list that is down must not keep a stray from being deleted or reported.
    with suppress(GpufleetError):
        return [*backend.cloud.offers(), *taken]
    return taken


def sweep_strays(context: Context) -> list[str]:
    """Delete the strays that are provably ours and unused. Returns what else needs a person."""
    store = context.store
    problems: list[str] = []
    if not store.keys.has_id:
        return []
    for name in supported_backend_names(store):
        try:
            backend = open_backend(store, name)
            _follow_new_key(store, backend)
            for instance in [*_late_arrivals(context, backend), *_revenants(store, backend)]:
                problems += filter(None, [tend(context, instance).problem])
            for stray in find_strays(store, backend):
                if stray.kind == "surplus":
                    delete_surplus(context, stray)
                elif stray.kind == "unrecorded":
                    text = f"{stray.label} has this project's mark but no record. Run `gpufleet doctor`."
                    store.events.record(_STRAY, stray.machine.name, text, by=SYSTEM, once=stray.machine.id)
                    problems.append(text)
        except GpufleetError as error:
            problems.append(f"{name} could not be checked for stray machines. {error}")
        else:
            problems += _maintain(store, backend)
    return problems


def _maintain(store: Store, backend: Backend) -> list[str]:
    try:
        if any(i.order and i.backend == backend.name for i in store.instances.live.all()):
            backend.cloud.maintain(ownership_mark(store.keys.project_id, ""))
    except GpufleetError as error:
        return [f"The settings of {backend.name} have not reached its running machines. {error}"]
    return []


def delete_surplus(context: Context, stray: Stray) -> None:
    terminate(context, stray.backend.cloud, stray.machine.id)
    text = f"{stray.label} appeared after its order had been given up, and was deleted."
    _report(context.store, stray.machine.name, text)


def _report(store: Store, name: str, text: str) -> None:
    store.notices.post(text)
    store.events.record(_STRAY, name, text, by=SYSTEM)


def _follow_new_key(store: Store, backend: Backend) -> None:
    """Rename an account in the records while a machine still proves that it is the same one."""

    def renamed(instance: InstanceRecord) -> InstanceRecord:
        order = instance.order
        return instance.with_rental(order=order.but(account=backend.cloud.account)) if order else instance

    names = former_names(store, backend)
    for instance in store.instances.live.all() if names else ():
        if instance.order and instance.order.account in names:
            store.instances.change(instance, renamed)


def _late_arrivals(context: Context, backend: Backend) -> list[InstanceRecord]:
    """Reopen, in order to delete or report it, each given-up order that may have brought a machine after all."""
    store, instances = context.store, context.store.instances
    if not instances.given_up.keys():
        return []
    # The unmarked machine of an order under way, or in doubt, would look like a late one.
    with suppress(LockHeld), context.hold(ADMISSION_LOCK, wait=False):
        if unmarked_orders(instances.live.all(), backend.name):
            return []
        patient, reopened = replace(backend, settling=backend.settling * LATE_SETTLINGS), []
        for instance in instances.given_up.all():
            if instance.order is None or instance.order.account != backend.cloud.account:
                continue
            verdict = judge(store, instance, patient)
            if isinstance(verdict, NeverLanded):
                instances.given_up.remove(instance.id)
            elif not isinstance(verdict, Settling):
                reopened.append(instances.reopen(instance.but(phase="terminating", reason="error")))
                _report(
                    store,
                    instance.name,
                    f"A machine may have appeared late for {instance.label}, which was given up.",
                )
        return reopened
    return []


def _revenants(store: Store, backend: Backend) -> list[InstanceRecord]:
    """Reopen the records of machines that were taken for gone, but are listed again."""
    reopened = []
    for machine in backend.cloud.machines():
        instance_id = marked_instance(machine.mark, store.keys.project_id)
        ended = store.instances.ended.get(instance_id) if instance_id else None
        # Asked again, as it may have been deleted between the list and now.
        if (
            ended
            and ended.rental
            and ended.rental.machine_id == machine.id
            and is_listed(backend, machine.id)
        ):
            # It may have work, so it goes as any draining host does: once it has said that it is idle.
            back = ended.but(
                phase="ready" if ended.inventory else "terminating",
                policy=ended.policy.but(draining=True),
                reason=None,
            )
            reopened.append(store.instances.reopen(back))
            _report(
                store,
                ended.name,
                f"{ended.label} was taken for gone, but is listed again. It goes once it is idle.",
            )
    return reopened


def _kind(store: Store, machine: CloudMachine) -> Literal["surplus", "unrecorded"] | None:
    if any(i.rental and i.rental.machine_id == machine.id for i in store.instances.live.all()):
        return None
    instance_id = marked_instance(machine.mark, store.keys.project_id) if store.keys.has_id else None
    if instance_id is None:
        return None
    instance = store.instances.get(instance_id)
    if instance is None or instance.rental is None:
        return "unrecorded"
    if instance.rental.machine_id == machine.id:
        return None  # It was deleted between the list and now, or else a sweep reopens its record.
    # A lease that is still open may yet take it as its own.
    return "surplus" if instance.phase == "terminated" or instance.rental.machine_id else None
