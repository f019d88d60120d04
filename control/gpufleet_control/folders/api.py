"""`project.folders`: planning, recording and pruning what folders declare."""

from collections.abc import Sequence

from gpufleet.errors import GpufleetError
from gpufleet.offers import APPROVED_OFFERS
from gpufleet.records.declaration import FolderId, Kind, declaration_key
from gpufleet.records.run import RunRecord
from gpufleet_control.api import Api, require, served
from gpufleet_control.changes import Change, Request
from gpufleet_control.folders import declarations
from gpufleet_control.folders.checkouts import Declared, FolderContents
from gpufleet_control.folders.pruning import Pruning, Removal
from gpufleet_control.infrastructure import fleets
from gpufleet_control.infrastructure.gateways import Gateways
from gpufleet_control.infrastructure.volumes import Volumes
from gpufleet_control.plans.planner import Planner
from gpufleet_control.reports import listings
from gpufleet_control.runs import services
from gpufleet_control.runs.submitting import stop_or_explain
from gpufleet_control.teams.permissions import require_fleet_rights
from gpufleet_providers.steps.services import find_run


class Folders(Api):
    @served("member")
    def plan(
        self,
        requests: Sequence[Request],
        folders: Sequence[FolderContents],
        *,
        prune: bool = False,
        delete_volumes: Sequence[str] = (),
        force: bool = False,
        max_offers: int = APPROVED_OFFERS,
    ) -> tuple[list[Change], list[Removal]]:
        """Plan as `Project.plan` does, but leave alone the folders' runs that have ended unchanged."""
        pruning = Pruning(self.context, folders if prune else (), delete_volumes)
        planner = Planner(self.context, force=force, max_offers=max_offers)
        planner.count_without(pruning.fleets, pruning.jobs)
        planner.unchanged = {} if force else declarations.unchanged_runs(self.context, folders)
        changes = planner.plan(requests)
        return changes, pruning.after(changes)

    @served("member")
    def declare(self, folder: FolderId, declared: Declared, run: RunRecord | None = None) -> None:
        """Record that a folder declares something which has just been applied. For a run, give its record."""
        self._require_rights(declared.kind, declared.name)
        if (declared.kind == "run") != (run is not None and run.name == declared.name and not run.stack):
            raise GpufleetError(f"That is not the run of {declared.key}.")
        declarations.declare(self.store, folder, declared, run)

    @served("member")
    def remove(self, removal: Removal) -> None:
        """Carry out a planned removal. Whatever has become busy since is refused."""
        if removal.kept:
            raise GpufleetError(f"{removal.name} is not to be removed. {removal.kept}")
        self._require_rights(removal.kind, removal.name)
        record = self.store.declarations.get(declaration_key(removal.kind, removal.name))
        if record is None or not declarations.exists(self.store, record):
            return
        ours = removal.folder in record.folders and not declarations.strangers(record, removal.folder)
        if record.uid != removal.uid or not ours:
            raise GpufleetError(
                f"{removal.name} has been applied again since the plan was made, so it stays."
            )
        self._delete(removal)
        declarations.disown(self.store, record.id, removal.folder)
        text = f"Pruned {removal.type} {removal.name}, which {removal.folder} no longer declares"
        self.store.events.record(f"{removal.kind}.pruned", removal.name, text)

    @served("member")
    def tidy(self, folder: FolderContents) -> None:
        """Forget what a folder no longer declares, if it has gone or is another folder's now."""
        for record in declarations.undeclared(self.store, folder):
            gone = not declarations.exists(self.store, record) and record.id not in folder.elsewhere
            if gone or declarations.strangers(record, folder.id):
                declarations.disown(self.store, record.id, folder.id)

    def _delete(self, removal: Removal) -> None:
        if removal.kind == "fleet":
            fleets.delete_fleet(self.context, removal.name)
        elif removal.kind == "volume":
            Volumes(self.context).delete(removal.name, removal.uid)
        elif removal.kind == "gateway":
            Gateways(self.context).delete(removal.name)
        elif run := find_run(self.store, removal.uid):
            # Looking puts a machine that has gone on record, where stopping would wait for it to answer.
            run = listings.current(self.context, run).run
            (services.stop if run.service else stop_or_explain)(self.context, run, abort=False)

    def _require_rights(self, kind: Kind, name: str) -> None:
        """Also to declare, or a member could have an admin's next prune delete for them."""
        if kind == "gateway":
            require(self.context, "admin", "A gateway")
        elif kind == "fleet":
            require_fleet_rights(self.context, name)
