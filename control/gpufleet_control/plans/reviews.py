"""All that applying some files and folders would do, on a project here or on a server."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError
from gpufleet.offers import APPROVED_OFFERS
from gpufleet_control.changes import Change, Request
from gpufleet_control.folders.checkouts import FolderContents
from gpufleet_control.folders.pruning import Removal
from gpufleet_control.plans.price_bounds import most_added
from gpufleet_control.reports.drift import Drift

if TYPE_CHECKING:
    from gpufleet_control.project import Project

_ROUNDING = 1e-9


@dataclass(frozen=True)
class PlanOptions:
    force: bool = False
    max_offers: int = APPROVED_OFFERS
    prune: bool = False
    delete_volumes: Sequence[str] = ()
    max_cost: float | None = None
    refresh: bool = False

    def __post_init__(self) -> None:
        if self.delete_volumes and not self.prune:
            raise GpufleetError("--delete-volume goes with --prune. Otherwise use `gpufleet volume delete`.")
        if self.max_cost is not None and not 0 <= self.max_cost < math.inf:
            raise GpufleetError("--max-cost takes dollars per hour, such as 0 or 12.50.")


@dataclass(frozen=True)
class Review:
    project: str
    changes: Sequence[Change]
    removals: Sequence[Removal] = ()
    folders: Sequence[FolderContents] = ()
    prunes: bool = False
    max_cost: float | None = None
    drift: Sequence[Drift] | None = None
    """None if it was not looked for."""
    warnings: list[str] = field(default_factory=list)

    @property
    def deletions(self) -> list[Removal]:
        return [removal for removal in self.removals if not removal.kept]

    @property
    def acts(self) -> bool:
        return bool(self.deletions) or any(change.action != "none" for change in self.changes)

    @property
    def price_change(self) -> float:
        """Dollars per hour, if the first offers are taken."""
        return sum(c.price_change for c in self.changes) + sum(r.price_change for r in self.removals)

    @property
    def most_added(self) -> float:
        return sum(map(most_added, self.changes))

    @property
    def too_dear(self) -> str | None:
        if self.max_cost is None or self.most_added <= self.max_cost + _ROUNDING:
            return None
        shares = [
            f"{change.name} {f'${most:.4g}/h' if most < math.inf else 'at a price that is not listed yet'}"
            for change in self.changes
            if (most := most_added(change))
        ]
        return (
            f"This plan may add more than the ${self.max_cost:g}/h of --max-cost: {', '.join(shares)}. "
            "Ask for less, or raise the limit."
        )

    @property
    def problems(self) -> list[str]:
        impossible = [f"{change.name}: {change.problem}" for change in self.changes if change.problem]
        return [*impossible, *filter(None, [self.too_dear])]


def make_review(
    project: "Project", requests: Sequence[Request], folders: Sequence[FolderContents], options: PlanOptions
) -> Review:
    """Changes nothing."""
    drift = project.drift() if options.refresh else None
    changes, removals = project.folders.plan(
        requests,
        folders,
        prune=options.prune,
        delete_volumes=options.delete_volumes,
        force=options.force,
        max_offers=options.max_offers,
    )
    nameless = [each.spec.type for each in requests if folders and each.spec.name is None]
    warnings = [
        f"A {kind} has no `name`, so each apply makes another, and none prunes it." for kind in nameless
    ]
    review = Review(
        project.name, changes, removals, folders, options.prune, options.max_cost, drift, warnings
    )
    if review.too_dear and options.max_offers > 1:
        # It may be only the offers to fall over to that are too dear.
        modest = make_review(project, requests, folders, replace(options, max_offers=1, refresh=False))
        return replace(modest, drift=drift)
    return review
