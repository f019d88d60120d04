"""The objects of a teardown job that runs as a CronJob."""

import hashlib
import re
import shlex

from gpufleet.errors import GpufleetError
from gpufleet.planning.kubernetes.objects import CONTAINER, Object, own_metadata
from gpufleet.records.kubernetes import Namespace

_CLAIM = "/gpufleet/claim"
HOME = f"{_CLAIM}/home"

_PASS_SECONDS = 1800
"""A pass that hangs would otherwise keep all later ones from starting."""
_GROUP = 65534


def cron_name(project_id: str, job: str) -> str:
    """`job` is `project/stack/name`. Other teams may use the namespace, and those names too."""
    digest = hashlib.sha256(f"{project_id} {job}".encode()).hexdigest()[:8]
    return f"gpufleet-{re.sub('[^a-z0-9]+', '-', job.rpartition('/')[2].lower())[:24].strip('-')}-{digest}"


def schedule(every_seconds: int) -> str:
    minutes, seconds = divmod(every_seconds, 60)
    if not seconds and minutes and 60 % minutes == 0:
        return f"*/{minutes} * * * *" if minutes < 60 else "0 * * * *"
    if not seconds and minutes and minutes % 60 == 0 and 24 * 60 % minutes == 0:
        return f"0 */{minutes // 60} * * *" if minutes < 24 * 60 else "0 0 * * *"
    raise GpufleetError(
        "A CronJob's `every` must be whole minutes that divide an hour, or hours that divide a day."
    )


def cron_manifests(
    name: str, namespace: Namespace, project: str, image: str, command: str, every_seconds: int
) -> tuple[Object, Object, Object]:
    """Return the claim that keeps its logs, the Secret without its `data`, and the CronJob."""

    def named(api_version: str, kind: str, **body: object) -> Object:
        return {"apiVersion": api_version, "kind": kind, "metadata": own_metadata(name, namespace), **body}

    words = shlex.join(["teardown", "visit", f"--project={project}", f"--every={every_seconds}s"])
    pod = _pod(name, image, f"{command} {words} </gpufleet/secret/briefing")
    job = {"backoffLimit": 0, "activeDeadlineSeconds": _PASS_SECONDS, "template": {"spec": pod}}
    cron = {"schedule": schedule(every_seconds), "concurrencyPolicy": "Forbid", "jobTemplate": {"spec": job}}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "12Gi"}}}
    return (
        named("v1", "PersistentVolumeClaim", spec=claim),
        named("v1", "Secret"),
        named("batch/v1", "CronJob", spec={**cron, "successfulJobsHistoryLimit": 1}),
    )


def _pod(name: str, image: str, script: str) -> Object:
    container = {
        "name": CONTAINER,
        "image": image,
        "command": ["/bin/sh", "-c", script.replace("$", "$$")],
        "env": [{"name": "GPUFLEET_HOME", "value": HOME}, {"name": "GPUFLEET_WATCH", "value": "0"}],
        "volumeMounts": [
            {"name": "home", "mountPath": _CLAIM},
            {"name": "secret", "mountPath": "/gpufleet/secret"},
        ],
    }
    return {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        # The image's user may not be root, and must be able to write to the claim.
        "securityContext": {"fsGroup": _GROUP, "fsGroupChangePolicy": "OnRootMismatch"},
        "containers": [container],
        "volumes": [
            {"name": "home", "persistentVolumeClaim": {"claimName": name}},
            {"name": "secret", "secret": {"secretName": name}},
        ],
    }
