"""`cp`."""

from typing import Annotated

import typer
from typer import Argument, Option

from gpufleet_cli import options as o
from gpufleet_cli.session import opened


def register(app: typer.Typer) -> None:
    app.command(epilog="Example: gpufleet cp train:checkpoints .")(cp)


def cp(
    source: Annotated[str, Argument(help="RUN:PATH, RUN: for all its outputs, or a local path.")],
    target: Annotated[str, Argument(help="A local path, or RUN:PATH.")],
    job: Annotated[int, Option(min=0, help="The job's number.")] = 0,
    project: o.Project = None,
) -> None:
    """Copy files to or from a running job, or from a finished run's outputs."""
    from gpufleet_cli import terminal
    from gpufleet_control.runs.copying import copy

    with opened(project) as current:
        with terminal.working(f"Copying {source}"):
            copied = copy(current, source, target, job)
        for note in copied.notes:
            terminal.warn(note)
        terminal.tell(f"Copied {source} to {copied.place}")
