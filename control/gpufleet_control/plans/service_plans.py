"""What applying a service would do: which replicas start, where, and whether the old ones must stop first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from uuid import uuid4

from gpufleet.errors import GpufleetError
from gpufleet.planning.demand import Unplaceable
from gpufleet.planning.kubernetes.support import NO_GATEWAY
from gpufleet.planning.queue import clock
from gpufleet.planning.services.replicas import new_replica, new_version, publication_of, replica_spec
from gpufleet.planning.services.updates import as_update
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import Ceiling
from gpufleet.records.instance import LOCAL
from gpufleet.records.run import RunRecord
from gpufleet.records.service import Group, ServiceRecord, Version
from gpufleet.spec.runs import ServiceSpec
from gpufleet.spec.schedules import next_start
from gpufleet_control.changes import RunChange, ServicePlan
from gpufleet_control.plans.placer import Placer, distinct_offers
from gpufleet_control.reports import listings
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.gateways.choice import gateway_for
from gpufleet_providers.steps.services import as_it_stands, service_named, summarise
from gpufleet_providers.steps.steering import whole_spec
from gpufleet_providers.steps.volume_mounts import checked_volumes

_OPEN_PORTS = (
    "Its replicas call each other over their hosts' own network, with no token. On hosts of your own, keep their "
    "ports behind a firewall."
)


def plan_service(context: Context, placer: Placer, draft: RunChange, *, force: bool) -> RunChange:
    """`draft` has the service's name, spec, files and fleets."""
    store, spec, now = context.store, draft.spec, utc_now()
    assert isinstance(spec, ServiceSpec)
    checked_volumes(store, spec, placer.vacating, placer.volumes)
    running, replicas = _running(context, draft.name)
    fleets = (placer.roster(name).view.spec for name in draft.run.fleets)
    publication = publication_of(spec, gateway_for(store, spec, placer.gateways, fleets))
    version = new_version(spec, running.versions + 1 if running else 1, publication, now).but(
        bundle=draft.run.bundle, fleets=draft.run.fleets, offer_count=draft.run.offer_count
    )
    if running is None:
        start = next_start(version.cron, now) if version.cron else None
        service = ServiceRecord(
            id=str(uuid4()),
            name=draft.name,
            user=store.user,
            submitted_at=now,
            publication=publication,
            version=version,
            not_before=start,
        )
        return _Placing(context, placer, draft, service, []).change("create", [])
    before = whole_spec(store, running)
    changed = before.keys_changed_in(spec)
    changed += ["the files sent"] if version.bundle != running.version.bundle else []
    changed += ["the fleets that it may use"] if _has_other_fleets(running.version, version.fleets) else []
    changed += ["the replicas given up"] if any(group.given_up for group in running.version.groups) else []
    if not (changed or force or publication != running.version.publication):
        return replace(draft, run=summarise(store, running, replicas), action="none", bundle=None)
    service = as_update(running, before, spec, version, now, restart=force)
    return _Placing(context, placer, draft, service, replicas).change("update", changed)


def _running(context: Context, name: str) -> tuple[ServiceRecord | None, list[RunRecord]]:
    service = service_named(context.store, name)
    if service is None:
        return None, []
    if service.stack:
        raise GpufleetError(
            f"A service named {name} belongs to the stack {service.stack}. Choose another name."
        )
    replicas = listings.replicas_now(context, service.id)
    service = as_it_stands(context.store, service, replicas)
    return None if service.ending else service, replicas


def _has_other_fleets(version: Version, eligible: Sequence[str]) -> bool:
    keeps_to_one = version.tied or version.publication.routed
    return not set(version.fleets) <= set(eligible) if keeps_to_one else set(version.fleets) != set(eligible)


@dataclass
class _Placing:
    """Places, on paper, each replica that the new version needs."""

    context: Context
    placer: Placer
    draft: RunChange
    service: ServiceRecord
    replicas: Sequence[RunRecord]

    def change(self, action: str, changed: list[str]) -> RunChange:
        store, draft = self.context.store, self.draft
        if problem := self._choose_clusters() or self._choose_fleets():
            return replace(draft, run=summarise(store, self.service, []), action=action, problem=problem)
        rolled = [run for group in self.service.version.groups for run in self._old(group)]
        crowded = self._why_in_place(rolled)
        self._revise(in_place=crowded is not None)
        places = [each for group in self.service.version.groups for each in self._place(group)]
        growth = [self._allow(group, places) for group in self.service.version.groups]
        ceilings = [group.ceiling for group in self.service.version.groups if group.ceiling]
        ceiling = max(ceilings, key=lambda each: each.price, default=None)
        rentals = [rental for each in places for rental in each.rentals]
        warnings = [warning for each in (draft, *places, *growth) for warning in each.warnings]
        warnings += [_OPEN_PORTS] if any(each.run.host_network for each in places) else []
        priced = [each for each in places if each.rentals] or growth
        published = self.service.but(publication=self.service.version.publication)
        return replace(
            draft,
            run=summarise(store, published, list(self.replicas)).but(ceiling=ceiling),
            action=action,
            instances=[instance for each in places for instance in each.instances],
            rentals=rentals,
            image=next((each.image for each in places if each.instances), None),
            waits=self._waits(places),
            offers=distinct_offers([offer for each in priced for offer in each.offers]),
            outlook=next((each.outlook for each in reversed(priced) if each.outlook), None),
            warnings=list(dict.fromkeys(warnings)),
            problem=next((each.problem for each in places if each.problem), None),
            service=ServicePlan(self.service, changed, len(rolled), crowded),
        )

    def _waits(self, places: Sequence[RunChange]) -> str | None:
        if self.service.not_before and self.service.version.cron:
            return f"Scheduled for {clock(self.service.not_before)}."
        return next((each.waits for each in places if each.waits), None)

    def _choose_clusters(self) -> str | None:
        """Settle which groups run on Kubernetes. The place goes with the group, to replicas that come later too."""
        own = frozenset(run.job.id for run in self.replicas)
        for group in self.service.version.groups:
            chosen = self.placer.on_kubernetes(self._replica(group.but(pod=None)), own)
            if isinstance(chosen, Unplaceable):
                return f"No capacity: {chosen}."
            if chosen and self.service.version.publication.gateway:
                return f"{NO_GATEWAY}."
            group = group.but(pod=chosen and chosen.place)
            self.service = self.service.but(version=self.service.version.with_group(group))
        return None

    def _choose_fleets(self) -> str | None:
        """Replicas that call each other stay in one fleet, whose hosts share a network."""
        version = self.service.version
        if not (version.tied or version.publication.routed):
            return None
        usable = [
            n for n in version.fleets if n == LOCAL or self.placer.roster(n).view.spec.placement == "cluster"
        ]
        if not usable:
            return "Its replicas call each other, so they need a fleet with `placement: cluster`."
        in_use = [fleet for run in self.replicas for fleet in run.fleets if fleet in usable]
        fitting = (n for n in usable if all(self._fits(g, frozenset(), [n]) for g in version.groups))
        self._revise(fleets=in_use[:1] or [next(fitting, usable[0])])
        return None

    def _why_in_place(self, rolled: Sequence[RunRecord]) -> str | None:
        serving = [run for run in rolled if run.was_ready]
        if serving and self.service.version.tied:
            return "Its replicas are given each other's addresses, so all stop before the new ones start."
        for group in self.service.version.groups:
            old = self._old(group)
            useless = frozenset(run.job.id for run in old if not run.was_ready)
            if group.wanted and len(useless) < len(old) <= group.wanted and not self._fits(group, useless):
                reason = self.placer.try_out(self._replica(group), useless)
                return f"There is no room for a spare replica: {reason}."
        return None

    def _fits(self, group: Group, displaced: frozenset[str], fleets: list[str] | None = None) -> bool:
        replica = self._replica(group)
        replica = replace(replica, run=replica.run.but(fleets=fleets or replica.run.fleets))
        return self.placer.try_out(replica, displaced) is None

    def _place(self, group: Group) -> list[RunChange]:
        version, old = self.service.version, self._old(group)
        kept = sum(_in(run, group) and run not in old for run in self.replicas if not run.finished)
        everything = [run for run in self.replicas if not any(_in(run, g) for g in version.groups)]
        everything += self.replicas if version.tied else []
        # As in the rollout: replicas that never worked go first, then one old one for each new one.
        old.sort(key=lambda run: run.was_ready)
        first = sum(not run.was_ready for run in old) + version.in_place
        places = []
        for position in range(group.wanted - kept):
            gone = [*old[: first + position], *(everything if version.in_place else ())]
            places.append(self.placer.place(self._replica(group), frozenset(run.job.id for run in gone)))
            if places[-1].problem:
                break
        return places

    def _allow(self, group: Group, places: Sequence[RunChange]) -> RunChange:
        """Settle what may be rented for a group later, as it grows or loses a host."""
        later = self.placer.queue(self._replica(group), "")
        ceilings = [later.run.ceiling, *(p.run.ceiling for p in places if _in(p.run, group))]
        if known := [ceiling for ceiling in ceilings if ceiling]:
            most = Ceiling(
                price=max(c.price for c in known), minimum_charge=max(c.minimum_charge for c in known)
            )
            self.service = self.service.but(version=self.service.version.with_group(group.but(ceiling=most)))
        return later

    def _replica(self, group: Group) -> RunChange:
        spec = self.draft.spec
        assert isinstance(spec, ServiceSpec)
        # Capacity that is missing now is told now, unless the service asks to wait for it.
        run = new_replica(
            self.service.but(fallback=None), spec, group.but(proven=False, least=1), 0, utc_now()
        )
        run = run.but(ceiling=None, wait_until=None if self._old(group) else run.wait_until)
        return RunChange(self.draft.name, replica_spec(spec, group.name), run)

    def _old(self, group: Group) -> list[RunRecord]:
        return [
            run
            for run in self.replicas
            if run.replica and _in(run, group) and run.replica.revision != group.revision and not run.finished
        ]

    def _revise(self, **changes: object) -> None:
        self.service = self.service.but(version=self.service.version.but(**changes))


def _in(run: RunRecord, group: Group) -> bool:
    return run.replica is not None and run.replica.group == group.name
