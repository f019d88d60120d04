"""Declaring manifests through pulumi-kubernetes."""

from typing import Any

from pulumi import CustomResource, Input, Output, ProviderResource, Resource, ResourceOptions

from gpufleet.errors import GpufleetError
from gpufleet.planning.kubernetes.claims import claim_manifest, namespace_of
from gpufleet.planning.kubernetes.manifests import manifests
from gpufleet.planning.kubernetes.objects import Object
from gpufleet.planning.launch import Surroundings, build_launch
from gpufleet.records.instance import kubernetes_instance
from gpufleet.records.kubernetes import Namespace
from gpufleet.records.run import RunRecord
from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.runs import JobSpec
from gpufleet_providers.extras import require_kubernetes
from gpufleet_providers.kubernetes.kubeconfig import read_kubeconfig
from pulumi_gpufleet.scope import current_scope, plain_errors


def declare_object(manifest: Object, namespace: Namespace, opts: ResourceOptions) -> CustomResource:
    """The SDK's classes are passed over: they take seconds to import, and would only rename the keys."""
    version, kind = manifest["apiVersion"], manifest["kind"]
    token = f"kubernetes:{version if '/' in version else f'core/{version}'}:{kind}"
    props: dict[str, Input[Any]] = {k: Output.secret(v) if k == "data" else v for k, v in manifest.items()}
    opts = ResourceOptions.merge(opts, ResourceOptions(provider=_provider(namespace)))
    return CustomResource(token, manifest["metadata"]["name"], props, opts)


def declare_run(run: RunRecord, spec: JobSpec, opts: ResourceOptions) -> list[Resource]:
    """Declare the objects of a run's attempt. Once it has been collected it has none, and they leave the stack."""
    assert run.pod is not None
    scope = current_scope()
    store, stored = scope.context.store, scope.context.store.runs.get(run.id)
    if stored and stored.collected:
        return []
    with plain_errors():
        around = Surroundings(
            [kubernetes_instance(run.pod.namespace)] * len(run.jobs),
            store.settings().default_image,
            secrets=store.secrets.values(),
            # A preview changes nothing, so it does not give a new project its keys.
            token="" if scope.preview else store.keys.derive(f"jupyter {run.id}"),
        )
        *parts, workload = manifests(run, build_launch(spec, run, 0, around), spec.resources)
        # What has started stays as it is, whatever has changed since in the project's secrets or in gpufleet.
        opts = ResourceOptions.merge(opts, ResourceOptions(ignore_changes=["metadata", "spec", "data"]))
        declared = [declare_object(part, run.pod.namespace, opts) for part in parts]
        last = ResourceOptions.merge(opts, ResourceOptions(depends_on=declared))
        return [*declared, declare_object(_with_secret_probe(workload), run.pod.namespace, last)]


def declare_claim(volume: VolumeRecord, stored: Output[str], parent: Resource) -> Resource:
    """`stored` is the record with its mark. The claim outlives the stack: only a confirmed deletion removes it."""
    with plain_errors():
        namespace = namespace_of(volume.region, read_kubeconfig(current_scope().context.store).namespaces)
        if namespace is None:
            raise GpufleetError(
                f"The kubernetes backend no longer has {volume.region}, where {volume.name} is."
            )
        mark = stored.apply(lambda text: VolumeRecord.model_validate_json(text).mark)
        opts = ResourceOptions(parent=parent, retain_on_delete=True, ignore_changes=["spec"])
        return declare_object(claim_manifest(volume.but(mark=mark), namespace), namespace, opts)


def _with_secret_probe(workload: Object) -> Object:
    """A probe's path and headers may hold a key."""
    container = workload["spec"]["template"]["spec"]["containers"][0]
    if "httpGet" in container.get("readinessProbe", {}):
        container["readinessProbe"] = Output.secret(container["readinessProbe"])
    return workload


def _provider(namespace: Namespace) -> ProviderResource:
    scope = current_scope()
    if namespace.context not in scope.clusters:
        kubeconfig = read_kubeconfig(scope.context.store)
        if namespace.context not in kubeconfig.servers:
            raise GpufleetError(
                f"{kubeconfig.file} no longer has the context {namespace.context}. Restore it."
            )
        require_kubernetes()
        from pulumi_kubernetes import Provider

        scope.clusters[namespace.context] = Provider(
            f"gpufleet-{namespace.context.replace(':', '-')}",
            kubeconfig=str(kubeconfig.file),
            context=namespace.context,
            # Otherwise a kubeconfig that has moved would have every object replaced.
            cluster_identifier=namespace.context,
        )
    return scope.clusters[namespace.context]
