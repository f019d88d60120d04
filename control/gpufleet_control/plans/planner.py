"""What applying some configurations would do. Making a plan changes nothing."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpufleet.bundles.packing import Folder, pack
from gpufleet.bundles.unsent import unsent_files
from gpufleet.errors import GpufleetError
from gpufleet.offers import APPROVED_OFFERS, Offer
from gpufleet.planning.demand import Rent, eligible_fleets
from gpufleet.planning.fleet import FleetView, rents, wanted_hosts
from gpufleet.planning.market import offers_for
from gpufleet.planning.nodes import new_run
from gpufleet.planning.offers import shortlist
from gpufleet.planning.resolution import setup_with_secrets, with_secrets
from gpufleet.planning.support import ignored
from gpufleet.planning.wishes import tag_warnings
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import Ceiling
from gpufleet.records.instance import LOCAL
from gpufleet.records.run import RunRecord
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.gateways import GatewaySpec
from gpufleet.spec.runs import JobSpec, ServiceSpec
from gpufleet.spec.volumes import VolumeSpec
from gpufleet_control.changes import Change, FleetChange, GatewayChange, Request, RunChange, VolumeChange
from gpufleet_control.infrastructure.fleets import fleet_spec, observe_fleet
from gpufleet_control.infrastructure.gateways import plan_gateway
from gpufleet_control.infrastructure.volumes import plan_change
from gpufleet_control.plans.names import unused_name
from gpufleet_control.plans.placer import Placer
from gpufleet_control.plans.service_plans import plan_service
from gpufleet_providers.extras import require_extras
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.jobs import spec_of
from gpufleet_providers.steps.machines.survey import survey
from gpufleet_providers.steps.observing import as_seen
from gpufleet_providers.steps.services import run_named, service_named


class Planner:
    """Plans configurations one after another, each as if those before it had been applied."""

    def __init__(self, context: Context, *, force: bool = False, max_offers: int = APPROVED_OFFERS) -> None:
        self._context = context
        self._store = context.store
        self._force = force
        self._max_offers = max_offers
        self._placer = Placer(context, max_offers)
        self._names: set[tuple[str, str]] = set()
        self._pruned_fleets: frozenset[str] = frozenset()
        self.unchanged: Mapping[str, RunRecord] = {}
        """By name, the runs whose spec and files are known to be as wanted, though they may have ended."""

    def count_without(self, fleets: frozenset[str], jobs: frozenset[str]) -> None:
        """Plan as if these had been pruned."""
        self._pruned_fleets, self._placer.vacating = fleets, jobs

    def plan(self, requests: Sequence[Request]) -> list[Change]:
        fleets = [self._plan_fleet(r.spec) for r in requests if isinstance(r.spec, FleetSpec)]
        volumes = [self._plan_volume(r.spec) for r in requests if isinstance(r.spec, VolumeSpec)]
        gateways = [self._plan_gateway(r.spec) for r in requests if isinstance(r.spec, GatewaySpec)]
        runs = [(r.spec, r.folder) for r in requests if isinstance(r.spec, JobSpec)]
        return [
            *fleets,
            *volumes,
            *gateways,
            *(self._plan_run(*run) for run in sorted(runs, key=lambda run: -run[0].priority)),
        ]

    def _plan_gateway(self, spec: GatewaySpec) -> GatewayChange:
        change = plan_gateway(
            self._context,
            spec,
            self._placer.market,
            self._placer.gateways,
            force=self._force,
            max_offers=self._max_offers,
        )
        self._placer.gateways[self._name("gateway", change.name)] = change.gateway
        return change

    def _plan_volume(self, spec: VolumeSpec) -> VolumeChange:
        change = plan_change(self._store, spec)
        self._placer.volumes[self._name("volume", change.name)] = change.volume
        return change

    def _plan_fleet(self, spec: FleetSpec) -> FleetChange:
        name = self._name("fleet", spec.name or unused_name(lambda name: bool(self._store.fleets.get(name))))
        if name == LOCAL:
            raise GpufleetError("`local` is the name of the built-in fleet. Choose another.")
        notes = [] if spec.name else ["It has no `name`, so applying it again makes another fleet."]
        spec = spec.with_overrides({"name": name})
        require_extras(spec)
        if spec.setup:
            setup_with_secrets(spec.setup, self._store.secrets.values())
        record = self._store.fleets.get(name)
        changed = fleet_spec(self._store, record).keys_changed_in(spec) if record else []
        roster = observe_fleet(self._context, name, spec, preview=True)
        self._placer.rosters[name] = roster
        shortfall = roster.conform(self._placer.market, to_target=not record or bool(changed) or self._force)

        offers, warnings = self._fleet_offers(roster.view) if rents(spec) else ([], [])
        warnings += [
            f"{s.instance.name} is unreachable. {s.problem}" for s in roster.view.sightings if s.problem
        ]
        new_rentals = [instance for instance in roster.added if instance.rental]
        outlook = self._placer.outlook(new_rentals[-1]) if new_rentals else None
        keeps_machines = bool(spec.nodes and spec.nodes.target and offers)
        approved_before = record.ceiling if record and not changed else None
        acts = changed or roster.added or roster.dropped or shortfall or self._force
        return FleetChange(
            name,
            spec,
            action="create" if record is None else "update" if acts else "none",
            changed_keys=changed,
            kept=[instance for instance in roster.declared if instance not in roster.added],
            added=list(roster.added),
            removed=[(sighting.instance, reason) for sighting, reason in roster.dropped],
            offers=offers,
            ceiling=Ceiling.of(offers) if keeps_machines else approved_before,
            outlook=outlook,
            warnings=[*notes, *ignored(spec), *tag_warnings(spec, offers), *_missing_keys(spec), *warnings],
            problem=f"Fleet {name} cannot reach its size: {shortfall}." if shortfall else None,
        )

    def _fleet_offers(self, fleet: FleetView) -> tuple[list[Offer], list[str]]:
        market = self._placer.listed()
        # Budgets are left out: what a fleet may rent is shown even while it can afford no more.
        unlimited = replace(fleet, spec=fleet.spec.model_copy(update={"budget": None}))
        choice = offers_for(unlimited, replace(market, budget=None))
        in_stock = shortlist(choice.offers, self._max_offers) if isinstance(choice, Rent) else []
        warnings = [f"Offers could not be listed: {problem}" for problem in market.problems]
        if not (in_stock or warnings):
            warnings.append("Nothing that matches this fleet is in stock now.")
        return in_stock, warnings

    def _plan_run(self, spec: JobSpec, folder: Folder) -> RunChange:
        store = self._store
        name = self._name("run", spec.name or unused_name(lambda name: bool(run_named(store, name))))
        spec = spec.with_overrides({"name": name})
        require_extras(spec)
        with_secrets(spec, store.secrets.values())
        known = self.unchanged.get(name)
        if known and not known.service:
            return RunChange(name, spec, known, action="none")
        current, bundle = self._under_way(name, spec), pack(spec, folder)
        bundle_id = bundle.id if bundle else None
        if current and not self._force and (spec_of(store, current), current.bundle) == (spec, bundle_id):
            return RunChange(name, spec, current, action="none")
        existing = {
            *self._placer.rosters,
            *(fleet.id for fleet in store.fleets.all() if not fleet.deleting),
        } - {LOCAL, *self._pruned_fleets}
        names = sorted(eligible_fleets(spec, existing))
        run = new_run(
            spec, utc_now(), fleets=names, offer_count=self._max_offers, bundle=bundle_id, user=store.user
        )
        action = "replace" if current else "create"
        warnings = [*ignored(spec), *unsent_files(spec, folder, bundle)]
        change = RunChange(name, spec, run, action, current, bundle=bundle, warnings=warnings)
        if known:
            # Its files are those that it has, whatever id this checkout gives them. Its fleets may have changed.
            change = replace(change, run=run.but(bundle=known.bundle), bundle=None)
        if isinstance(spec, ServiceSpec):
            return plan_service(self._context, self._placer, change, force=self._force)
        return self._placer.place(
            change, frozenset(job.id for job in current.jobs) if current else frozenset()
        )

    def _under_way(self, name: str, spec: JobSpec) -> RunRecord | None:
        """Return the task or dev environment that has this name and has not ended."""
        if service_named(self._store, name) and not isinstance(spec, ServiceSpec):
            raise GpufleetError(f"A service named {name} is under way. Stop it, or choose another name.")
        run = self._store.runs.named(name)
        if run is None or run.finished or run.replica:
            return None
        hosts = [
            self._store.instances.get(job.instance_id) for job in run.jobs if job.instance_id and job.sent
        ]
        seen = run
        for sighting in survey(self._context, [host for host in hosts if host]):
            if sighting.gone and not (run.repetition.retry_on or run.repetition.cron):
                return None
            seen = as_seen(seen, sighting.status) if sighting.status else seen
        if seen.finished:
            return None
        if run.stack:
            raise GpufleetError(
                f"A run named {name} is under way in the stack {run.stack}. Choose another name."
            )
        if isinstance(spec, ServiceSpec):
            raise GpufleetError(f"A {run.type} named {name} is under way. Stop it, or choose another name.")
        return run

    def _name(self, kind: str, name: str) -> str:
        if (kind, name) in self._names:
            raise GpufleetError(f"Two {kind}s are named {name}. Rename one.")
        self._names.add((kind, name))
        return name


def _missing_keys(spec: FleetSpec) -> list[str]:
    """ssh passes over a missing key in silence, and may still get in with another."""
    targets = [host.target for host in wanted_hosts(spec) if host.target]
    keys = {hop.identity_file for t in targets for hop in (t, t.proxy_jump) if hop and hop.identity_file}
    return [f"The `identity_file` {key} does not exist." for key in sorted(keys) if not os.path.exists(key)]
