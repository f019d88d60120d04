"""Options that several commands share. Their names are dstack's."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gpufleet.errors import GpufleetError

if TYPE_CHECKING:
    from gpufleet_control.inputs import Overrides

JSON_FORMAT = "json"


class Format(StrEnum):
    PLAIN = "plain"
    JSON = JSON_FORMAT


class PlanFormat(StrEnum):
    PLAIN = "plain"
    JSON = JSON_FORMAT
    MARKDOWN = "markdown"


Texts = list[str] | None

Project = Annotated[str | None, Option("--project", metavar="NAME", help="The project, if not the default.")]
Yes = Annotated[bool, Option("-y", "--yes", help="Do not ask.")]
Verbose = Annotated[bool, Option("-v", "--verbose", help="Show more.")]
Watch = Annotated[bool, Option("-w", "--watch", help="Keep the listing up to date.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
OutputFormat = Annotated[Format, Option("--format", help="`json` is the same as --json.")]
Files = Annotated[
    list[Path] | None,
    Option("-f", "--file", metavar="PATH", help="A file, a folder or -. Repeats. Default: .dstack.yml."),
]
Replica = Annotated[
    int | None,
    Option(min=0, metavar="N", help="A service's replica, as `ps -v` numbers it. Default: a ready one."),
]
RunName = Annotated[str, Argument(metavar="RUN", show_default=False)]

Name = Annotated[
    str | None, Option("-n", "--name", metavar="NAME", help="Use this name instead of the file's.")
]
Env = Annotated[Texts, Option("-e", "--env", metavar="NAME[=VALUE]", help="Set a variable, or pass it on.")]
Args = Annotated[Texts, Argument(metavar="[-- ARGS...]", help="What ${{ run.args }} stands for.")]
Force = Annotated[bool, Option("--force", help="Apply even though nothing has changed.")]
Prune = Annotated[bool, Option("--prune", help="Remove what the folder no longer declares.")]
DeleteVolumes = Annotated[
    Texts, Option("--delete-volume", metavar="NAME", help="Let --prune delete this volume's data. Repeats.")
]
FolderId = Annotated[
    str | None,
    Option(
        "--folder-id", metavar="NAME", help="Know the folder by this, not by its place in its Git repository."
    ),
]
MaxCost = Annotated[
    float | None,
    Option("--max-cost", metavar="DOLLARS", help="Refuse a plan that may add more than this per hour."),
]
MaxOffers = Annotated[int, Option("--max-offers", min=1, help="How many offers to show and fall over to.")]
Ports = Annotated[
    Texts, Option("-p", "--port", metavar="MAPPING", help="Forward a port, as LOCAL:JOB. Repeats.")
]
Host = Annotated[
    str | None, Option("--host", metavar="ADDRESS", help="Where ports listen, if not on localhost.")
]

Repo = Annotated[
    str | None, Option("-P", "--repo", metavar="PATH|URL", help="Send this folder or repository.")
]
RepoBranch = Annotated[str | None, Option("--repo-branch", metavar="NAME", help="The repository's branch.")]
RepoHash = Annotated[str | None, Option("--repo-hash", metavar="HASH", help="The repository's commit.")]
NoRepo = Annotated[bool, Option("--no-repo", help="Leave out the file's `repos`.")]

Cpu = Annotated[str | None, Option("--cpu", metavar="SPEC", help="Such as 8.. or arm:4.")]
Gpu = Annotated[str | None, Option("--gpu", metavar="SPEC", help="Such as MI300X:2 or 24GB..")]
Memory = Annotated[str | None, Option("--memory", metavar="RANGE", help="Such as 64GB..")]
Disk = Annotated[str | None, Option("--disk", metavar="RANGE", help="Such as 500GB..")]

Profile = Annotated[str | None, Option("--profile", metavar="NAME", help="A profile from profiles.yml.")]
NoProfile = Annotated[bool, Option("--no-profile", help="Skip the default profile.")]
Backends = Annotated[Texts, Option("-b", "--backend", metavar="NAME", help="Only this backend. Repeats.")]
Regions = Annotated[Texts, Option("-r", "--region", metavar="NAME", help="Only this region. Repeats.")]
InstanceTypes = Annotated[Texts, Option("--instance-type", metavar="NAME", help="Only this type. Repeats.")]
Fleets = Annotated[Texts, Option("--fleet", metavar="NAME", help="Only this fleet. Repeats.")]
MaxPrice = Annotated[str | None, Option("--max-price", metavar="DOLLARS", help="Per instance-hour.")]
MaxDuration = Annotated[
    str | None, Option("--max-duration", metavar="DURATION", help="Stop the run after this.")
]
Reuse = Annotated[bool, Option("-R", "--reuse", help="Rent nothing.")]
IdleDuration = Annotated[
    str | None,
    Option("--idle-duration", metavar="DURATION", help="Idle life of a machine rented for the run."),
]
DontDestroy = Annotated[bool, Option("--dont-destroy", help="The same as --idle-duration off.")]
Spot = Annotated[
    bool | None, Option("--spot/--on-demand", show_default=False, help="Only that kind of offer.")
]
SpotAuto = Annotated[bool, Option("--spot-auto", help="Either kind.")]
SpotPolicy = Annotated[str | None, Option("--spot-policy", metavar="POLICY", help="spot, on-demand or auto.")]
Retry = Annotated[bool | None, Option("--retry/--no-retry", show_default=False, help="Sets `retry`.")]
RetryDuration = Annotated[str | None, Option("--retry-duration", metavar="DURATION", help="Sets `retry`.")]

_RUN_KEYS = (
    "backends", "regions", "instance_types", "fleets", "max_price", "max_duration", "idle_duration",
    "spot_policy", "retry", "ports",
)  # fmt: skip


def overrides_from(given: Mapping[str, Any]) -> "Overrides":
    """Gather a command's parameters, which are named after the keys that they replace."""
    from gpufleet_control.inputs import Overrides

    keys = {key: given[key] for key in _RUN_KEYS if given.get(key) not in (None, [], ())}
    if given.get("spot") is not None:
        given = {**given, "on_demand": not given["spot"]}
    for flag, key, value in (
        ("spot", "spot_policy", "spot"),
        ("on_demand", "spot_policy", "on-demand"),
        ("spot_auto", "spot_policy", "auto"),
        ("reuse", "creation_policy", "reuse"),
        ("no_repo", "repos", []),
        ("dont_destroy", "idle_duration", "off"),
        ("retry_duration", "retry", {"duration": given.get("retry_duration")}),
    ):
        if given.get(flag):
            if keys.setdefault(key, value) != value and not (key == "retry" and keys[key]):
                raise GpufleetError(
                    f"--{flag.replace('_', '-')} contradicts another option. Drop one of them."
                )
            keys[key] = value
    return Overrides(
        name=given.get("name"),
        env=dict(map(_variable, given.get("env") or ())),
        args=list(given.get("args") or ()),
        resources={key: given[key] for key in ("cpu", "gpu", "memory", "disk") if given.get(key) is not None},
        keys=keys,
        repo=given.get("repo"),
        repo_branch=given.get("repo_branch"),
        repo_hash=given.get("repo_hash"),
        profile=given.get("profile"),
        use_profile=not given.get("no_profile"),
    )


def parse_since(text: str) -> datetime:
    """Read a duration before now, or an RFC 3339 time. One without a zone is in UTC."""
    from gpufleet.spec.values import parse_duration

    try:
        if re.match(r"\d{4}-", text):
            moment = datetime.fromisoformat(text)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
    except (ValueError, OverflowError):
        raise GpufleetError(
            f"--since takes a duration like 30m or a time like 2026-01-31T09:00Z, not {text!r}."
        ) from None


def _variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        # What was typed is not repeated, as it may be a secret that lost its name.
        raise GpufleetError("-e takes NAME=VALUE or NAME, where a name has only letters, digits and _.")
    return name, value if equals else None
