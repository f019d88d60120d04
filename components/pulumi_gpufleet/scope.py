"""What the components of one program share: its project, and the state that its stack was left in."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

import pulumi

from gpufleet.errors import GpufleetError
from gpufleet.planning.market import Market
from gpufleet.records.gateway import GatewayRecord
from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.volumes import VolumeSpec
from gpufleet.store.checkpoints import StackState
from gpufleet.store.project import Home, Store
from gpufleet.store.servers import open_here
from gpufleet.tools import find_pulumi
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.inquiries import look_at_market
from gpufleet_providers.steps.machines.roster import Roster
from gpufleet_providers.steps.volumes import VolumePlan, plan_volume

_EXPORT_SECONDS = 120


@dataclass
class Scope:
    context: Context
    stack: str | None
    """None in the CLI's own programs."""
    state: StackState
    rosters: list[Roster] = field(default_factory=list)
    volumes: dict[str, VolumeRecord] = field(default_factory=dict)
    disks: dict[str, pulumi.Resource] = field(default_factory=dict)
    """By the volume's name: what a run that mounts it waits for."""
    promised: dict[str, str] = field(default_factory=dict)
    """By the volume's name: the run of this program that will take it."""
    gateways: dict[str, GatewayRecord] = field(default_factory=dict)
    entrances: dict[str, pulumi.Resource] = field(default_factory=dict)
    """By the gateway's name: what a service that it publishes waits for."""
    clusters: dict[str, pulumi.ProviderResource] = field(default_factory=dict)
    """The Kubernetes providers so far, by context."""
    _names: set[tuple[str, str]] = field(default_factory=set)

    @property
    def project(self) -> str:
        return self.context.store.project

    @property
    def preview(self) -> bool:
        return pulumi.runtime.is_dry_run()

    @cached_property
    def built_in_fleet(self) -> Roster:
        return Roster.built_in(self.context, preview=self.preview)

    @cached_property
    def _market(self) -> Market:
        return self._look_at_market()

    def _look_at_market(self) -> Market:
        return look_at_market(self.context.store)

    def plan_volume(self, spec: VolumeSpec, remembered: VolumeRecord | None) -> VolumePlan:
        return plan_volume(self.context.store, spec, self.stack, remembered)

    def market(self) -> Market:
        """Return what is for rent, counting against budgets what this program has decided to rent."""
        return self._market.after_renting([record for roster in self.rosters for record in roster.added])

    def take_name(self, kind: str, name: str) -> None:
        if (kind, name) in self._names:
            raise GpufleetError(f"This program has two {kind}s named {name}. Rename one.")
        self._names.add((kind, name))


_scope: ContextVar[Scope | None] = ContextVar("gpufleet_scope", default=None)


def use_scope(scope: Scope) -> None:
    """Set the scope of the program that is running, as the CLI does for its own."""
    _scope.set(scope)


def current_scope() -> Scope:
    if scope := _scope.get():
        return scope
    stack = f"{pulumi.get_organization()}/{pulumi.get_project()}/{pulumi.get_stack()}"
    scope = _simulated(stack) or _opened(stack, _exported_state(stack))
    use_scope(scope)
    return scope


def _simulated(stack: str) -> Scope | None:
    from pulumi.runtime.mocks import MockMonitor
    from pulumi.runtime.settings import get_monitor

    if not isinstance(get_monitor(), MockMonitor):
        return None
    from pulumi_gpufleet.simulation import Simulation

    return Simulation.start(stack)


def _opened(stack: str, state: StackState) -> Scope:
    home = Home()
    # Whatever the shell says now, the stack's machines stay in the project that rented them.
    remembered = next(
        (
            o["project"]
            for kind in ("Lease", "Host", "Assignment", "VolumeLease")
            for o in state.outputs_of(kind)
        ),
        None,
    )
    store = (
        Store(home, remembered) if remembered else open_here(home, pulumi.Config("gpufleet").get("project"))
    )
    return Scope(Context(store, pulumi.log.info), stack, state)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Have Pulumi print a problem that the user can fix as a message, without a traceback."""
    try:
        yield
    except GpufleetError as error:
        raise pulumi.RunError(str(error)) from None


def _exported_state(stack: str) -> StackState:
    command = [str(find_pulumi().path), "--non-interactive", "stack", "export", "--stack", stack]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_EXPORT_SECONDS, check=True)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        # Going on as if the stack were empty would delete its machines and run its tasks again.
        raise GpufleetError(
            f"The state of {stack} could not be read with `pulumi stack export`: {str(error.stderr).strip()} "
            "An inline program needs PULUMI_BACKEND_URL in its own process's environment."
        ) from None
    return StackState.from_export(json.loads(result.stdout))
