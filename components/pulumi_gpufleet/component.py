"""What `ResourceOptions` mean on our components. Each is honoured, or refused by name."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pulumi import (
    Alias,
    ComponentResource,
    ResourceOptions,
    ResourceTransformationArgs,
    ResourceTransformationResult,
    log,
)

from gpufleet.errors import GpufleetError
from gpufleet.spec.model import Spec
from gpufleet_providers.refusal import Refusal
from pulumi_gpufleet.scope import current_scope, plain_errors

_HONOURED = frozenset(
    {"parent", "depends_on", "protect", "aliases", "provider", "providers", "transformations", "hooks"}
)
_PLANNED = "gpufleet itself decides what a change replaces"
_REASONS = {
    "ignore_changes": "its arguments are planned before Pulumi compares anything; pass the value to keep",
    "transforms": "they run after it has been planned; use `transformations`",
    "custom_timeouts": "its own keys, such as `ready_timeout`, set its time limits",
    "deleted_with": "its deletion would be skipped, and what it has started would go on",
    "delete_before_replace": _PLANNED,
    "replace_on_changes": _PLANNED,
    "replace_with": _PLANNED,
    "replacement_trigger": _PLANNED,
}


class Component(ComponentResource):
    _why_not_retained: ClassVar[str | None] = None
    """Set where `retain_on_delete` would do harm."""

    def __init__(self, token: str, name: str, opts: ResourceOptions | None, *, kind: str) -> None:
        """No two components of one `kind` share a name."""
        given = opts or ResourceOptions()
        with plain_errors():
            self._scope = current_scope()
            self._scope.take_name(kind, name)
            if refusal := next(self._refusals(name, given), None):
                raise GpufleetError(f"{token.rpartition(':')[2]} {name} cannot take {refusal}.")
        self.name = name
        self._given = given
        self._before: Mapping[str, Any] = self._scope.state.component(token, name)
        # It finds its machines and jobs by name, so after a move Pulumi must not delete them under the old URN.
        moved = [self._before["urn"]] if self._before and self._scope.stack else []
        own = ResourceOptions(aliases=moved, transformations=[self._hand_down])
        super().__init__(token, name, None, ResourceOptions.merge(given, own))

    @property
    def _protected(self) -> bool:
        """Whether this update protects it: directly, through a parent or by a transformation."""
        return bool(self._protect)

    @property
    def _undeletable(self) -> bool:
        """Pulumi deletes by what the state says, so protection lasts until the update that lifts it is over."""
        return self._protected or bool(self._before.get("protect"))

    def _written(self, kind: str, spec: Spec | None, fields: Mapping[str, object]) -> dict[str, Any]:
        """Return its configuration as a file would have it. Keyword arguments beat the `spec`."""
        return {**(spec.to_stored() if spec else {}), **fields, "type": kind, "name": self.name}

    def _warn(self, *warnings: str) -> None:
        for warning in warnings:
            log.warn(warning, self)

    def _refuse(self, reason: str) -> None:
        """Fail the update, and let the rest of it go on."""
        self._warn(reason)
        Refusal(self.name, self._scope.project, reason, ResourceOptions(parent=self))

    def _hand_down(self, args: ResourceTransformationArgs) -> ResourceTransformationResult | None:
        """Pulumi applies these two to the component alone, which by itself creates and deletes nothing."""
        if isinstance(args.resource, ComponentResource):
            return None
        inherited = ResourceOptions(
            depends_on=self._given.depends_on, retain_on_delete=self._given.retain_on_delete
        )
        return ResourceTransformationResult(args.props, ResourceOptions.merge(inherited, args.opts))

    def _refusals(self, name: str, opts: ResourceOptions) -> Iterator[str]:
        for option, value in vars(opts).items():
            if option in _HONOURED or value is None or value is False or value == []:
                continue
            if option != "retain_on_delete":
                yield f"`{option}`: {_REASONS.get(option, 'it has no meaning for this component')}"
            elif self._why_not_retained:
                yield f"`retain_on_delete`: {self._why_not_retained}"
        if any(_renames(alias, name) for alias in opts.aliases or ()):
            yield "`aliases` with another name: its records and hosts know it by its name"
        providers = opts.providers.values() if isinstance(opts.providers, Mapping) else opts.providers or ()
        if any(provider and provider.package == "kubernetes" for provider in (opts.provider, *providers)):
            yield "a Kubernetes provider in `providers`: it follows its pods with the kubeconfig of config.yml"


def _renames(alias: object, name: str) -> bool:
    if isinstance(alias, str):
        return not alias.endswith(f"::{name}")
    return isinstance(alias, Alias) and isinstance(alias.name, str) and alias.name != name
