"""What all runs have in common; and tasks and dev environments, which differ only in their specs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import pulumi
from pulumi import Output, ResourceOptions
from pulumi.output import contains_unknowns

from gpufleet.bundles.keeping import keep
from gpufleet.bundles.packing import Bundle, pack
from gpufleet.bundles.unsent import unsent_files
from gpufleet.planning.clusters import rental_warnings
from gpufleet.planning.demand import Demand, Unplaceable, eligible_fleets
from gpufleet.planning.kubernetes.choice import in_its_namespace
from gpufleet.planning.kubernetes.placement import Chosen
from gpufleet.planning.nodes import new_run
from gpufleet.planning.resolution import with_secrets
from gpufleet.planning.support import ignored
from gpufleet.planning.volumes import needed_by
from gpufleet.records.base import utc_now
from gpufleet.records.instance import LOCAL
from gpufleet.records.run import RunRecord
from gpufleet.spec.runs import DevEnvironmentSpec, JobSpec, TaskSpec
from gpufleet_providers.kubernetes.surveying import kubernetes_choice
from gpufleet_providers.steps.images import Push, with_image
from gpufleet_providers.steps.placing import assign, reserve
from gpufleet_providers.steps.volume_mounts import checked_volumes
from pulumi_gpufleet.arguments import DevEnvironmentArgs, TaskArgs
from pulumi_gpufleet.component import Component
from pulumi_gpufleet.fleet import Fleet
from pulumi_gpufleet.images import pushed_image
from pulumi_gpufleet.instance import Instance, hostnames_of, price_of
from pulumi_gpufleet.replica import Replica
from pulumi_gpufleet.run_inputs import RunInputs, digest
from pulumi_gpufleet.scope import plain_errors

_TOKENS = {
    "task": "gpufleet:index:Task",
    "dev-environment": "gpufleet:index:DevEnvironment",
    "service": "gpufleet:index:Service",
}


@dataclass(frozen=True)
class _Earlier:
    """What an earlier update of the stack did with the run."""

    run: RunRecord
    digest: str
    has_jobs: bool
    may_have_run: bool


class Run(Component):
    job_id: Output[str | None]
    """That of rank 0, known once it has been submitted."""
    hostnames: Output[list[str]]
    """The addresses of the fleet's machines that it is on."""
    price: Output[float]
    """Dollars per hour for the whole of those machines, which other runs may share."""

    def __init__(
        self, kind: str, name: str, fleet: Fleet | Sequence[Fleet], opts: ResourceOptions | None
    ) -> None:
        super().__init__(_TOKENS[kind], name, opts, kind="run")
        self._kind = kind
        self._bundle: Bundle | None = None
        self._fleets = {f.name: f for f in ([fleet] if isinstance(fleet, Fleet) else fleet)}
        self._hosts: dict[str, Instance] = {}

    def _declare_from(
        self, spec: JobSpec | None, fields: Mapping[str, Any], folder: Path | str, args: Sequence[str] = ()
    ) -> None:
        self.job_id = self._planned(spec, fields, folder, args)
        self._expose("job_id", self.job_id)

    def _expose(self, name: str, planned: Output[str | None]) -> None:
        self.hostnames = planned.apply(lambda _: hostnames_of(self._hosts.values()))
        self.price = planned.apply(lambda _: price_of(self._hosts.values()))
        self.register_outputs({name: planned, "hostnames": self.hostnames, "price": self.price})

    def _planned(
        self, spec: JobSpec | None, fields: Mapping[str, Any], folder: Path | str, args: Sequence[str]
    ) -> Output[str | None]:
        def plan(values: Any) -> Output[str | None]:
            known = not contains_unknowns(values)
            with plain_errors():
                resolved = inputs.resolved(values if known else ())
                if resolved.build and resolved.build.push:
                    return self._plan_once_pushed(resolved, known=known)
                return self._plan(resolved, known=known)

        with plain_errors():
            inputs = RunInputs(self._written(self._kind, spec, fields), args)
            self._bundle = pack(inputs.outline, Path(folder))
        self._warn(*ignored(inputs.outline), *unsent_files(inputs.outline, Path(folder), self._bundle))
        # Whether the run has changed, and so needs a host, depends on the values that are still to come.
        pending = list(inputs.pending.values())
        return Output.all(*pending).apply(plan, run_with_unknowns=True) if pending else plan([])

    def _plan_once_pushed(self, spec: JobSpec, *, known: bool) -> Output[str | None]:
        assert self._bundle is not None
        push = Push.of_packed(spec, self._bundle)

        def plan(reference: Any) -> Output[str | None]:
            pushed = isinstance(reference, str) and bool(reference)
            with plain_errors():
                return self._plan(
                    with_image(spec, reference if pushed else push.name), known=known and pushed
                )

        return pushed_image(self.name, self._scope.context.store, push, self).apply(
            plan, run_with_unknowns=True
        )

    def _plan(self, spec: JobSpec, *, known: bool) -> Output[str | None]:
        earlier = self._earlier()
        if (
            earlier
            and earlier.may_have_run
            and known
            and earlier.digest == digest(spec, self._bundle, earlier.run.id)
        ):
            return self._declare(earlier.run, spec, earlier.digest)
        new = new_run(spec, utc_now(), stack=self._scope.stack, bundle=self._bundle and self._bundle.id)
        run: RunRecord | Unplaceable
        if earlier and earlier.has_jobs and known and self._undeletable:
            run = Unplaceable(["it is protected, and the change would replace its job; lift `protect` first"])
        elif known or self._scope.preview:
            run = self._place(new, spec, earlier.run if earlier else None)
        else:
            # Outside a preview, a value is unknown only because the resource that it comes from has failed.
            run = Unplaceable(["an input is missing"])
        if isinstance(run, RunRecord):
            return self._declare(run, spec, digest(spec, self._bundle, run.id))
        self._refuse(f"{self.name} cannot start: {run}.")
        if earlier and earlier.has_jobs:
            return self._declare(earlier.run, spec, earlier.digest)
        return Output.from_input(None)

    def _earlier(self) -> _Earlier | None:
        state = self._scope.state
        for outputs in state.outputs_of("Assignment"):
            run = RunRecord.model_validate_json(outputs["run"])
            if run.name == self.name and not run.replica:
                has_jobs = {job.id for job in run.jobs} <= {job["job_id"] for job in state.outputs_of("Job")}
                stored = self._scope.context.store.runs.get(run.id)
                # If one of several nodes was turned away, none passed the gate.
                never_ran = stored is not None and not (
                    stored.sent and all(j.sent or not j.finished for j in stored.jobs)
                )
                return _Earlier(run, outputs["digest"], has_jobs, has_jobs or not never_ran)
        return None

    def _place(
        self, run: RunRecord, spec: JobSpec, replaces: RunRecord | None, *, may_wait: bool = True
    ) -> RunRecord | Unplaceable:
        scope, store = self._scope, self._scope.context.store
        with_secrets(spec, store.secrets.values())
        if self._bundle and not scope.preview:
            keep(store, self._bundle, scope.context.say)
        displaced = frozenset(job.id for job in replaces.jobs) if replaces else frozenset()
        names = eligible_fleets(spec, self._fleets)
        rosters = [
            self._fleets[name].roster if name in self._fleets else scope.built_in_fleet for name in names
        ]
        volumes = checked_volumes(store, spec, displaced, scope.volumes, scope.promised)
        demand = Demand(spec, store.settings().default_image is not None, displaced, volumes=volumes)
        if chosen := kubernetes_choice(
            store, replace(demand, host_network=run.host_network), [roster.view.spec for roster in rosters]
        ):
            return chosen if isinstance(chosen, Unplaceable) else self._on_kubernetes(run, chosen, may_wait)
        choices = reserve(demand, rosters, run, scope.market, replaces)
        if isinstance(choices, Unplaceable):
            return choices
        run = assign(rosters, run, spec, choices)
        scope.promised |= needed_by(run)
        for fleet in self._fleets.values():
            fleet.declare_instances()
        self._warn(*rental_warnings(spec, choices))
        if run.job.instance_id == LOCAL:
            pulumi.log.info("It runs on this machine, the built-in `local` fleet.", self)
        return run

    def _on_kubernetes(self, run: RunRecord, chosen: Chosen, may_wait: bool) -> RunRecord | Unplaceable:
        if chosen.waits and not may_wait:
            return Unplaceable([f"the suitable nodes of {chosen.place.namespace.context} are busy"])
        self._warn(*chosen.warnings)
        pulumi.log.info(f"It runs on {chosen.place.namespace}. {chosen.waits or ''}".strip(), self)
        return in_its_namespace(run.but(pod=chosen.place))

    def _declare(self, run: RunRecord, spec: JobSpec, fingerprint: str) -> Output[str | None]:
        return Replica(self._scope.project, run, spec, fingerprint, self._replica_options(run)).jobs[0].id

    def _replica_options(self, run: RunRecord) -> ResourceOptions:
        instances = [fleet.instance(job.instance_id) for fleet in self._fleets.values() for job in run.jobs]
        disks = [
            disk for name, disk in self._scope.disks.items() if any(name in names for names in run.volumes)
        ]
        self._hosts |= {instance.name: instance for instance in instances if instance}
        return ResourceOptions(parent=self, depends_on=[*(i.host for i in instances if i), *disks])


class Task(Run):
    """Commands that run once, in the background. They run again only if the task is changed.

    The keyword arguments are the keys of `type: task`; or pass a `spec` that was read from a file. `fleet`
    is one fleet or several to choose from, and without it the task runs on this machine. `args` fills in
    `${{ run.args }}`, and the relative paths of `files` and `repos` start at `folder`.
    """

    def __init__(
        self,
        name: str,
        spec: TaskSpec | None = None,
        opts: ResourceOptions | None = None,
        *,
        fleet: Fleet | Sequence[Fleet] = (),
        args: Sequence[str] = (),
        folder: Path | str = ".",
        **fields: Unpack[TaskArgs],
    ) -> None:
        super().__init__("task", name, fleet, opts)
        self._declare_from(spec, fields, folder, args)


class DevEnvironment(Run):
    """A container to work in, reached with `gpufleet attach`. Takes the keys of `type: dev-environment`."""

    def __init__(
        self,
        name: str,
        spec: DevEnvironmentSpec | None = None,
        opts: ResourceOptions | None = None,
        *,
        fleet: Fleet | Sequence[Fleet] = (),
        folder: Path | str = ".",
        **fields: Unpack[DevEnvironmentArgs],
    ) -> None:
        super().__init__("dev-environment", name, fleet, opts)
        self._declare_from(spec, fields, folder)


def declare_placed(run: RunRecord, spec: JobSpec) -> None:
    """Declare a run that the CLI has resolved and placed already, and to which it gives a stack of its own."""
    component = Run(spec.type, run.name, (), None)
    component.register_outputs({"job_id": component._declare(run, spec, "")})
