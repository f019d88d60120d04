import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar, Unpack

import pulumi
from pulumi import Output, ResourceOptions

from gpufleet.errors import GpufleetError
from gpufleet.planning.descriptions import describe_rental
from gpufleet.planning.fleet import FleetView, plan_fleet
from gpufleet.planning.guards import Outlook
from gpufleet.planning.resolution import resolve_fleet
from gpufleet.planning.support import ignored, supported
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.loading import parse_configuration
from gpufleet.store.watcher import ensure_watcher
from gpufleet_providers.steps.guards import outlook_for
from gpufleet_providers.steps.machines.roster import Roster
from pulumi_gpufleet.arguments import FleetArgs
from pulumi_gpufleet.component import Component
from pulumi_gpufleet.host_setup import HostSetup
from pulumi_gpufleet.instance import Instance, hostnames_of, price_of
from pulumi_gpufleet.scope import plain_errors

TOKEN = "gpufleet:index:Fleet"

T = TypeVar("T")


class Fleet(Component):
    """Machines to run on: rented as tasks need them, reached over SSH, or this one.

    The keyword arguments are the keys of `type: fleet`; or pass a `spec` that was read from a file.
    """

    _why_not_retained = "its machines would bill with no stack to delete them; use `protect`"

    def __init__(
        self,
        name: str,
        spec: FleetSpec | None = None,
        opts: ResourceOptions | None = None,
        *,
        _roster: Roster | None = None,
        **fields: Unpack[FleetArgs],
    ) -> None:
        super().__init__(TOKEN, name, opts, kind="fleet")
        self._instances: dict[str, Instance] = {}
        with plain_errors():
            # The CLI has observed and planned already, under the fleet's lock.
            self.roster = _roster or self._plan(_checked(self._written("fleet", spec, fields)))
            self._setup = HostSetup(name, self._scope.context.store, self.roster.view.spec, self)
            self.declare_instances()
        nodes = self.roster.view.spec.nodes
        self.register_outputs({"target": nodes.target if nodes else 0})

    @property
    def instances(self) -> list[Instance]:
        """The instances so far. A task that is declared later may add one."""
        return list(self._instances.values())

    @property
    def hostnames(self) -> Output[list[str]]:
        """The addresses of its machines, with those that runs further down the program add."""
        return _later(lambda: hostnames_of(self.instances))

    @property
    def price(self) -> Output[float]:
        """Dollars per hour for those machines."""
        return _later(lambda: price_of(self.instances))

    def instance(self, instance_id: str | None) -> Instance | None:
        return self._instances.get(instance_id or "")

    def declare_instances(self) -> None:
        """Declare those of the roster that are not declared yet."""
        for record in self.roster.declared:
            if record.id not in self._instances:
                self._declare(record)

    def _plan(self, spec: FleetSpec) -> Roster:
        scope, store = self._scope, self._scope.context.store
        self._warn(*ignored(spec))
        # The state says which instances are this fleet's; the store has the latest word on each.
        records = [store.instances.latest(i) for i in scope.state.instances() if i.fleet == self.name]
        view = FleetView(
            self.name, spec, stack=scope.stack, protected=self._protected, spared=self._undeletable
        )
        roster = Roster.observe(scope.context, view, records, preview=scope.preview, inventory=True)
        if self._protected:
            _refuse_draining(roster.view)
            # Protection may have come later than the machines, and from a parent.
            if billing := [
                s.instance.label for s in roster.view.sightings if s.instance.order and not s.gone
            ]:
                text = f"Fleet {self.name} is protected, so even idle machines bill until `protect` is lifted"
                self._warn(f"{text}: {', '.join(billing)}.")
        scope.rosters.append(roster)
        target = spec.nodes.target if spec.nodes else 0
        to_target = scope.state.component_outputs(TOKEN, self.name).get("target") != target
        if shortfall := roster.conform(scope.market, to_target=to_target):
            self._refuse(f"Fleet {self.name} cannot reach its size: {shortfall}.")
        if not scope.preview:
            if any(instance.order for instance in roster.declared):
                ensure_watcher(store)
            self._warn(*store.notices.take())
        return roster

    def _declare(self, record: InstanceRecord) -> None:
        scope = self._scope
        instance = Instance(
            scope.project, record, self.roster.view.spec, ResourceOptions(parent=self), self._setup
        )
        self._instances[record.id] = instance
        if scope.stack and record.rental and record.order is None:
            outlook = outlook_for(scope.context.store, record, len(self.roster.declared))
            if self._protected:
                outlook = Outlook("None: the fleet is protected, so it bills until `protect` is lifted")
            pulumi.log.info(f"{describe_rental(record.rental.approved)}. Teardown: {outlook.text}.", instance)
            if outlook.warning:
                pulumi.log.warn(outlook.warning, instance)


def _later(value: Callable[[], Output[T]]) -> Output[T]:
    """Pulumi resolves no Output until the program's own lines have run."""
    return Output.from_input(None).apply(lambda _: value())


def _refuse_draining(fleet: FleetView) -> None:
    for sighting in plan_fleet(fleet, utc_now()).kept:
        if sighting.instance.policy.draining:
            raise GpufleetError(
                f"Fleet {fleet.name} is protected, and would give back {sighting.instance.label}, "
                "which no longer suits it. Lift `protect` first, or keep what it asked for."
            )


def _checked(written: Mapping[str, object]) -> FleetSpec:
    checked = supported(parse_configuration(written))
    assert isinstance(checked, FleetSpec)
    return resolve_fleet(checked, {}, os.environ, Path.cwd())
