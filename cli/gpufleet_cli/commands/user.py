"""`user` and its subcommands."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gpufleet.errors import GpufleetError
from gpufleet_cli import options as o
from gpufleet_cli.session import opened, project_option

if TYPE_CHECKING:
    from gpufleet_control.project import Project
    from gpufleet_control.teams.users import NewToken, TokenListing


class Role(StrEnum):
    ADMIN = "admin"
    MEMBER = "member"
    VIEWER = "viewer"


UserName = Annotated[str, Argument(metavar="NAME", show_default=False)]
Expires = Annotated[
    str | None, Option(metavar="DURATION", help="The token's life, such as 30d. Default: no end.")
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Choose who may use a project through its server.", epilog="Example: gpufleet user add ci"
    )
    group.callback(invoke_without_command=True)(list_users)
    group.command("list", epilog="Example: gpufleet user list --json")(list_users)
    group.command(epilog="Example: gpufleet user add grafana --role viewer")(add)
    group.command("set-role", epilog="Example: gpufleet user set-role ci admin")(set_role)
    group.command(epilog="Example: gpufleet user token ci --expires 30d")(token)
    group.command(epilog="Example: gpufleet user revoke ci 3f9a01c2")(revoke)
    group.command(epilog="Example: gpufleet user delete ci")(delete)
    app.add_typer(group, name="user")


def list_users(context: typer.Context, as_json: o.Json = False, project: o.Project = None) -> None:
    """List the project's users, their roles and the ids of their tokens."""
    if context.invoked_subcommand:
        return
    from gpufleet_cli import terminal

    with opened(project_option(context, project), read_only=True) as current:
        users, me = current.users.all(), current.users.me()
    if as_json:
        terminal.print_json(
            {"users": [asdict(user) for user in users], "you": {"name": me.name, "role": me.role}}
        )
        return
    rows = [[user.name, user.role, ", ".join(map(_token_text, user.tokens))] for user in users]
    empty = "No users yet. Add one with `gpufleet user add NAME`."
    terminal.show(terminal.table(["NAME", "ROLE", "TOKENS"], rows) if rows else empty)
    terminal.say(f"You are {me.name}, with the role {me.role}.")


def add(
    context: typer.Context,
    name: UserName,
    role: Annotated[Role, Option(help="What they may do.")] = Role.MEMBER,
    expires: Expires = None,
    project: o.Project = None,
) -> None:
    """Add a user, and print their token."""
    with opened(project_option(context, project), read_only=True) as current:
        _hand_over(current, name, current.users.add(name, role.value, _expiry(expires)))


def set_role(context: typer.Context, name: UserName, role: Role, project: o.Project = None) -> None:
    """Change what a user may do."""
    from gpufleet_cli import terminal

    with opened(project_option(context, project), read_only=True) as current:
        current.users.set_role(name, role.value)
    terminal.tell(f"{name} now has the role {role.value}.")


def token(context: typer.Context, name: UserName, expires: Expires = None, project: o.Project = None) -> None:
    """Print a new token for a user. Their others stay valid."""
    with opened(project_option(context, project), read_only=True) as current:
        _hand_over(current, name, current.users.new_token(name, _expiry(expires)))


def revoke(
    context: typer.Context,
    name: UserName,
    token_id: Annotated[str | None, Argument(metavar="[ID]", help="Default: all their tokens.")] = None,
    project: o.Project = None,
) -> None:
    """Revoke a user's tokens, at once. Their open sessions end too."""
    from gpufleet_cli import terminal

    with opened(project_option(context, project), read_only=True) as current:
        current.users.revoke(name, token_id)
    terminal.tell(f"Revoked {f'the token {token_id}' if token_id else 'all tokens'} of {name}.")


def delete(context: typer.Context, name: UserName, yes: o.Yes = False, project: o.Project = None) -> None:
    """Delete a user and their tokens. Their runs carry on."""
    from gpufleet_cli import terminal

    with opened(project_option(context, project), read_only=True) as current:
        if yes or terminal.confirm(f"Delete user {name}?"):
            current.users.delete(name)
            terminal.tell(f"Deleted user {name}.")


def _hand_over(project: "Project", name: str, made: "NewToken") -> None:
    from gpufleet_cli import terminal

    print(made.token, flush=True)
    terminal.tell(
        f"That is the token {made.id} of {name}, and it is not shown again. They use it with:\n"
        f"  gpufleet project add --name {project.name} --url {project.url or 'URL'} --token TOKEN"
    )


def _token_text(token: "TokenListing") -> str:
    until = f" until {token.expires_at.astimezone():%Y-%m-%d %H:%M}" if token.expires_at else ""
    return f"{token.id} (from {token.created_at.astimezone():%Y-%m-%d}{until})"


def _expiry(duration: str | None) -> datetime | None:
    from gpufleet.spec.values import parse_duration

    try:
        return None if duration is None else datetime.now(UTC) + timedelta(seconds=parse_duration(duration))
    except (ValueError, OverflowError):
        raise GpufleetError(f"--expires takes a duration like 12h or 30d, not {duration!r}.") from None
