"""Applying in one call, for scripts."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpufleet.errors import GpufleetError
from gpufleet.records.run import RunRecord
from gpufleet.spec.loading import Configuration, parse_configuration
from gpufleet.spec.model import Spec
from gpufleet_control.applying import Applier, Audience
from gpufleet_control.changes import Change, Request, RunChange
from gpufleet_control.inputs import Overrides, load, resolved
from gpufleet_control.plans.reviews import Review

if TYPE_CHECKING:
    from gpufleet_control.project import Project

Source = Configuration | Mapping[str, Any] | Path | str
"""A spec, a mapping with the YAML's keys, or the path of a file or folder."""


def requests_from(sources: Iterable[Source], folder: Path, overrides: Overrides) -> list[Request]:
    requests = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Path | str):
            requests += load([source], overrides)
            continue
        if not isinstance(source, Spec | Mapping):
            raise GpufleetError(
                f"Argument {number} is a {type(source).__name__}, not a spec, a mapping or a path. "
                "Spread a list with *."
            )
        try:
            spec = parse_configuration(source.to_stored() if isinstance(source, Spec) else source)
            requests.append(Request(resolved(spec, folder, overrides), folder.absolute()))
        except GpufleetError as error:
            raise GpufleetError(f"Configuration {number}: {error}") from error
    return requests


def refuse_unless_possible(changes: Sequence[Change], *, allow_downtime: bool) -> None:
    problems = [f"{change.name}: {change.problem}" for change in changes if change.problem]
    problems += [
        f"{change.name}: {change.service.downtime} Make room, or pass `allow_downtime=True`."
        for change in changes
        if isinstance(change, RunChange) and change.service and change.service.downtime and not allow_downtime
    ]
    if problems:
        raise GpufleetError("\n".join([*problems, "Nothing was changed."]))


def carry_out(project: "Project", changes: Sequence[Change]) -> list[RunRecord]:
    for change in changes:
        for warning in change.warnings:
            project.say(f"{change.name}: {warning}")
    applier = Applier(project, Review(project.name, changes), Audience())
    started = applier.carry_out()
    # `wait` tells the fate of the version that a service's own record names.
    return [run if run.service else now for run, now in zip(applier.submitted, started, strict=True)]
