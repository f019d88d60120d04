"""The machine: found or rented under its lease. It is never replaced."""

from pulumi import ResourceOptions, dynamic

from gpufleet.records.instance import InstanceRecord
from gpufleet.spec.budget import Budget
from gpufleet_providers.process import operation
from gpufleet_providers.provider import Props, Provider, recorded_instance, with_instance
from gpufleet_providers.steps.machines.inquiries import is_gone
from gpufleet_providers.steps.machines.renting import rent
from gpufleet_providers.steps.machines.returning import give_back


class MachineProvider(Provider):
    def create(self, props: Props) -> dynamic.CreateResult:
        with operation(props["project"]) as context:
            budget = Budget.model_validate_json(props["budget"]) if props.get("budget") else None
            instance = rent(context, recorded_instance(context, props), budget)
            return dynamic.CreateResult(instance.id, with_instance(props, instance))

    def read(self, id_: str, props: Props) -> dynamic.ReadResult:
        with operation(props["project"]) as context:
            instance = context.store.instances.get(id_) or InstanceRecord.model_validate_json(
                props["instance"]
            )
            gone = instance.phase == "terminated" or is_gone(context.store, instance)
            return dynamic.ReadResult("", {}) if gone else dynamic.ReadResult(id_, props)

    def delete(self, _id: str, _props: Props) -> None:
        with operation(_props["project"]) as context:
            give_back(context, recorded_instance(context, _props))


class Machine(dynamic.Resource, module="gpufleet", name="Machine"):
    def __init__(
        self, name: str, project: str, instance: InstanceRecord, budget: Budget | None, opts: ResourceOptions
    ) -> None:
        props = {"project": project, "budget": budget and budget.model_dump_json(exclude_none=True)}
        super().__init__(MachineProvider(), name, with_instance(props, instance), opts)
