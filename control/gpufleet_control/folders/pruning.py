"""What a prune would remove, and what it must leave. Nothing here changes anything."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from gpufleet.errors import GpufleetError
from gpufleet.planning.volumes import users
from gpufleet.records.declaration import DeclarationRecord, FolderId, Kind
from gpufleet.records.gateway import gateway_fleet
from gpufleet.records.run import RunRecord
from gpufleet.records.service import ServiceRecord
from gpufleet_control.changes import Change, RunChange
from gpufleet_control.folders.checkouts import FolderContents
from gpufleet_control.folders.declarations import exists, strangers, undeclared
from gpufleet_control.reports.listings import runs_now
from gpufleet_providers.steps.context import Context

_ORDER = ("run", "gateway", "volume", "fleet")
"""Whatever uses something goes before it."""


@dataclass(frozen=True)
class Removal:
    kind: Kind
    name: str
    uid: str
    folder: FolderId
    type: str
    """As in its configuration."""
    effect: str
    saving: float = 0.0
    """Dollars per hour."""
    kept: str | None = None
    """Why it stays, though its folder no longer declares it."""

    @property
    def action(self) -> str:
        return "keep" if self.kept else "delete"

    @property
    def price_change(self) -> float:
        return 0.0 if self.kept else 0.0 - self.saving


class Pruning:
    def __init__(self, context: Context, folders: Sequence[FolderContents], volumes: Collection[str]) -> None:
        """`volumes` are those whose data the user has agreed to lose."""
        self._store, self._consent = context.store, volumes
        dropped = {r.id: (folder, r) for folder in folders for r in self._dropped_by(folder)}
        live = runs_now(context, self._store.runs.live.all()) if dropped else []
        self._runs = [run for run in live if not run.finished]
        self._services = [service for service in self._store.services.all() if not service.ending]
        found = filter(None, (self._removal(folder, record) for folder, record in dropped.values()))
        self._removals = sorted(found, key=lambda each: (_ORDER.index(each.kind), each.name))
        self._stopped = {each.uid for each in self._removals if each.kind == "run" and not each.kept}
        self.fleets = frozenset(
            each.name for each in self._removals if each.kind == "fleet" and not each.kept
        )
        """Those that new runs must stay off."""
        self.jobs = frozenset(job.id for run in self._runs if self._stops(run) for job in run.jobs)
        """Those whose places new runs may have."""

    def after(self, changes: Sequence[Change]) -> list[Removal]:
        """Return the removals, keeping whatever will still be in use once these changes are made."""
        planned = [change for change in changes if isinstance(change, RunChange) and change.action != "none"]
        replaced = {change.replaces.id for change in planned if change.replaces}
        runs = [run for run in self._runs if not (self._stops(run) or run.id in replaced)]
        runs += [change.run for change in planned if not change.run.service]
        services = {service.id: service for service in self._services if service.id not in self._stopped}
        services |= {change.service.record.id: change.service.record for change in planned if change.service}
        removals = []
        for removal in self._removals:
            if not removal.kept and (names := self._users(removal, runs, [*services.values()])):
                why = f"It is in use by {', '.join(dict.fromkeys(names))}. A later --prune removes it."
                removal = replace(removal, kept=why)
            elif not removal.kept and self._lacks_consent(removal):
                why = f"It holds data. To delete that for good, pass --delete-volume {removal.name}."
                removal = replace(removal, kept=why)
            removals.append(removal)
        return removals

    def _dropped_by(self, folder: FolderContents) -> list[DeclarationRecord]:
        records = undeclared(self._store, folder)
        known = (self._store.declarations.get(declared.key) for declared in folder.declared)
        if records and folder.named_by_user and not any(r and folder.id in r.folders for r in known):
            raise GpufleetError(
                f"This folder declares nothing of what {folder.id} did, so it may be the wrong one, and nothing "
                "was pruned. If it is the right one, apply it once without --prune."
            )
        return records

    def _removal(self, folder: FolderContents, record: DeclarationRecord) -> Removal | None:
        if not exists(self._store, record):
            return None
        removal = Removal(record.kind, record.name, record.uid, folder.id, record.kind, "")
        if place := folder.elsewhere.get(record.id):
            removal = replace(removal, kept=f"It is declared in {place}.")
        elif others := strangers(record, folder.id):
            removal = replace(removal, kept=f"It is declared by {others[0]}.")
        return self._described(removal)

    def _described(self, removal: Removal) -> Removal | None:
        if removal.kind == "run":
            types = {run.id: run.type for run in self._runs} | {each.id: "service" for each in self._services}
            effect = "It is stopped. Its log is kept, and its machines go once they have been idle."
            return replace(removal, type=types[removal.uid], effect=effect) if removal.uid in types else None
        if removal.kind == "volume" and (volume := self._store.volumes.live.get(removal.name)):
            if volume.adopted:
                return replace(removal, effect="It was adopted, so it is only forgotten.")
            return replace(removal, effect=f"{volume.label} is deleted with its data.", saving=volume.price)
        fleet = gateway_fleet(removal.name) if removal.kind == "gateway" else removal.name
        instances = self._store.instances.of_fleet(fleet)
        effects = [f"{i.label} is {'deleted' if i.rental else 'no longer used'}." for i in instances]
        saving = sum(instance.price for instance in instances)
        return replace(removal, effect=" ".join(effects) or "It has no machine.", saving=saving)

    def _users(self, removal: Removal, runs: list[RunRecord], services: list[ServiceRecord]) -> list[str]:
        if removal.kind == "volume":
            return users(removal.name, runs, services)
        if removal.kind == "gateway":
            return [service.name for service in services if service.publication.gateway == removal.name]
        if removal.kind == "run":
            return []
        hosts = {instance.id for instance in self._store.instances.of_fleet(removal.name)}
        working = [run.name for run in runs if any(job.instance_id in hosts for job in run.jobs)]
        # What waits, or has scaled to zero, would be left with nowhere to start.
        needs = [(run.name, run.fleets) for run in runs] + [(s.name, s.version.fleets) for s in services]
        return working + [
            name for name, fleets in needs if removal.name in fleets and self.fleets >= {*fleets}
        ]

    def _lacks_consent(self, removal: Removal) -> bool:
        volume = self._store.volumes.live.get(removal.name) if removal.kind == "volume" else None
        return volume is not None and not volume.adopted and volume.name not in self._consent

    def _stops(self, run: RunRecord) -> bool:
        return run.public_id in self._stopped
