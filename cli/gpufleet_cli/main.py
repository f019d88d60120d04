"""The entry point: the list of commands, and what becomes of errors."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.errors import GpufleetError
from gpufleet.startup import collect_less

_MODULES = (
    "init", "apply", "delete", "validate", "offer", "runs", "attach", "cp", "fleet", "gateway", "volume",
    "preset", "secret", "project", "token", "cost", "metrics", "event", "ui", "reconcile", "teardown",
    "server", "user", "doctor", "schema", "completion", "pulumi",
)  # fmt: skip
_MODULE_OF = {
    **{name: name for name in _MODULES if name != "runs"},
    **dict.fromkeys(["ps", "logs", "stop"], "runs"),
    "preview": "apply",
    "exec": "attach",
}


def build_app(command: str | None = None) -> typer.Typer:
    """Given a command that we know, leave out the other modules, which take longer to set up than `ps` runs."""
    app = typer.Typer(
        help="Rent GPU machines, run containers on them, and give the machines back.",
        epilog="Example: gpufleet apply -f task.dstack.yml",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in [_MODULE_OF[command]] if command in _MODULE_OF else _MODULES:
        import_module(f"gpufleet_cli.commands.{name}").register(app)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("pulumi-gpufleet"))
        raise typer.Exit


def _options(
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    collect_less()
    arguments, debug = _without_debug(sys.argv[1:])
    try:
        build_app(arguments[0] if arguments else None)(arguments, prog_name="gpufleet")
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        if debug:
            raise
        from gpufleet_cli.terminal import fail

        fail(describe(error))
        sys.exit(1)


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        # Not through `Home`, as finding it may be what failed.
        home = os.path.abspath(os.path.expanduser(os.environ.get("GPUFLEET_HOME") or "~/.gpufleet"))
        advice = f" gpufleet must be able to write in {home}. GPUFLEET_HOME chooses another folder."
        in_home = Path(str(error.filename)).is_relative_to(home)
        return f"{error.filename}: {error.strerror}.{advice if in_home else ''}"
    if isinstance(error, GpufleetError | OSError):
        return str(error)
    return f"Unexpected {type(error).__name__}. Run again with --debug to see where."


def _without_debug(arguments: list[str]) -> tuple[list[str], bool]:
    """Accept --debug anywhere, except among the arguments that are passed on to a job or to Pulumi."""
    end = 0 if arguments[:1] == ["pulumi"] else arguments.index("--") if "--" in arguments else len(arguments)
    return [a for a in arguments[:end] if a != "--debug"] + arguments[end:], "--debug" in arguments[:end]
