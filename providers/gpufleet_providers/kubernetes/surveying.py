"""Finding a run its cluster. Nothing here changes one."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError
from gpufleet.offers import Offer
from gpufleet.planning.demand import Demand, Unplaceable
from gpufleet.planning.kubernetes import support
from gpufleet.planning.kubernetes.choice import admitting_fleets, choose, has_no_other_place
from gpufleet.planning.kubernetes.manifests import job_label
from gpufleet.planning.kubernetes.nodes import read_nodes
from gpufleet.planning.kubernetes.objects import UNFINISHED, Object
from gpufleet.planning.kubernetes.placement import Chosen, ClusterView, offers_in
from gpufleet.records.kubernetes import Namespace
from gpufleet.spec.fleets import FleetSpec
from gpufleet.store.project import Store
from gpufleet_providers.clouds.registry import backend_names
from gpufleet_providers.extras import require_kubernetes
from gpufleet_providers.kubernetes.kubeconfig import kubernetes_settings, read_kubeconfig
from gpufleet_providers.kubernetes.kubectl import Denied, Kubectl

_LISTING_SECONDS = 20.0


def kubernetes_choice(
    store: Store, demand: Demand, fleets: Sequence[FleetSpec], *, insists: bool = False
) -> Chosen | Unplaceable | None:
    """Return None for a run that is to go to hosts. One that could go to either takes a cluster that has room."""
    spec, backends = demand.task, backend_names(store)
    admitting = admitting_fleets(demand, fleets, backends)
    if not admitting:
        return None
    refused = list(support.refused(spec, host_network=demand.host_network))
    if not (insists or has_no_other_place(demand, fleets, backends)):
        with suppress(GpufleetError):  # A broken backend must not keep it from its other places.
            if (
                not refused
                and isinstance(chosen := _choice(store, demand, admitting), Chosen)
                and not chosen.waits
            ):
                return chosen
        return None
    if refused:
        raise GpufleetError(
            f"Not supported on Kubernetes, so change it to apply {spec.name}: {'; '.join(refused)}."
        )
    return _choice(store, demand, admitting)


def _choice(store: Store, demand: Demand, fleets: Sequence[FleetSpec]) -> Chosen | Unplaceable:
    require_kubernetes()
    chosen = choose(demand, fleets, look_at_clusters(store, demand.displaces))
    return _with_warnings(store, demand, chosen) if isinstance(chosen, Chosen) else chosen


def kubernetes_offers(
    store: Store, demand: Demand, fleets: Sequence[FleetSpec]
) -> tuple[list[Offer], list[str]]:
    """Return the nodes that suit a run, and why some clusters showed none."""
    admitting = admitting_fleets(demand, fleets, backend_names(store), or_none=True)
    if not (admitting and kubernetes_settings(store)):
        return [], []
    try:
        views = look_at_clusters(store)
    except GpufleetError as error:
        return [], [f"kubernetes: {error}"]
    offers = [offer for view in views for fleet in admitting for offer in offers_in(view, demand, fleet)]
    problems = [
        f"kubernetes: {view.problem or f'This account may not list the nodes of {view.namespace.context}.'}"
        for view in views
        if view.nodes is None
    ]
    return list({(offer.region, offer.instance_type): offer for offer in offers}.values()), problems


def look_at_clusters(store: Store, leaving: frozenset[str] = frozenset()) -> list[ClusterView]:
    """The pods of the jobs that are `leaving` take up no room."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(_look, store, leaving), read_kubeconfig(store).namespaces))


def _look(store: Store, leaving: frozenset[str], namespace: Namespace) -> ClusterView:
    kubectl, labels = Kubectl(store, namespace), set(map(job_label, leaving))
    try:
        nodes = kubectl.get(kubectl.path("nodes", everywhere=True), _LISTING_SECONDS)["items"]
        pods = [pod for pod in _pods(kubectl) if labels.isdisjoint(pod["metadata"].get("labels", {}))]
    except Denied:
        return ClusterView(namespace)
    except HostError as error:
        return ClusterView(namespace, problem=str(error))
    return ClusterView(namespace, read_nodes(nodes, pods))


def _pods(kubectl: Kubectl) -> list[Object]:
    try:
        path = kubectl.path("pods", everywhere=True, fieldSelector=UNFINISHED)
        return list(kubectl.get(path, _LISTING_SECONDS)["items"])
    except Denied:
        return kubectl.items("pods", _LISTING_SECONDS, fieldSelector=UNFINISHED)


def _with_warnings(store: Store, demand: Demand, chosen: Chosen) -> Chosen:
    settings, warnings = kubernetes_settings(store), support.ignored(demand.task)
    if settings and any(each.proxy_jump for each in (settings, *(settings.contexts or ()))):
        warnings.append(
            "The backend's `proxy_jump` has no effect: pods are reached through the cluster's API."
        )
    return replace(chosen, warnings=warnings)
