"""The Python API. The CLI is a thin layer over it.

Each method imports the module that does its work, so that a command pays only for what it calls.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError
from gpufleet.offers import APPROVED_OFFERS
from gpufleet.records.event import Event, EventFilter
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import Note, RunRecord
from gpufleet.store.project import Home
from gpufleet.store.servers import find_server
from gpufleet_control.access.aliases import retire_aliases, tend_aliases
from gpufleet_control.access.mirrors import Mirror
from gpufleet_control.api import Part, served
from gpufleet_control.reports import listings
from gpufleet_control.watcher.needs import resume_watching, teardown_obstacles
from gpufleet_providers.steps.context import Context, ignore
from gpufleet_providers.steps.services import find_run, run_named

if TYPE_CHECKING:
    from gpufleet_control.access.doors import Doors
    from gpufleet_control.folders.api import Folders
    from gpufleet_control.infrastructure.gateways import Gateways
    from gpufleet_control.infrastructure.volumes import Volumes
    from gpufleet_control.inputs import Overrides
    from gpufleet_control.presets.records import Presets
    from gpufleet_control.runs.job_files import JobFiles
    from gpufleet_control.scripting import Source
    from gpufleet_control.secrets import Secrets
    from gpufleet_control.teams.uploads import Uploads
    from gpufleet_control.teams.users import Users
    from gpufleet_control.vocabulary import (
        Change,
        CostReport,
        Drift,
        FleetChange,
        FleetListing,
        Grouping,
        JobMetrics,
        Offer,
        Report,
        Request,
        RunChange,
        TaskSpec,
    )


@dataclass(frozen=True)
class News:
    notices: list[str]
    mirror: Mirror


class Project:
    """A project of this home, or one on a server. Methods with `@served` work alike on both."""

    url: str | None = None
    """The server's, for the HTTP form."""
    secrets: Part[Secrets] = Part("secrets:Secrets")
    gateways: Part[Gateways] = Part("infrastructure.gateways:Gateways")
    volumes: Part[Volumes] = Part("infrastructure.volumes:Volumes")
    presets: Part[Presets] = Part("presets.records:Presets")
    folders: Part[Folders] = Part("folders.api:Folders")
    users: Part[Users] = Part("teams.users:Users")
    doors: Part[Doors] = Part("access.doors:Doors")
    files: Part[JobFiles] = Part("runs.job_files:JobFiles")
    uploads: Part[Uploads] = Part("teams.uploads:Uploads")

    def __new__(cls, name: str | None = None, *, home: Path | str | None = None, **_: object) -> Project:
        if cls is Project and find_server(Home(home), name):
            from gpufleet_control.remote.project import RemoteProject

            return object.__new__(RemoteProject)
        return object.__new__(cls)

    def __init__(
        self, name: str | None = None, *, home: Path | str | None = None, say: Callable[[str], None] = ignore
    ) -> None:
        """`say` is given progress, a line at a time and from any thread."""
        self._open(Context(Home(home).open(name), say))

    @staticmethod
    def of(context: Context) -> Project:
        """Return the local form on a store that is open already, acting as that store's user."""
        project = object.__new__(Project)
        project._open(context)
        return project

    def _open(self, context: Context) -> None:
        self.context, self.store = context, context.store
        self.name, self.home, self.say = context.store.project, context.store.home, context.say

    def token(self) -> str:
        """Return the token with which this user calls the project's services."""
        return self.store.tokens.own()

    def requests(
        self, *sources: Source, folder: Path | str = ".", overrides: Overrides | None = None
    ) -> list[Request]:
        """Resolve specs, mappings and paths for `plan`. The relative paths of the first two start at `folder`."""
        from gpufleet_control import scripting
        from gpufleet_control.inputs import Overrides

        return scripting.requests_from(sources, Path(folder), overrides or Overrides())

    def apply(
        self,
        *sources: Source,
        folder: Path | str = ".",
        overrides: Overrides | None = None,
        allow_downtime: bool = False,
    ) -> list[RunRecord]:
        """Plan and carry out without asking, as `apply -y -d` does, and return the runs. This can rent machines."""
        from gpufleet_control import scripting

        requests = self.requests(*sources, folder=folder, overrides=overrides)
        self.recover()
        changes = self.plan(requests)
        scripting.refuse_unless_possible(changes, allow_downtime=allow_downtime)
        return scripting.carry_out(self, changes)

    def copy(self, source: str, target: Path | str, job: int = 0) -> list[str]:
        """Copy as `cp` does: one side is `RUN:PATH`, and `RUN:` is all of a run's outputs. Returns warnings."""
        from gpufleet_control.runs.copying import copy

        return copy(self, source, str(target), job).notes

    @served("member")
    def plan(
        self, requests: Sequence[Request], *, force: bool = False, max_offers: int = APPROVED_OFFERS
    ) -> list[Change]:
        """Return what applying resolved configurations would do, fleets first. Changes nothing."""
        from gpufleet_control.plans.planner import Planner

        return Planner(self.context, force=force, max_offers=max_offers).plan(requests)

    @served("viewer")
    def drift(self) -> list[Drift]:
        """Return where clouds and hosts differ from the records. Changes nothing."""
        from gpufleet_control.reports.drift import find_drift

        return find_drift(self.context)

    @served("member")
    def recover(self) -> None:
        """Find out what became of orders that a crash left in doubt, so that a plan starts from the truth."""
        from gpufleet_providers.steps.machines.settling import try_to_settle

        for instance in self.store.instances.live.all():
            try_to_settle(self.context, instance)

    @served("member")
    def apply_fleet(self, change: FleetChange) -> None:
        """Create or update a fleet as it was planned."""
        from gpufleet_control.infrastructure import fleets

        if change.problem:
            raise GpufleetError(change.problem)
        fleets.apply_fleet(self.context, change.spec, change.ceiling, changed=change.action != "none")
        if faulty := [
            f"{i.name}: {i.problem}" for i in self.store.instances.of_fleet(change.name) if i.problem
        ]:
            raise GpufleetError(
                "\n".join([f"Fleet {change.name} is applied, but these take no work:", *faulty])
            )

    @served("member")
    def submit(self, change: RunChange, *, allow_downtime: bool = False) -> RunRecord:
        """Put a planned run on record. One that cannot start is recorded as failed, with the reason."""
        from gpufleet_control.runs import services
        from gpufleet_control.runs.submitting import submit

        if change.run.service:
            return services.submit(self.context, change, allow_downtime=allow_downtime)
        return submit(self.context, change)

    @served("member")
    def start_all(self, runs: Sequence[RunRecord]) -> list[RunRecord]:
        """Take submitted runs to their hosts, renting where their plans allow. Each starts, waits or fails."""
        from gpufleet_control.runs import services
        from gpufleet_control.runs.starting import start_all

        try:
            started = {run.id: run for run in start_all(self.context, [r for r in runs if not r.service])}
            return [started.get(run.id) or services.start_replicas(self.context, run) for run in runs]
        finally:
            resume_watching(self.store)

    @served("member")
    def wait(self, run: RunRecord) -> RunRecord:
        """Return once a task has ended, or once a service's version is ready, has been undone or has failed."""
        from gpufleet_control.runs import following, services

        if run.service:
            return services.wait_until_settled(self.context, run)
        return following.wait_for_end(self.context, run)

    @served("viewer")
    def run(self, name: str) -> RunRecord:
        """Return the run of this name that is under way, or else the latest. For a service, its summary."""
        if run := run_named(self.store, name):
            return run
        raise GpufleetError(f"Project {self.name} has no run named {name}. `gpufleet ps -a` lists them.")

    @served("viewer")
    def replica(self, name: str, number: int | None = None) -> RunRecord:
        """Return the run that has the jobs: one replica of a service, by default a ready one, or else the run."""
        from gpufleet_control.runs import services

        run = self.run(name)
        if run.service:
            return services.replica_of(self.store, self.refresh(run).run if number is None else run, number)
        if number:
            raise GpufleetError(f"{name} has only replica 0.")
        return run

    @served("viewer")
    def latest(self, run: RunRecord) -> RunRecord:
        """Return a run as it is on record now."""
        return find_run(self.store, run.id) or run

    @served("viewer")
    def refresh(self, run: RunRecord) -> listings.RunListing:
        """Return a run as its hosts see it now."""
        return listings.current(self.context, self.store.runs.latest(run))

    @served("viewer")
    def runs(self, *, finished: int | None = 0) -> list[listings.RunListing]:
        """Return the runs under way and up to `finished` others (None for all), the latest first."""
        found = listings.list_runs(self.context, finished=finished)
        retire_aliases(self.store, [listing.run for listing in found])
        return found

    @served("viewer")
    def logs(
        self, run: RunRecord, job: int = 0, *, follow: bool = False, since: datetime | None = None
    ) -> Iterator[bytes]:
        """Yield a job's output. With `follow`, go on until the run has ended."""
        from gpufleet_control.runs import following, services

        if run.service and follow:
            return services.follow_log(self.context, run, since)
        run = services.replica_of(self.store, run, None) if run.service else run
        return following.read_log(self.context, run, job, follow=follow, since=since)

    @served("viewer")
    def story(self, run: RunRecord) -> list[Note]:
        """Return what happened to a run apart from its output: rental, SSH, pull and exit."""
        from gpufleet_control.runs import following, services

        return (services.story if run.service else following.story)(self.context, run)

    @served("member")
    def stop(self, run: RunRecord, *, abort: bool = False, discard_outputs: bool = False) -> RunRecord:
        """End a run. Its log is kept."""
        from gpufleet_control.runs import services
        from gpufleet_control.runs.submitting import stop_or_explain

        if run.service:
            return services.stop(self.context, run, abort=abort)
        if discard_outputs:
            run = self.store.runs.change(run, lambda current: current.but(discards_outputs=True))
        return stop_or_explain(self.context, run, abort=abort)

    @served("viewer")
    def fleets(self) -> list[FleetListing]:
        """Return the fleets, with their instances as they are now."""
        from gpufleet_control.reports.fleet_listings import list_fleets

        return list_fleets(self.context)

    @served("viewer")
    def instances_of(self, fleet: str, numbers: Collection[int] = ()) -> list[InstanceRecord]:
        """Return the records of a fleet's instances, or of those with these numbers."""
        from gpufleet_control.infrastructure import fleets

        return fleets.chosen_instances(self.store, fleet, numbers)

    @served("viewer")
    def billing(self) -> list[InstanceRecord]:
        """Return the instances for which a cloud may be charging."""
        return [instance for instance in self.store.instances.live.all() if instance.order]

    @served("member")
    def delete_fleet(self, name: str, instances: Collection[int] = ()) -> None:
        """Delete a fleet, or some of its instances by number, whatever paid time they have left."""
        from gpufleet_control.infrastructure import fleets
        from gpufleet_control.teams.permissions import require_fleet_rights

        fleets.require_fleet(self.store, name)
        require_fleet_rights(self.context, name)
        if instances:
            fleets.delete_instances(self.context, name, instances)
        else:
            fleets.delete_fleet(self.context, name)

    @served("viewer")
    def offers(self, wanted: TaskSpec) -> tuple[list[Offer], list[str]]:
        """Return the offers that suit a run's resources and filters, and why some backends gave none."""
        from gpufleet_control.reports import offers

        return offers.matching_offers(self.store, wanted)

    @served("viewer")
    def costs(self, grouping: Grouping, since: datetime | None = None) -> CostReport:
        """Return what rented machines have cost, by default in this calendar month (UTC)."""
        from gpufleet_control.reports.costs import cost_report

        return cost_report(self.context, grouping, since)

    @served("viewer")
    def events(
        self, wanted: EventFilter | None = None, *, limit: int | None = 100, before: str | None = None
    ) -> list[Event]:
        """Return the latest events, or the latest before the one with this id, oldest first."""
        return self.store.events.latest(wanted or EventFilter(), limit, before)

    @served("viewer")
    def metrics(self, name: str, replica: int | None = None, job: int = 0) -> JobMetrics:
        """Return what one job of a run has used of its CPUs, memory and GPUs."""
        from gpufleet_control.reports.metrics import job_metrics

        return job_metrics(self.context, self.replica(name, replica), job)

    @served("member")
    def reconcile(self) -> Report:
        """Save logs, delete idle machines, start queued runs and finish what a crash left."""
        from gpufleet_control.teardown.firing import one_pass

        return one_pass(self.context)

    @served("viewer")
    def news(self) -> News:
        """Return what a server's client needs in order to catch up. A viewer leaves the notices for others."""
        notices = [] if self.store.role == "viewer" else self.store.notices.take()
        return News(notices, self.doors.reachable())

    def catch_up(self) -> list[str]:
        """Restart the watcher if it is needed, and return what has happened unseen since the last call."""
        tend_aliases(self.store.home)
        resume_watching(self.store)
        return [*self.store.notices.take(), *teardown_obstacles(self.store)]
