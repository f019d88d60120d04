"""`ps`, `logs` and `stop`."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gpufleet_cli import options as o
from gpufleet_cli.session import opened

if TYPE_CHECKING:
    from gpufleet_control.project import Project
    from gpufleet_control.reports.listings import RunListing


def register(app: typer.Typer) -> None:
    app.command(epilog="Example: gpufleet ps -av")(ps)
    app.command(epilog="Example: gpufleet logs train --since 10m")(logs)
    app.command(epilog="Example: gpufleet stop train")(stop)


def ps(
    everything: Annotated[bool, Option("-a", "--all", help="Show finished runs too.")] = False,
    last: Annotated[
        int | None, Option("-n", "--last", min=1, help="Show only the latest N, finished or not.")
    ] = None,
    verbose: Annotated[
        bool, Option("-v", "--verbose", help="Also show probes, and why each run ended.")
    ] = False,
    watch: o.Watch = False,
    as_json: o.Json = False,
    output_format: o.OutputFormat = o.Format.PLAIN,
    project: o.Project = None,
) -> None:
    """List the runs under way, and the last one that ended."""
    from gpufleet_cli import terminal
    from gpufleet_cli.views.runs import run_json, runs_view

    with opened(project) as current:

        def listed() -> list["RunListing"]:
            return current.runs(finished=last or (None if everything else 1))[:last]

        as_json = terminal.wants_json(as_json, output_format)
        view = partial(runs_view, verbose=verbose)
        terminal.listing("runs", listed, run_json, view, as_json=as_json, live=watch)


def logs(
    name: o.RunName,
    diagnose: Annotated[
        bool, Option("-d", "--diagnose", help="Show the run's story instead: rental, SSH, pull, exit.")
    ] = False,
    follow: Annotated[bool, Option("-f", "--follow", help="Go on until the run has ended.")] = False,
    since: Annotated[
        str | None, Option(metavar="WHEN", help="A duration like 30m, or an RFC 3339 time.")
    ] = None,
    replica: o.Replica = None,
    job: Annotated[int, Option(min=0, help="The job's number.")] = 0,
    project: o.Project = None,
) -> None:
    """Print what a run has printed, also after its machine is gone."""
    from gpufleet_cli import terminal
    from gpufleet_cli.views.runs import story_lines

    start = o.parse_since(since) if since else None
    with opened(project) as current:
        whole = replica is None and (diagnose or follow)
        run = current.run(name) if whole else current.replica(name, replica)
        if diagnose:
            listing = current.refresh(run)
            for line in story_lines(listing, current.story(listing.run), start):
                terminal.out.print(terminal.plain(line), soft_wrap=True)
            return
        for chunk in current.logs(run, job, follow=follow, since=start):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        if (
            run.finished
            and not run.service
            and not any(each.started_at for each in (*run.jobs, *run.earlier_jobs))
        ):
            terminal.tell(f"{name} never started. `gpufleet logs -d {name}` tells why.")


def stop(
    name: o.RunName,
    abort: Annotated[bool, Option("-x", "--abort", help="Kill it at once, with no grace.")] = False,
    discard_outputs: Annotated[
        bool,
        Option(
            "--discard-outputs", help="Give up outputs that are still on its host, so that the host can go."
        ),
    ] = False,
    yes: o.Yes = False,
    project: o.Project = None,
) -> None:
    """End a run. Its log is kept."""
    with opened(project) as current:
        stop_run(current, name, abort=abort, ask=not yes, discard_outputs=discard_outputs)


def stop_run(project: "Project", name: str, *, abort: bool, ask: bool, discard_outputs: bool = False) -> None:
    from gpufleet_cli import terminal
    from gpufleet_cli.views.runs import ending

    run = project.refresh(project.run(name)).run
    question = f"{'Abort' if abort else 'Stop'} {name}{' and discard its outputs' * discard_outputs}?"
    if run.finished and not discard_outputs:
        if run.service and not run.stack and not project.latest(run).finished:
            project.stop(run)  # Its end is not on record yet, so the proxy still has it.
        terminal.tell(f"Nothing to stop. {ending(run)}")
    elif not ask or terminal.confirm(question):
        with terminal.working(f"Stopping {name}"):
            run = project.stop(run, abort=abort, discard_outputs=discard_outputs)
        terminal.tell(ending(run))
