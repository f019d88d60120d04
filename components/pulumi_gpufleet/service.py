"""A service in a user's own program, where one `up` adds the new replicas and then removes the old."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Unpack
from uuid import uuid4

from pulumi import Output, ResourceOptions

from gpufleet.errors import GpufleetError
from gpufleet.planning.demand import Unplaceable
from gpufleet.planning.kubernetes.support import NO_GATEWAY
from gpufleet.planning.services.replicas import (
    groups_of,
    new_replica,
    new_version,
    publication_of,
    replica_spec,
)
from gpufleet.records.base import utc_now
from gpufleet.records.replicas import Membership
from gpufleet.records.run import RunRecord
from gpufleet.records.service import Group, ServiceRecord
from gpufleet.spec.runs import JobSpec, ServiceSpec
from gpufleet_providers.route import Route
from gpufleet_providers.steps.gateways.choice import gateway_for
from gpufleet_providers.steps.observing import as_seen
from gpufleet_providers.steps.services import service_named
from pulumi_gpufleet.arguments import ServiceArgs
from pulumi_gpufleet.fleet import Fleet
from pulumi_gpufleet.replica import Replica
from pulumi_gpufleet.run import Run
from pulumi_gpufleet.run_inputs import digest


@dataclass(frozen=True)
class _Copy:
    """One replica, as the state has it or will have it."""

    run: RunRecord
    digest: str
    alive: bool = True

    @property
    def member(self) -> Membership:
        assert self.run.replica is not None
        return self.run.replica


class Service(Run):
    """Replicas of a server behind one URL. The keyword arguments are the keys of `type: service`.

    A change starts all the new replicas beside the old ones, and moves the traffic once they are ready. Where
    there is no room for that, the update fails unless `allow_downtime` is set.
    """

    url: Output[str | None]

    _why_not_retained = "each rollout would leave its old replicas running; use `protect`"

    def __init__(
        self,
        name: str,
        spec: ServiceSpec | None = None,
        opts: ResourceOptions | None = None,
        *,
        fleet: Fleet | Sequence[Fleet] = (),
        args: Sequence[str] = (),
        folder: Path | str = ".",
        allow_downtime: bool = False,
        **fields: Unpack[ServiceArgs],
    ) -> None:
        super().__init__("service", name, fleet, opts)
        self._allow_downtime = allow_downtime
        self.url = self._planned(spec, fields, folder, args)
        self._expose("url", self.url)

    def _plan(self, spec: JobSpec, *, known: bool) -> Output[str | None]:
        assert isinstance(spec, ServiceSpec)
        other = service_named(self._scope.context.store, self.name)
        if other and other.stack != self._scope.stack and not other.ending:
            owner = f"the stack {other.stack}" if other.stack else "`gpufleet apply`"
            raise GpufleetError(f"A service named {self.name} belongs to {owner}. Choose another name.")
        published, earlier = self._published(), self._earlier_copies()
        service = self._draft(spec, published, earlier)
        chosen: list[_Copy] | Unplaceable = Unplaceable(["an input is missing"])
        if known or self._scope.preview:
            service, chosen = self._choose(service, spec, earlier if known else [], earlier)
        if isinstance(chosen, list):
            members = dict.fromkeys((copy.run.id for copy in chosen), True)
            return self._declare_all(service.but(members=members), spec, chosen, routed=True)
        reason = f"{self.name} cannot start: {chosen}."
        if any(copy.alive for copy in earlier):
            reason += " Its old version goes on serving. Make room, or set `allow_downtime`."
        self._refuse(reason)
        alive = [copy for copy in earlier if copy.alive]
        return self._declare_all(published or service, spec, alive, routed=published is not None)

    def _draft(
        self, spec: ServiceSpec, published: ServiceRecord | None, earlier: list[_Copy]
    ) -> ServiceRecord:
        """Return a record that is equal to the last one for as long as nothing has changed."""
        began = published.submitted_at if published else utc_now()
        fleets = [fleet.roster.view.spec for fleet in self._fleets.values()]
        gateway = gateway_for(self._scope.context.store, spec, self._scope.gateways, fleets)
        publication = publication_of(spec, gateway)
        number = max((copy.member.revision for copy in earlier), default=0) + 1
        return ServiceRecord(
            id=published.id if published else earlier[0].member.service_id if earlier else str(uuid4()),
            name=self.name,
            user=published.user if published else self._scope.context.store.user,
            stack=self._scope.stack,
            submitted_at=began,
            publication=publication,
            version=new_version(spec, number, publication, began).but(
                bundle=self._bundle and self._bundle.id
            ),
        )

    def _choose(
        self, service: ServiceRecord, spec: ServiceSpec, comparable: list[_Copy], earlier: list[_Copy]
    ) -> tuple[ServiceRecord, list[_Copy] | Unplaceable]:
        chosen: list[_Copy] = []
        numbers = count(max((copy.member.number for copy in earlier), default=-1) + 1)
        for group in service.version.groups:
            own = replica_spec(spec, group.name)
            mine = [copy for copy in earlier if copy.member.group == group.name]
            same = [c for c in mine if c in comparable and c.digest == digest(own, self._bundle, c.run.id)]
            group = group.but(revision=same[0].member.revision) if same else group
            service = service.but(version=service.version.with_group(group))
            kept = [copy for copy in same if copy.alive][: group.wanted]
            old = [copy for copy in mine if copy.alive and copy not in kept]
            for _ in range(group.wanted - len(kept)):
                added = self._add(service.but(next_number=next(numbers)), spec, group, old)
                if isinstance(added, Unplaceable):
                    return service, added
                kept.append(added)
            chosen += kept
        latest = max(group.revision for group in service.version.groups)
        return service.but(version=service.version.but(number=latest), versions=latest), chosen

    def _add(
        self, service: ServiceRecord, spec: ServiceSpec, group: Group, old: list[_Copy]
    ) -> _Copy | Unplaceable:
        own = replica_spec(spec, group.name)

        def placed(number: int, replaces: RunRecord | None) -> RunRecord | Unplaceable:
            run = new_replica(service.but(next_number=number), spec, group, 0, utc_now())
            # It gets requests once the route names it, which is when all the new ones are ready.
            held_back = run.with_membership(takes_traffic=False).but(wait_until=None)
            # A pod could be waiting for the very room that the old ones keep until it is ready.
            return self._place(held_back, own, replaces, may_wait=bool(replaces) or not old)

        run = placed(service.next_number, None)
        if isinstance(run, Unplaceable) and self._allow_downtime and old:
            # Under the old one's name it is an update of that resource, which stops the old one first.
            yielding = old.pop()
            run = placed(yielding.member.number, yielding.run)
        if isinstance(run, RunRecord) and run.pod and service.publication.gateway:
            return Unplaceable([NO_GATEWAY])
        return run if isinstance(run, Unplaceable) else _Copy(run, digest(own, self._bundle, run.id))

    def _declare_all(
        self, service: ServiceRecord, spec: ServiceSpec, copies: list[_Copy], *, routed: bool
    ) -> Output[str | None]:
        project, jobs = self._scope.project, []
        names = [group.name for group in groups_of(spec)]
        for copy in copies:
            # The spec of a replica that exists is not looked at again, so any group's will do.
            own = replica_spec(spec, next((name for name in names if name == copy.member.group), names[0]))
            # Replicas come and go with each rollout. The route is deleted first, so protecting it is enough.
            opts = ResourceOptions.merge(self._replica_options(copy.run), ResourceOptions(protect=False))
            jobs += Replica(project, copy.run, own, copy.digest, opts).jobs
        if not routed:
            return Output.from_input(None)
        entrance = self._scope.entrances.get(service.publication.gateway or "")
        before = [*jobs, entrance] if entrance else jobs
        return Route(project, service, ResourceOptions(parent=self, depends_on=before)).url

    def _published(self) -> ServiceRecord | None:
        routes = (
            ServiceRecord.model_validate_json(o["service"]) for o in self._scope.state.outputs_of("Route")
        )
        return next((service for service in routes if service.name == self.name), None)

    def _earlier_copies(self) -> list[_Copy]:
        scope, copies = self._scope, []
        rosters = [fleet.roster for fleet in self._fleets.values()] or [scope.built_in_fleet]
        sightings = {s.instance.id: s for roster in rosters for s in roster.view.sightings}
        gone = {sighting.instance.id for roster in rosters for sighting, _ in roster.dropped}
        for outputs in scope.state.outputs_of("Assignment"):
            run = RunRecord.model_validate_json(outputs["run"])
            if run.name == self.name and run.replica:
                now = scope.context.store.runs.latest(run)
                if (sighting := sightings.get(run.job.instance_id or "")) and sighting.status:
                    now = as_seen(now, sighting.status)
                alive = now.sent and not (now.finished or now.stop_requested or run.job.instance_id in gone)
                copies.append(_Copy(run, outputs["digest"], alive))
        return sorted(copies, key=lambda copy: copy.member.number)
