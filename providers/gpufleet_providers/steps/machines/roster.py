"""The instances that the next update of a fleet will declare. Plans and updates build it the same way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Self
from uuid import uuid4

from gpufleet.agent.protocol import Claim
from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import HostError
from gpufleet.offers import APPROVED_OFFERS, Offer
from gpufleet.planning.capacity import Capacity, fit, take_port
from gpufleet.planning.demand import Rent, Reuse, Unplaceable
from gpufleet.planning.fleet import FleetPlan, FleetView, local_fleet, plan_fleet, with_policies
from gpufleet.planning.host_index import HostIndex
from gpufleet.planning.market import Market, offers_for
from gpufleet.planning.offers import shortlist
from gpufleet.planning.sighting import Sighting
from gpufleet.planning.wishes import wishes_for
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import Ceiling
from gpufleet.records.instance import LOCAL, ExpectedJob, InstanceRecord, Rental, ownership_mark
from gpufleet.spec.placement import Provisioning
from gpufleet.spec.resources import Resources
from gpufleet.store.instances import BUILT_IN
from gpufleet.store.project import Home, Store
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.jobs import RESERVATION_SECONDS
from gpufleet_providers.steps.machines.returning import give_back, retire_if_due
from gpufleet_providers.steps.machines.settling import try_to_settle
from gpufleet_providers.steps.machines.survey import sight, survey
from gpufleet_providers.steps.machines.tending import note_if_gone


class Roster:
    def __init__(self, context: Context, view: FleetView, *, preview: bool) -> None:
        self._context = context
        self._preview = preview
        self._start_from(view)
        self.dropped: list[tuple[Sighting, str]] = []
        self.added: list[InstanceRecord] = []
        self._next_number = max(
            [context.store.instances.next_number(view.key), *(s.instance.number + 1 for s in view.sightings)]
        )

    @classmethod
    def observe(
        cls,
        context: Context,
        fleet: FleetView,
        instances: Iterable[InstanceRecord],
        *,
        preview: bool,
        inventory: bool = False,
    ) -> Self:
        """Look at a fleet's instances as they are, first resolving any lost order unless this is a preview."""
        records = [instance if preview else try_to_settle(context, instance) for instance in instances]
        sightings = survey(context, records, inventory=inventory)
        return cls(context, replace(fleet, sightings=sightings), preview=preview)

    @classmethod
    def built_in(cls, context: Context, *, preview: bool) -> Self:
        with _context_for(context, preview) as looking:
            sighting = sight(looking, BUILT_IN, inventory=True)
        return cls(context, FleetView(LOCAL, local_fleet(), [sighting]), preview=preview)

    @property
    def declared(self) -> list[InstanceRecord]:
        return [s.instance for s in self.view.sightings if not (s.gone or s.instance.leaving)]

    def conform(
        self,
        market: Callable[[], Market],
        *,
        to_target: bool,
        ceiling: Ceiling | None = None,
        may_rent: bool = True,
    ) -> Unplaceable | None:
        """Drop and add instances as the spec asks. Returns why machines that it needs cannot be rented."""
        plan = plan_fleet(self.view, utc_now(), to_target=to_target)
        self.dropped = plan.dropped
        stayed = [] if self._preview else self._enact(plan)
        self._start_from(replace(self.view, sightings=[*plan.kept, *stayed]))
        for host in plan.new_hosts:
            self._add(self._new_record(target=host.target, blocks=host.blocks))
        for _ in range(plan.rentals if may_rent else 0):
            if self.view.room == 0:
                break
            choice = offers_for(self.view, market(), ceiling=ceiling)
            if not isinstance(choice, Rent):
                return choice
            self.rent(shortlist(choice.offers, APPROVED_OFFERS))
        return None

    def would_rent(
        self, offers: Sequence[Offer], job: ExpectedJob | None = None, run: Provisioning | None = None
    ) -> InstanceRecord:
        """Return the record of one more machine, for the fleet itself or for a job, without adding it."""
        record = self._new_record(blocks=self.view.spec.blocks, expected=[job] if job else [])
        project_id = "preview" if self._preview else self._context.store.keys.project_id
        wishes = wishes_for(project_id, self.view.key, self.view.spec, run)
        mark = ownership_mark(project_id, record.id)
        record = record.but(rental=Rental(mark=mark, approved=list(offers), wishes=wishes))
        staying = sum(not instance.policy.draining for instance in self.declared)
        return with_policies(self.view.spec, [record], protected=self.view.protected, staying=staying)[0]

    def rent(
        self, offers: Sequence[Offer], job: ExpectedJob | None = None, run: Provisioning | None = None
    ) -> InstanceRecord:
        record = self.would_rent(offers, job, run)
        claim = job and fit(
            Resources.from_stored(job.resources), Capacity.of_shape(offers[0].shape, record.blocks)
        )
        claim = job and claim and take_port(claim, job.ports, [])
        self._add(record, {job.job_id: claim} if job and isinstance(claim, Claim) else {})
        return record

    def look_at_new_hosts(self) -> None:
        """Learn the hardware of hosts that are about to join. A preview leaves them untouched."""
        unseen = [s for s in self._newcomers if s.unexplored and not (self._preview and s.instance.target)]
        self._newcomers.clear()
        if unseen:
            with _context_for(self._context, self._preview) as context, ThreadPoolExecutor(32) as pool:
                for sighting in pool.map(lambda s: _first_look(context, s), unseen):
                    self.hosts.revise(sighting)

    def hold(self, reuse: Reuse, job_id: str, replaces: str | None) -> bool:
        """Hold a place on a ready host. If the host says no, or nothing, look at it again."""
        instance = reuse.sighting.instance
        if instance.phase == "ready" and not self._preview:
            try:
                self._context.agent(instance).reserve(job_id, reuse.claim, RESERVATION_SECONDS, replaces)
            except HostError:
                self.hosts.revise(sight(self._context, instance))
                return False
        return True

    def let_go(self, reuse: Reuse, job_id: str) -> None:
        if reuse.sighting.instance.phase == "ready":
            with suppress(HostError):
                self._context.agent(reuse.sighting.instance).release(job_id)

    def _start_from(self, view: FleetView) -> None:
        self.hosts = HostIndex(view.sightings)
        self.view = replace(view, sightings=self.hosts)
        self._newcomers: list[Sighting] = list(self.hosts)

    def _enact(self, plan: FleetPlan) -> list[Sighting]:
        """Store what was seen and planned, and delete what is due. Returns the machines that remain anyway."""
        store, stayed = self._context.store, []
        for sighting in [*plan.kept, *(sighting for sighting, _ in plan.dropped)]:
            seen = sighting.instance
            store.instances.add(seen)
            store.instances.change(seen, partial(_as_planned, seen=seen))
        for sighting, reason in plan.dropped:
            instance = sighting.instance
            if sighting.gone:
                note_if_gone(self._context, sighting)
            elif instance.order is None:
                # In a user's stack, a job on the host may be deleted by this same update, so Pulumi goes first.
                if instance.rental or instance.stack is None:
                    give_back(self._context, instance, reason)
            elif not self._retired(sighting):
                stayed.append(sight(self._context, store.instances.latest(instance)))
        return stayed

    def _retired(self, sighting: Sighting) -> bool:
        try:
            return retire_if_due(self._context, sighting)
        except GpufleetError as error:
            self._context.say(str(error))
            return False

    def _new_record(self, **fields: object) -> InstanceRecord:
        identity = {"id": uuid4().hex, "number": self._next_number, "created_at": utc_now()}
        fields["awaits_setup"] = bool(self.view.spec.setup)
        return InstanceRecord.model_validate(
            {"fleet": self.view.name, "stack": self.view.stack, **identity, **fields}
        )

    def _add(self, record: InstanceRecord, planned: dict[str, Claim] | None = None) -> None:
        self._next_number += 1
        self.added.append(record)
        sighting = Sighting(record, utc_now(), planned=planned or {})
        self.hosts.add(sighting)
        self._newcomers.append(sighting)


@contextmanager
def _context_for(context: Context, preview: bool) -> Iterator[Context]:
    """Let a preview look at this machine without installing the local agent."""
    if not preview or context.local_agent_folder.exists():
        yield context
        return
    with TemporaryDirectory() as folder:
        yield Context(Store(Home(folder), context.store.project))


def _as_planned(stored: InstanceRecord, seen: InstanceRecord) -> InstanceRecord:
    configured = stored.configured_as(seen)
    if stored.phase == seen.phase == "ready":
        return configured.but(inventory=seen.inventory, problem=seen.problem)
    return configured


def _first_look(context: Context, sighting: Sighting) -> Sighting:
    agent = context.agent(sighting.instance)
    try:
        return replace(
            sighting, instance=sighting.instance.but(inventory=agent.inventory()), status=agent.status()
        )
    except HostError as error:
        return replace(sighting, instance=sighting.instance.but(problem=str(error)))
