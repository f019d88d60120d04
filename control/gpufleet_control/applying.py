"""Carrying out a plan, for the CLI and for scripts. It calls only served methods, so it works on a server too."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError
from gpufleet.records.declaration import kind_of
from gpufleet.records.run import RunRecord
from gpufleet_control.changes import Change, FleetChange, GatewayChange, RunChange, VolumeChange
from gpufleet_control.folders.pruning import Removal
from gpufleet_control.plans.reviews import Review
from gpufleet_control.reports.gateway_listings import GatewayListing

if TYPE_CHECKING:
    from gpufleet_control.project import Project


class Audience:
    """Whoever hears how it goes. This one takes no notice."""

    def working(self, text: str) -> AbstractContextManager[None]:
        return nullcontext()

    def provided(self, change: FleetChange | VolumeChange) -> None:
        pass

    def opened(self, change: GatewayChange, gateway: GatewayListing) -> None:
        pass

    def skipped(self, change: RunChange) -> None:
        pass

    def pruned(self, removal: Removal, failure: GpufleetError | None) -> None:
        pass


class Applier:
    def __init__(self, project: "Project", review: Review, audience: Audience) -> None:
        self._project, self._review, self._audience = project, review, audience
        self.submitted: list[RunRecord] = []
        """The runs so far, as they were put on record. It holds after an interruption too."""
        self.pruned_all = True

    def carry_out(self) -> list[RunRecord]:
        """Return the submitted runs once each has started, waits or has failed."""
        review = self._review
        # Pruned runs make room for new ones. The rest goes last, when what used it has been replaced.
        self._prune([each for each in review.deletions if each.kind == "run"])
        for change in review.changes:
            if isinstance(change, RunChange):
                self._submit(change)
            else:
                self._provide(change)
        with self._audience.working("Starting"):
            started = self._project.start_all(self.submitted)
        self._prune([each for each in review.deletions if each.kind != "run"])
        for folder in review.folders if review.prunes else ():
            self._project.folders.tidy(folder)
        return started

    def _submit(self, change: RunChange) -> None:
        if change.over:
            self._audience.skipped(change)
            declare(self._project, self._review, change, change.run)
        else:
            self.submitted.append(self._project.submit(change, allow_downtime=True))
            declare(self._project, self._review, change, self.submitted[-1])

    def _provide(self, change: FleetChange | VolumeChange | GatewayChange) -> None:
        project, audience = self._project, self._audience
        try:
            with audience.working(f"Applying {change.spec.type} {change.name}"):
                if isinstance(change, FleetChange):
                    project.apply_fleet(change)
                elif isinstance(change, VolumeChange):
                    project.volumes.apply(change)
                else:
                    gateway = project.gateways.apply(change)
            if isinstance(change, GatewayChange):
                audience.opened(change, gateway)
            else:
                audience.provided(change)
        except (GpufleetError, KeyboardInterrupt):
            # What was half made may be billing, so a prune must know of it too.
            with suppress(GpufleetError):
                declare(self._project, self._review, change)
            raise
        declare(self._project, self._review, change)

    def _prune(self, removals: Sequence[Removal]) -> None:
        """One that will not go must not leave the rest billing."""
        for removal in removals:
            failure = None
            try:
                with self._audience.working(f"Pruning {removal.type} {removal.name}"):
                    self._project.folders.remove(removal)
            except GpufleetError as error:
                failure, self.pruned_all = error, False
            self._audience.pruned(removal, failure)


def declare(project: "Project", review: Review, change: Change, run: RunRecord | None = None) -> None:
    """Put a change that has been carried out down to the folders that it came from."""
    for folder in review.folders:
        for declared in folder.declared:
            if (declared.kind, declared.name) == (kind_of(change.spec.type), change.name):
                project.folders.declare(folder.id, declared, run)
