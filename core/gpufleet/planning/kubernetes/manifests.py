"""The objects that one attempt of a run is made of: a launch in, dictionaries out."""

import base64
import json
import re
from collections.abc import Mapping

from gpufleet.agent.docker.credentials import login_key, registry_of
from gpufleet.agent.protocol import Launch, Serve
from gpufleet.errors import GpufleetError
from gpufleet.planning.kubernetes.nodes import HOSTNAME
from gpufleet.planning.kubernetes.objects import CONTAINER, MANAGED, Object, own_metadata
from gpufleet.planning.kubernetes.placement import bounds
from gpufleet.planning.kubernetes.scripts import OWN_FILES, SCRATCH, is_gated, job_command, own_files
from gpufleet.planning.kubernetes.support import CHAT_PATH, user_ids
from gpufleet.planning.kubernetes.vendors import DEVICE_CLASSES, Selector, without_partitions
from gpufleet.records.kubernetes import PodPlace
from gpufleet.records.run import RunRecord
from gpufleet.spec.resources import Resources

RUN_LABEL = "gpufleet/run"
ATTEMPT_LABEL = "gpufleet/attempt"
GATED = "gpufleet/gated"
_SECRET_BYTES = 2**20


def object_name(run: RunRecord) -> str:
    """Each attempt has objects of its own, as a Job cannot be changed or started again."""
    return f"{re.sub('[^a-z0-9]+', '-', run.name)[:41].strip('-')}-{run.job.id[:8]}"


def job_label(job_id: str) -> str:
    """Every object has one for each of its jobs, so that a job's id is enough to find them."""
    return f"job.gpufleet/{job_id}"


def manifests(run: RunRecord, launch: Launch, resources: Resources) -> list[Object]:
    """Return the objects, given the launch of rank 0. The one that makes pods is last."""
    assert run.pod is not None
    objects = [_object("v1", "Secret", run, immutable=True, data=_secret_data(run, launch))]
    if launch.registry:
        login = _encoded({".dockerconfigjson": _docker_config(launch)})
        kind = "kubernetes.io/dockerconfigjson"
        objects.append(_object("v1", "Secret", run, "-registry", immutable=True, type=kind, data=login))
    if device_class := DEVICE_CLASSES.get(run.pod.gpu_vendor or ""):
        request = {"name": "gpus", "exactly": {"deviceClassName": device_class, "count": run.pod.gpu_count}}
        devices = {"spec": {"devices": {"requests": [request]}}}
        objects.append(_object("resource.k8s.io/v1", "ResourceClaimTemplate", run, spec=devices))
    pod = _pod(run, run.pod, launch, resources)
    annotations = {GATED: "true"} if is_gated(run) else {}
    template = {"metadata": {"labels": _labels(run), "annotations": annotations}, "spec": pod}
    if launch.serve is None:
        return [*objects, _object("batch/v1", "Job", run, spec=_job(run, template))]
    selector, port = {ATTEMPT_LABEL: run.job.id}, launch.serve.port
    ports = [{"name": "http", "port": port, "targetPort": port}]
    deployment = {"replicas": 1, "strategy": {"type": "Recreate"}, "selector": {"matchLabels": selector}}
    return [
        *objects,
        _object("v1", "Service", run, spec={"selector": selector, "ports": ports}),
        _object("apps/v1", "Deployment", run, spec={**deployment, "template": template}),
    ]


def _object(api_version: str, kind: str, run: RunRecord, suffix: str = "", **body: object) -> Object:
    assert run.pod is not None
    metadata = own_metadata(object_name(run) + suffix, run.pod.namespace, _labels(run))
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def _labels(run: RunRecord) -> dict[str, str]:
    return {
        **MANAGED,
        "app.kubernetes.io/name": object_name(run).rpartition("-")[0],
        RUN_LABEL: run.id,
        ATTEMPT_LABEL: run.job.id,
        **{job_label(job.id): str(rank) for rank, job in enumerate(run.jobs)},
    }


def _job(run: RunRecord, template: Object) -> Object:
    # It is let go in a step of its own, which is on record. So a Job that an update makes again never runs.
    spec = {"suspend": True, "template": template}
    if len(run.jobs) == 1:
        return {**spec, "backoffLimit": 0}
    # With `backoffLimit`, one pod's failure would delete the others, and their logs with them.
    count = len(run.jobs)
    return {
        **spec,
        "completionMode": "Indexed",
        "completions": count,
        "parallelism": count,
        "backoffLimitPerIndex": 0,
    }


def _pod(run: RunRecord, place: PodPlace, launch: Launch, resources: Resources) -> Object:
    name, (volumes, mounts) = object_name(run), _volumes(run, place, launch)
    container = {**_container(run, launch), "volumeMounts": mounts, "resources": _resources(place, resources)}
    pod: Object = {
        "restartPolicy": "Always" if launch.serve else "Never",
        "terminationGracePeriodSeconds": launch.stop_seconds,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": volumes,
    }
    if affinity := _affinity(run, place):
        pod["affinity"] = affinity
    if place.gpu_resource:
        pod["tolerations"] = [{"key": place.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}]
    elif place.gpu_count:
        pod["resourceClaims"] = [{"name": "gpus", "resourceClaimTemplateName": name}]
    if launch.registry:
        pod["imagePullSecrets"] = [{"name": f"{name}-registry"}]
    if launch.max_seconds and not job_command(launch):
        pod["activeDeadlineSeconds"] = launch.max_seconds
    return pod


def _container(run: RunRecord, launch: Launch) -> Object:
    secret, (uid, gid) = object_name(run), [*user_ids(launch.user or ""), None][:2]
    security = {"runAsUser": uid, "runAsGroup": gid, "privileged": launch.privileged or None}
    address = {"fieldRef": {"fieldPath": "status.podIP"}}
    container: Object = {
        "name": CONTAINER,
        "image": launch.image,
        # A terminal keeps the two streams in order, and makes programs flush each line.
        "tty": True,
        "env": [
            {
                "name": name,
                "valueFrom": {"secretKeyRef": {"name": secret, "key": f"env.{name}"}}
                if value is not None
                else address,
            }
            for name, value in _variables(run, launch).items()
        ],
        "securityContext": {key: value for key, value in security.items() if value is not None},
    }
    if job_command(launch):
        container["command"] = ["/bin/sh", f"{OWN_FILES}/start"]
        # As on a host, a stop is a Ctrl-C to every process. Kubernetes would signal only the first.
        container["lifecycle"] = {"preStop": {"exec": {"command": ["/bin/sh", "-c", "kill -INT -1 || :"]}}}
    elif launch.working_dir:
        container["workingDir"] = launch.working_dir
    if launch.serve:
        container["ports"] = [{"name": "http", "containerPort": launch.serve.port}]
        container["readinessProbe"] = _readiness(launch.serve)
    return container


def _variables(run: RunRecord, launch: Launch) -> dict[str, str | None]:
    """None stands for the pod's own address."""
    variables: dict[str, str | None] = (
        {"DSTACK_MPI_HOSTFILE": f"{SCRATCH}/hostfile"} if job_command(launch) else {}
    )
    variables |= {**launch.env, "DSTACK_NODES_IPS": None, "DSTACK_MASTER_NODE_IP": None}
    if not (run.pod and run.pod.gpu_vendor == "nvidia"):
        # CUDA images say `all`, which NVIDIA's runtime obeys although the pod has asked for none.
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    return variables


def _secret_data(run: RunRecord, launch: Launch) -> dict[str, str]:
    texts = {f"env.{name}": value for name, value in _variables(run, launch).items() if value is not None}
    data = _encoded(texts | own_files(run, launch))
    if sum(map(len, data.values())) * 3 // 4 > _SECRET_BYTES:
        raise GpufleetError(
            "`env` and `commands` exceed the 1 MiB of a Kubernetes Secret. Use `files` for the bulk."
        )
    return data


def _volumes(run: RunRecord, place: PodPlace, launch: Launch) -> tuple[list[Object], list[Object]]:
    # By path, which may be mounted only once: what the run itself puts at /dev/shm takes the place of ours.
    by_path: dict[str, Object] = {}
    if own := own_files(run, launch):
        items = [{"key": name, "path": name} for name in own]
        secret = {"secretName": object_name(run), "items": items, "defaultMode": 0o555}
        by_path[OWN_FILES] = {"name": "own", "secret": secret}
        by_path[SCRATCH] = {"name": "scratch", "emptyDir": {"medium": "Memory"}}
    if launch.shm_gb or launch.claim.gpus:
        size = {"sizeLimit": _amount(launch.shm_gb * 2**30)} if launch.shm_gb else {}
        by_path["/dev/shm"] = {"name": "shm", "emptyDir": {"medium": "Memory", **size}}
    for index, mount in enumerate(launch.mounts):
        by_path[mount.path] = {"name": f"host-{index}", "hostPath": {"path": mount.host_path}}
    # A claim that is listed twice among a pod's volumes keeps it from starting.
    claims = [each.claim for each in place.claims]
    for each in place.claims:
        source = {"claimName": each.claim, "readOnly": each.read_only}
        by_path[each.path] = {"name": f"claim-{claims.index(each.claim)}", "persistentVolumeClaim": source}
    return (
        list({volume["name"]: volume for volume in by_path.values()}.values()),
        [{"name": volume["name"], "mountPath": path} for path, volume in by_path.items()],
    )


def _resources(place: PodPlace, resources: Resources) -> Object:
    requests, limits = bounds(resources)
    # Kubernetes would take a limit that stands alone for the request too.
    requests = dict.fromkeys(limits, 0.0) | requests
    if place.gpu_resource:
        requests[place.gpu_resource] = limits[place.gpu_resource] = place.gpu_count
    return {
        "requests": {key: _amount(value) for key, value in requests.items()},
        "limits": {key: _amount(value) for key, value in limits.items()},
        **({"claims": [{"name": "gpus"}]} if place.gpu_count and not place.gpu_resource else {}),
    }


def _affinity(run: RunRecord, place: PodPlace) -> Object:
    affinity: Object = {}
    if place.selectors:
        terms = [{"matchExpressions": _expressions(each)} for each in place.selectors]
        affinity["nodeAffinity"] = {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}
        }
    if len(run.jobs) > 1:
        apart = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {ATTEMPT_LABEL: run.job.id}}}
        wish = {"weight": 100, "podAffinityTerm": apart}
        affinity["podAntiAffinity"] = {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}
    return affinity


def _expressions(selector: Selector) -> list[Object]:
    wanted = [
        {"key": key, "operator": "In", "values": values} if values else {"key": key, "operator": "Exists"}
        for key, values in selector.items()
    ]
    return [*wanted, *without_partitions(selector)]


def _readiness(serve: Serve) -> Object:
    if not serve.probes:
        return {"tcpSocket": {"port": serve.port}, "periodSeconds": 2}
    probe = serve.probes[0]
    path = probe.url if probe.method == "GET" else f"{probe.url.removesuffix(CHAT_PATH)}/models"
    headers = [{"name": name, "value": value} for name, value in probe.headers]
    return {
        "httpGet": {"port": serve.port, "path": path, "httpHeaders": headers},
        "periodSeconds": max(1, round(probe.interval_seconds)),
        "timeoutSeconds": max(1, round(probe.timeout_seconds)),
        "successThreshold": probe.ready_after,
        # Kubernetes cannot stop probing, but can be told never to give up.
        "failureThreshold": 2**31 - 1 if probe.until_ready else 3,
    }


def _docker_config(launch: Launch) -> str:
    assert launch.registry and launch.image  # noqa: PT018
    login = {"username": launch.registry.username, "password": launch.registry.password}
    return json.dumps({"auths": {login_key(registry_of(launch.image)): login}})


def _encoded(texts: Mapping[str, str]) -> dict[str, str]:
    return {
        key: base64.b64encode(text.encode(errors="surrogateescape")).decode() for key, text in texts.items()
    }


def _amount(value: float) -> str:
    return str(round(value))
