"""The route: which replicas of a user's own stack get a service's requests.

Its update waits for the new ones, and comes before Pulumi deletes the old, which makes one `up` a rollout.
"""

from contextlib import suppress

from pulumi import Output, ResourceOptions, dynamic

from gpufleet.hosts.client import Unreachable
from gpufleet.planning.services.rollouts import is_drained
from gpufleet.records.base import utc_now
from gpufleet.records.run import RunRecord
from gpufleet.records.service import ServiceRecord
from gpufleet.store.watcher import ensure_watcher
from gpufleet_providers.process import operation
from gpufleet_providers.provider import Props, Provider
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.publishing import publish, service_url, traffic_of
from gpufleet_providers.steps.readiness import await_newcomers
from gpufleet_providers.steps.services import live_replicas, steering_lock
from gpufleet_providers.steps.steering import end_service

_POLL_SECONDS = 0.5


class RouteProvider(Provider):
    updated_by = ("service",)
    named_in = ("service", "name")

    def create(self, props: Props) -> dynamic.CreateResult:
        return dynamic.CreateResult(_service(props).name, _switch(props))

    def update(self, _id: str, _olds: Props, _news: Props) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_switch(_news))

    def delete(self, _id: str, _props: Props) -> None:
        # A silent host must not keep its machine from being deleted. The request to stop stays on record.
        with operation(_props["project"]) as context, suppress(Unreachable):
            end_service(context, _service(_props).id)


class Route(dynamic.Resource, module="gpufleet", name="Route"):
    url: Output[str]

    def __init__(self, project: str, service: ServiceRecord, opts: ResourceOptions) -> None:
        props = {"project": project, "service": service.model_dump_json(), "url": None}
        super().__init__(RouteProvider(), service.name, props, opts)


def _service(props: Props) -> ServiceRecord:
    return ServiceRecord.model_validate_json(props["service"])


def _switch(props: Props) -> Props:
    service = _service(props)
    with operation(props["project"]) as context:
        store = context.store
        await_newcomers(context, service)
        with steering_lock(context, service.id):
            store.services.put(service)
        ensure_watcher(store)
        # The new ones come first, so that there is no moment without any.
        for chosen in (True, False):
            for run in live_replicas(store, service.id):
                if (run.id in service.members) == chosen:
                    store.runs.change(run, _admitted if chosen else _draining)
            publish(context)
        _drain(context, service)
        return {**props, "url": service_url(store, service)}


def _admitted(run: RunRecord) -> RunRecord:
    return run.with_membership(takes_traffic=True, draining_since=None)


def _draining(run: RunRecord) -> RunRecord:
    since = run.replica and run.replica.draining_since
    return run.with_membership(takes_traffic=True, draining_since=since or utc_now())


def _drain(context: Context, service: ServiceRecord) -> None:
    told = False
    while True:
        old = [
            r for r in live_replicas(context.store, service.id) if not (r.id in service.members or r.finished)
        ]
        traffic = traffic_of(context, service) if old else None
        if not (
            busy := [run.job.name for run in old if not is_drained(service, run, [], traffic, utc_now())]
        ):
            return
        if not told:
            context.say(f"Waiting for the last requests of {', '.join(busy)}")
            told = True
        context.pause(_POLL_SECONDS)
