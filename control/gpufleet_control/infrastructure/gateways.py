"""`project.gateways`, and the plans and updates of the CLI's gateways, each of which has a stack."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

from gpufleet.errors import GpufleetError
from gpufleet.planning.gateways import gateway_warnings, in_project
from gpufleet.planning.guards import Outlook
from gpufleet.planning.market import Market
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import Ceiling
from gpufleet.records.gateway import GatewayRecord
from gpufleet.spec.gateways import GatewaySpec
from gpufleet.store.project import Store
from gpufleet_control.api import Api, served
from gpufleet_control.changes import GatewayChange
from gpufleet_control.plans.names import unused_name
from gpufleet_control.reports.gateway_listings import GatewayListing, list_gateways, root_certificate
from gpufleet_control.stacks.engine import hold_stack, is_being_updated, stack_lock
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.gateways.routes import give_routes
from gpufleet_providers.steps.gateways.serving import close_gateway, enrol, forget_gateway
from gpufleet_providers.steps.gateways.siting import Siting, other_gateways, site_gateway
from gpufleet_providers.steps.machines.inquiries import look_at_market
from gpufleet_providers.steps.machines.returning import give_back


class Gateways(Api):
    @served("viewer")
    def all(self) -> list[GatewayListing]:
        """Return the project's gateways, as they are now."""
        return list_gateways(self.context, self.store.gateways.all())

    @served("viewer")
    def get(self, name: str) -> GatewayListing:
        """Return one gateway, as it is now."""
        return list_gateways(self.context, [_required(self.store, name)])[0]

    @served("viewer")
    def root_certificate(self, name: str) -> str:
        """Return the certificate by which clients trust a gateway that is its own authority."""
        return root_certificate(self.context, _required(self.store, name))

    @served("admin")
    def apply(self, change: GatewayChange) -> GatewayListing:
        """Carry out a planned change, and return once the gateway serves."""
        if change.problem:
            raise GpufleetError(change.problem)
        _apply(self.context, change)
        return self.get(change.name)

    @served("admin")
    def update(self, name: str, *, domain: str | None = None, set_default: bool = False) -> GatewayListing:
        """Change a gateway's domain, or make it the default."""
        store = self.store
        with self.context.hold(stack_lock(gateway_stack(name))):
            gateway = _required(store, name)
            spec = gateway.spec.with_overrides({"domain": gateway.domain if domain is None else domain})
            siting = site_gateway(
                self.context, in_project(spec, name, store.project), _no_market, {}, preview=True
            )
            enrol(store, siting.gateway.but(default=set_default or gateway.default))
            give_routes(self.context, name)
        return self.get(name)

    @served("admin")
    def delete(self, name: str) -> None:
        """Delete a gateway that no service uses, and its rented machine whatever paid time that has left."""
        gateway = _required(self.store, name)
        if gateway.stack and self.store.instances.of_fleet(gateway.fleet_key):
            raise GpufleetError(
                f"Gateway {name} belongs to the Pulumi stack {gateway.stack}. Change or destroy that stack."
            )
        # An update that is under way may be moving a service to it.
        uses = {
            s.name: (s.publication.gateway, s.version.publication.gateway) for s in self.store.services.all()
        }
        if names := [service for service, gateways in uses.items() if name in gateways]:
            raise GpufleetError(
                f"Gateway {name} serves {', '.join(names)}. "
                f"Run `gpufleet stop {names[0]}` first, or apply it with `gateway: false`."
            )
        _delete(self.context, name)


def gateway_stack(name: str) -> str:
    return f"gateway.{name}"


def plan_gateway(
    context: Context,
    spec: GatewaySpec,
    market: Callable[[], Market],
    planned: Mapping[str, GatewayRecord],
    *,
    force: bool,
    max_offers: int,
) -> GatewayChange:
    store = context.store
    name = spec.name or unused_name(lambda name: bool(store.gateways.get(name)))
    notes = [] if spec.name else ["It has no `name`, so applying it again makes another gateway."]
    spec, before = in_project(spec, name, store.project), store.gateways.get(name)
    siting = site_gateway(context, spec, market, planned, preview=True, restart=force, max_offers=max_offers)
    after, changed = siting.gateway, before.spec.keys_changed_in(spec) if before else []
    restarts = bool(before and before.job_id != after.job_id)
    if restarts and before and before.folder and not siting.offers:
        notes.append("Its proxy starts afresh, which ends the requests in flight.")
    if after.default and (former := next((g for g in other_gateways(store, name) if g.default), None)):
        notes.append(f"It takes the place of {former.id} as the default, for services applied from now on.")
    unchanged = before and not (changed or restarts) and before.default == after.default
    return GatewayChange(
        name,
        spec,
        action="create" if before is None else "none" if unchanged else "update",
        changed_keys=changed,
        gateway=after,
        instance=siting.instance,
        restart=force,
        offers=siting.offers,
        outlook=Outlook("None: it bills until `gpufleet gateway delete`") if siting.offers else None,
        warnings=[*notes, *gateway_warnings(spec, siting.offers)],
        problem=siting.problem,
    )


def gateway_work(store: Store) -> Iterator[tuple[str, Callable[[Context], object]]]:
    """Find, from the records alone, the deletions and the changes of routes that are unfinished."""
    for gateway in store.gateways.all():
        if is_being_updated(store, gateway_stack(gateway.id)) or (gateway.retry_at or utc_now()) > utc_now():
            continue
        if gateway.deleting and gateway.stack is None:
            yield f"gateway {gateway.id}", partial(_delete, name=gateway.id, wait=False)
        elif gateway.retry_at and not gateway.deleting:
            yield f"gateway {gateway.id}", partial(give_routes, name=gateway.id)


def _required(store: Store, name: str) -> GatewayRecord:
    if gateway := store.gateways.get(name):
        return gateway
    raise GpufleetError(
        f"Project {store.project} has no gateway named {name}. `gpufleet gateway` lists them."
    )


def _no_market() -> Market:
    return Market([], utc_now())


def _apply(context: Context, change: GatewayChange) -> None:
    store, name = context.store, change.name
    with hold_stack(context, gateway_stack(name)) as stack:
        # A plan that rented nothing approves nothing.
        market = cache(partial(look_at_market, store)) if change.offers else _no_market
        ceiling = Ceiling.of(change.offers) if change.offers else None
        siting = site_gateway(
            context, change.spec, market, {}, preview=False, restart=change.restart, ceiling=ceiling
        )
        if siting.problem:
            why = siting.problem if change.offers else "It has gone since the plan was made. Apply again."
            raise GpufleetError(f"Gateway {name} has no machine. {why}")
        before = enrol(store, siting.gateway)
        try:
            if change.action != "none" or before.job_id != siting.gateway.job_id:
                stack.up(partial(_program, siting))
            give_routes(context, name, afresh=change.action == "none")
        except GpufleetError as error:
            _note_failure(context, name, str(error))
            raise


def _note_failure(context: Context, name: str, problem: str) -> None:
    gateway = context.store.gateways.change(name, lambda g: g.but(problem=problem))
    for instance in context.store.instances.of_fleet(gateway.fleet_key) if gateway else []:
        if instance.order:
            context.say(f"{instance.label} bills until `gpufleet gateway delete {name}`. Or apply again.")


def _program(siting: Siting) -> None:
    from pulumi_gpufleet import Gateway

    Gateway(siting.gateway.id, _siting=siting)


def _delete(context: Context, name: str, *, wait: bool = True) -> None:
    store = context.store
    with hold_stack(context, gateway_stack(name), wait=wait) as stack:
        if gateway := store.gateways.get(name):
            close_gateway(context, name)
            for instance in store.instances.of_fleet(gateway.fleet_key):
                give_back(context, instance)
            stack.remove()
            forget_gateway(store, name)
