"""`attach`, `exec` and `ssh-config`."""

import os
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from gpufleet.errors import GpufleetError
from gpufleet_cli import options as o
from gpufleet_cli.session import opened

Job = Annotated[int, Option(min=0, metavar="N", help="The job's number.")]


def register(app: typer.Typer) -> None:
    app.command(epilog="Example: gpufleet attach train --logs -p 6006")(attach)
    app.command("exec", epilog="Example: gpufleet exec train -- amd-smi monitor")(execute)
    app.command("ssh-config", epilog="Example: gpufleet ssh-config --install")(ssh_config)


def attach(
    name: o.RunName,
    logs: Annotated[bool, Option("--logs", help="Print the job's output too.")] = False,
    ports: Annotated[
        o.Texts, Option("-p", "--port", metavar="MAPPING", help="Such as 8080 or 3000:8080. Repeats.")
    ] = None,
    host: o.Host = None,
    since: Annotated[
        str | None, Option(metavar="WHEN", help="Print the output since a duration like 30m, or a time.")
    ] = None,
    replica: o.Replica = None,
    job: Job = 0,
    ssh_identity: Annotated[str | None, Option(hidden=True)] = None,
    project: o.Project = None,
) -> None:
    """Forward a run's ports and show its links, until it ends."""
    from gpufleet_cli import attaching, terminal

    start = o.parse_since(since) if since else None
    logs = logs or start is not None
    if ssh_identity:
        terminal.warn("--ssh-identity has no effect: jobs are entered with the project's own key.")
    with opened(project) as current:
        run = current.refresh(current.replica(name, replica)).run
        run.check_job(job)
        if run.finished and not logs:
            raise GpufleetError(f"{name} has ended. `gpufleet logs {name}` prints its output.")
        if not logs:
            terminal.say(f"Attaching to {name}. --logs also prints its output.")
        # Unlike apply, this may take a while before anything else would restart the watcher.
        for notice in current.catch_up():
            terminal.warn(notice)
        code = attaching.attach(
            current, run, ask=sys.stdin.isatty(), ports=ports or (), host=host, job=job, logs=logs, since=start,
            offer_stop=False,
        )  # fmt: skip
    raise typer.Exit(code)


def execute(
    name: o.RunName,
    command: Annotated[o.Texts, Argument(metavar="[-- COMMAND...]", help="Default: a shell.")] = None,
    replica: o.Replica = None,
    job: Job = 0,
    project: o.Project = None,
) -> None:
    """Run a command inside a job, and exit with its code."""

    with opened(project) as current:
        run = current.replica(name, replica)
        run.check_job(job)
        terminal = os.isatty(0) and os.isatty(1)
        ssh = current.doors.command(run, job, command or (), terminal=terminal)
    try:
        os.execvpe(ssh[0], ssh, {**os.environ, "SHELL": "/bin/sh"})
    except FileNotFoundError:
        raise GpufleetError("ssh is not on PATH. Install OpenSSH.") from None


def ssh_config(
    install: Annotated[bool, Option("--install", help="Add the line to the top of ~/.ssh/config.")] = False,
) -> None:
    """Print the line that lets ssh and editors find runs by name."""
    from gpufleet.store.project import Home
    from gpufleet_cli import terminal
    from gpufleet_control.access.aliases import sync_aliases
    from gpufleet_control.access.user_config import UserConfig

    home = Home()
    config = UserConfig(home)
    sync_aliases(home)
    if not install:
        print(config.line)
    if config.installed:
        terminal.tell(f"{config.path} has the line already.")
    elif install:
        config.install()
        terminal.tell(f"Added to the top of {config.path}:\n  {config.line}")
    else:
        terminal.tell(f"It belongs at the top of {config.path}. --install puts it there.")
