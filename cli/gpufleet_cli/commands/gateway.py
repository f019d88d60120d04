"""`gateway`, and its `get`, `update` and `delete`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gpufleet.errors import GpufleetError
from gpufleet_cli import options as o
from gpufleet_cli.session import opened, project_option

if TYPE_CHECKING:
    from gpufleet_control.project import Project
    from gpufleet_control.reports.gateway_listings import GatewayListing

GatewayName = Annotated[str, Argument(metavar="NAME", show_default=False)]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="List, change and delete gateways.", epilog="Example: gpufleet gateway -v")
    group.callback(invoke_without_command=True)(list_gateways)
    group.command("list", epilog="Example: gpufleet gateway list --json")(list_gateways)
    group.command(epilog="Example: gpufleet gateway get public --json")(get)
    group.command(epilog="Example: gpufleet gateway update public --domain ml.example.com")(update)
    group.command(epilog="Example: gpufleet gateway delete public")(delete)
    app.add_typer(group, name="gateway")


def list_gateways(
    context: typer.Context,
    verbose: o.Verbose = False,
    watch: o.Watch = False,
    as_json: o.Json = False,
    output_format: o.OutputFormat = o.Format.PLAIN,
    project: o.Project = None,
) -> None:
    """List gateways, with their domains and prices."""
    if context.invoked_subcommand:
        return
    from gpufleet_cli import terminal
    from gpufleet_cli.views.gateways import gateway_json, gateways_view

    with opened(project_option(context, project)) as current:
        as_json = terminal.wants_json(as_json, output_format)
        view = partial(gateways_view, verbose=verbose)
        terminal.listing("gateways", current.gateways.all, gateway_json, view, as_json=as_json, live=watch)


def get(
    context: typer.Context,
    name: GatewayName,
    as_json: o.Json = False,
    root: Annotated[
        bool,
        Option("--root-certificate", help="Print the root by which clients trust an `internal` certificate."),
    ] = False,
    project: o.Project = None,
) -> None:
    """Show one gateway, with its DNS record and its latest errors."""
    from gpufleet_cli import terminal
    from gpufleet_cli.views.gateways import gateway_json, gateways_view

    with opened(project_option(context, project)) as current:
        if root:
            print(current.gateways.root_certificate(name), end="")
        elif as_json:
            terminal.print_json(gateway_json(current.gateways.get(name)))
        else:
            terminal.show(gateways_view([current.gateways.get(name)], verbose=True))


def update(
    context: typer.Context,
    name: GatewayName,
    set_default: Annotated[
        bool, Option("--set-default", help="Use it for services that name no gateway.")
    ] = False,
    domain: Annotated[
        str | None, Option("--domain", metavar="DOMAIN", help="Move its services to this domain.")
    ] = None,
    project: o.Project = None,
) -> None:
    """Change a gateway's domain, or make it the default."""
    if domain is None and not set_default:
        raise GpufleetError("Say what to change: --domain DOMAIN, or --set-default.")
    with opened(project_option(context, project)) as current:
        report(current.gateways.update(name, domain=domain, set_default=set_default), "updated")


def delete(context: typer.Context, name: GatewayName, yes: o.Yes = False, project: o.Project = None) -> None:
    """Delete a gateway, and its rented machine."""
    with opened(project_option(context, project)) as current:
        delete_gateway(current, name, ask=not yes)


def report(listing: "GatewayListing", outcome: str) -> None:
    from gpufleet_cli import terminal
    from gpufleet_cli.views.gateways import next_steps

    terminal.tell(f"Gateway {listing.gateway.id} is {outcome}.")
    for line in next_steps(listing.gateway):
        terminal.tell(line)
    for problem in listing.problems:
        terminal.warn(problem)


def delete_gateway(project: "Project", name: str, *, ask: bool) -> None:
    from gpufleet_cli import terminal
    from gpufleet_cli.views.fleets import deletion_lines

    listing = project.gateways.get(name)
    rented = [listing.instance] if listing.instance and listing.instance.rental else []
    # One that has services is refused below, with nothing to agree to.
    if not listing.services:
        for line in deletion_lines(rented):
            terminal.tell(line)
        if ask and terminal.declines(f"Delete gateway {name}?"):
            return
    with terminal.working(f"Deleting gateway {name}"):
        project.gateways.delete(name)
    terminal.tell(f"Deleted gateway {name}.")
    if rented and listing.gateway.domain:
        terminal.tell(
            f"Remove the DNS record *.{listing.gateway.domain}: its address will go to someone else."
        )
