"""The conversation of `apply`: show the plan, ask, carry out, follow."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from gpufleet.errors import GpufleetError
from gpufleet.records.run import RunRecord
from gpufleet_cli import attaching, serving, terminal
from gpufleet_cli.commands.gateway import report
from gpufleet_cli.views.plans import plan_view, question
from gpufleet_cli.views.runs import ending
from gpufleet_control.applying import Applier, Audience
from gpufleet_control.changes import Change, FleetChange, GatewayChange, RunChange, VolumeChange
from gpufleet_control.folders.pruning import Removal
from gpufleet_control.plans.reviews import Review
from gpufleet_control.project import Project
from gpufleet_control.reports.gateway_listings import GatewayListing

_OUTCOMES = {"create": "created", "update": "updated", "none": "unchanged"}


@dataclass(frozen=True)
class Manner:
    """How to apply."""

    ask: bool
    detach: bool
    verbose: bool = False
    host: str | None = None
    wait: bool = False
    allow_downtime: bool = False


class _Narration(Audience):
    def working(self, text: str) -> AbstractContextManager[None]:
        return terminal.working(text)

    def provided(self, change: FleetChange | VolumeChange) -> None:
        adopts = isinstance(change, VolumeChange) and change.volume.adopted and change.action == "create"
        outcome = "adopted" if adopts else _OUTCOMES[change.action]
        terminal.tell(f"{change.spec.type.capitalize()} {change.name} is {outcome}.")

    def opened(self, change: GatewayChange, gateway: GatewayListing) -> None:
        report(gateway, _OUTCOMES[change.action])

    def skipped(self, change: RunChange) -> None:
        terminal.tell(f"{change.name} has run already. See `gpufleet logs {change.name}`, or pass --force.")

    def pruned(self, removal: Removal, failure: GpufleetError | None) -> None:
        if failure:
            terminal.fail(str(failure))
        else:
            terminal.tell(f"Pruned {removal.type} {removal.name}.")


def apply(project: Project, review: Review, manner: Manner) -> int:
    """Returns the command's exit code."""
    terminal.show(plan_view(review, verbose=manner.verbose), terminal.err)
    if not _go_ahead(project, review, manner):
        return 0
    applier = Applier(project, review, _Narration())
    try:
        started = applier.carry_out()
    except KeyboardInterrupt:
        _withdraw(project, review.changes, applier.submitted)
        return 0
    code = _see_through(project, review.changes, applier.submitted, started, manner)
    return code or int(not applier.pruned_all)


def _go_ahead(project: Project, review: Review, manner: Manner) -> bool:
    """Refuse what cannot be done, and ask about the rest."""
    changes = review.changes
    if review.problems:
        for change in changes:
            if isinstance(change, RunChange) and change.problem:
                project.submit(change)
        raise GpufleetError("\n".join(review.problems))
    if not manner.detach:
        attaching.check_before_starting(changes, manner.host)
    if not (manner.ask or manner.allow_downtime):
        serving.refuse_downtime(changes)
    return not (manner.ask and review.acts and terminal.declines(question(review)))


def _see_through(
    project: Project,
    changes: Sequence[Change],
    runs: list[RunRecord],
    started: list[RunRecord],
    manner: Manner,
) -> int:
    scheduled = any(isinstance(change, RunChange) and change.spec.schedule for change in changes)
    if len(runs) == 1 and not (manner.detach or scheduled):
        # A service's version may have been undone by now, and it is that version whose fate is told.
        return _follow(project, runs[0] if runs[0].service else started[0], ask=manner.ask, host=manner.host)
    pairs = zip(runs, started, strict=True)
    return max((_conclude(project, submitted, run, wait=manner.wait) for submitted, run in pairs), default=0)


def _conclude(project: Project, submitted: RunRecord, run: RunRecord, *, wait: bool) -> int:
    if run.service:
        return serving.conclude(project, submitted, run, wait=wait)
    if not wait or run.type != "task" or run.repetition.cron:
        return _report_start(run)
    with terminal.working(f"Waiting for {run.name}"):
        run = project.wait(run)
    (terminal.tell if run.status == "done" else terminal.fail)(ending(run))
    return 0 if run.status == "done" else run.outcome.exit_code or 1


def _follow(project: Project, run: RunRecord, *, ask: bool, host: str | None) -> int:
    try:
        if run.service:
            return serving.follow(project, run, ask=ask)
        return attaching.attach(project, run, ask=ask, host=host)
    except BrokenPipeError:
        # After `| head`, silence would suggest that the run ended with its reader.
        terminal.tell(f"The output was closed, which does not stop {run.name}. See `gpufleet ps`.")
        raise


def _report_start(run: RunRecord) -> int:
    if run.finished and not run.sent:
        terminal.fail(ending(run))
        return 1
    where = f"is waiting. {run.waiting.reason}" if run.waiting else f"is on {', '.join(run.hosts)}."
    terminal.tell(f"{run.name} {where} See `gpufleet logs {run.name}` and `gpufleet ps`.")
    return 0


def _withdraw(project: Project, changes: Sequence[Change], runs: Sequence[RunRecord]) -> None:
    terminal.err.print()
    actions = {change.run.id: change.action for change in changes if isinstance(change, RunChange)}
    for run in runs:
        if actions.get(run.id) == "update":
            terminal.tell(f"The update of {run.name} goes on. See `gpufleet ps -v`.")
        if actions.get(run.id) in ("none", "update"):
            continue
        run = project.refresh(run).run
        if not (run.finished or any(job.started_at for job in run.jobs)):
            run = project.stop(run, abort=True)
        terminal.tell(ending(run) if run.finished else f"{run.name} had started, and carries on.")
    billing = [instance.label for instance in project.billing()]
    terminal.tell("Interrupted." + (f" On record and billing: {', '.join(billing)}." if billing else ""))
