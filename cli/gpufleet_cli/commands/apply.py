"""`apply` and `preview`, which take the same options, so that one can stand in for the other."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperOption

from gpufleet.errors import GpufleetError
from gpufleet_cli import options as o
from gpufleet_cli.session import opened

_DETAILED = "--detailed-exitcode"


class _Apply(TyperCommand):
    unlisted: tuple[str, ...] = ("as_json", "form", "detailed_exitcode", "refresh")
    """The other command's options."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for parameter in self.params:
            if isinstance(parameter, TyperOption) and parameter.name in self.unlisted:
                parameter.hidden = True


class _Preview(_Apply):
    unlisted = ("yes", "detach", "wait", "allow_downtime", "host")

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A mistyped option exits with 2, which a pipeline must not take for "there are changes"."""
        detailed = _DETAILED in args
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if detailed and getattr(error, "exit_code", None) == 2:
                error.exit_code = 1  # type: ignore[attr-defined]
            raise


def register(app: typer.Typer) -> None:
    app.command(
        "apply",
        cls=_Apply,
        short_help="Create or update fleets, and start runs.",
        help="Show the plan and its price, ask, and carry it out. One run is followed to its end, and its exit "
        "code becomes this command's.",
        epilog="Example: gpufleet apply -f train.dstack.yml -e HF_TOKEN --gpu MI300X:2 -- --epochs 3",
    )(_apply_or_preview)
    app.command(
        "preview",
        cls=_Preview,
        short_help="Show what apply would do, and its price.",
        help="Show what apply would do, and its price. Nothing is changed. Exits with 1 if it could not be done.",
        epilog="Example: gpufleet preview -f infra --prune --format markdown",
    )(_apply_or_preview)


def _apply_or_preview(
    context: typer.Context,
    args: o.Args = None,
    files: o.Files = None,
    yes: o.Yes = False,
    detach: Annotated[bool, Option("-d", "--detach", help="Return once the run has started.")] = False,
    wait: Annotated[
        bool,
        Option("--wait", help="With -d: return once a service is ready or has failed, or a task has ended."),
    ] = False,
    allow_downtime: Annotated[
        bool,
        Option("--allow-downtime", help="With -y: let an update stop a replica before its successor starts."),
    ] = False,
    force: o.Force = False,
    verbose: o.Verbose = False,
    as_json: Annotated[bool, Option("--json", help="Print the plan as JSON.")] = False,
    form: Annotated[
        o.PlanFormat, Option("--format", help="`markdown` is for a pull request.")
    ] = o.PlanFormat.PLAIN,
    detailed_exitcode: Annotated[
        bool,
        Option(_DETAILED, help="Exit with 0 for no change, 2 for changes or drift, 1 for errors."),
    ] = False,
    refresh: Annotated[
        bool, Option("--refresh", help="Show where clouds and hosts differ from the records.")
    ] = False,
    prune: o.Prune = False,
    delete_volumes: o.DeleteVolumes = None,
    folder_id: o.FolderId = None,
    max_cost: o.MaxCost = None,
    name: o.Name = None,
    env: o.Env = None,
    repo: o.Repo = None,
    repo_branch: o.RepoBranch = None,
    repo_hash: o.RepoHash = None,
    no_repo: o.NoRepo = False,
    cpu: o.Cpu = None,
    gpu: o.Gpu = None,
    memory: o.Memory = None,
    disk: o.Disk = None,
    ports: o.Ports = None,
    host: o.Host = None,
    profile: o.Profile = None,
    no_profile: o.NoProfile = False,
    backends: o.Backends = None,
    regions: o.Regions = None,
    instance_types: o.InstanceTypes = None,
    fleets: o.Fleets = None,
    max_price: o.MaxPrice = None,
    max_duration: o.MaxDuration = None,
    reuse: o.Reuse = False,
    idle_duration: o.IdleDuration = None,
    dont_destroy: o.DontDestroy = False,
    spot: o.Spot = None,
    spot_auto: o.SpotAuto = False,
    spot_policy: o.SpotPolicy = None,
    retry: o.Retry = None,
    retry_duration: o.RetryDuration = None,
    max_offers: o.MaxOffers = 3,
    project: o.Project = None,
    full_offers: Annotated[bool, Option("--full-offers", "--unallocated", hidden=True)] = False,
) -> None:
    from gpufleet.spec.loading import load_configurations
    from gpufleet_cli import applying, previewing, terminal
    from gpufleet_control.folders.checkouts import read_folders
    from gpufleet_control.inputs import requests_for
    from gpufleet_control.plans.reviews import PlanOptions, make_review

    only_looks = context.info_name == "preview"
    _refuse_contradictions(context.params, only_looks=only_looks)
    options = PlanOptions(force, max_offers, prune, delete_volumes or (), max_cost, refresh)
    overrides = o.overrides_from(context.params)
    loaded = load_configurations(files or ()) if files or not refresh else []
    if any(entry.spec.type == "preset" for entry in loaded):
        from gpufleet_cli.tuning import tune

        raise typer.Exit(tune(loaded, overrides, context.params, previewing=only_looks))
    requests = requests_for(loaded, overrides)
    # Under another name, a folder's configuration is not what the folder declares.
    folders = read_folders(files if files and not name else (), requests, given_id=folder_id, pruning=prune)
    with opened(project, read_only=only_looks) as current:
        if not only_looks:
            current.recover()
        with terminal.working("Planning"):
            review = make_review(current, requests, folders, options)
        if only_looks:
            form = o.PlanFormat.JSON if as_json else form
            raise typer.Exit(
                previewing.preview(review, form, verbose=verbose, detailed_exitcode=detailed_exitcode)
            )
        manner = applying.Manner(not yes, detach or wait, verbose, host, wait, allow_downtime)
        raise typer.Exit(applying.apply(current, review, manner))


def _refuse_contradictions(given: Mapping[str, Any], *, only_looks: bool) -> None:
    if given["as_json"] and given["form"] == o.PlanFormat.MARKDOWN:
        raise GpufleetError("--json and --format markdown contradict each other.")
    if given["prune"] and given["name"]:
        raise GpufleetError(
            "--prune goes by the names in the folder's files, so it cannot be used with --name."
        )
    if only_looks:
        return
    if given["as_json"]:
        raise GpufleetError("--json is for `gpufleet preview`. Use `gpufleet ps --json` for a run's outcome.")
    if given["refresh"] or given["detailed_exitcode"] or given["form"] != o.PlanFormat.PLAIN:
        raise GpufleetError(f"--format, --refresh and {_DETAILED} are for `gpufleet preview`.")
    if not given["yes"] and any(str(path) == "-" for path in given["files"] or ()):
        raise GpufleetError("Reading the configuration from standard input leaves no way to ask. Pass -y.")
