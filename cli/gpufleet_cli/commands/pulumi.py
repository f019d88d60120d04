import os
import sys

import typer


def register(app: typer.Typer) -> None:
    app.command(
        epilog="Example: gpufleet pulumi up",
        add_help_option=False,
        context_settings={
            "allow_extra_args": True,
            "ignore_unknown_options": True,
            "allow_interspersed_args": False,
        },
    )(pulumi)


def pulumi(context: typer.Context) -> None:
    """Run the Pulumi CLI with this Python, and by default the project's state and passphrase."""
    from gpufleet.store.project import Home
    from gpufleet.store.servers import open_here
    from gpufleet_cli.terminal import say
    from gpufleet_control.stacks.engine import user_command

    program, environment = user_command(open_here(Home(), None), say)
    sys.stderr.flush()
    os.execve(program, ["pulumi", *context.args], environment)
