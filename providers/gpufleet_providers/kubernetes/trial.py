"""Running a CronJob once, now, to see whether it works."""

import time
from contextlib import suppress
from uuid import uuid4

from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError
from gpufleet.planning.kubernetes.objects import container_of, has_ended
from gpufleet_providers.kubernetes.kubectl import Kubectl
from gpufleet_providers.steps.context import Context

_TRIAL_SECONDS = 600
_BAD_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")


def run_once(context: Context, kubectl: Kubectl, cron_job: str) -> str:
    """Return the output of its pod, whatever its exit code. Raises if the pod does not run."""
    name, deadline = f"{cron_job}-{uuid4().hex[:6]}", time.monotonic() + _TRIAL_SECONDS
    kubectl.run("create", "job", name, f"--from=cronjob/{cron_job}")
    try:
        while time.monotonic() < deadline:
            for pod in kubectl.items("pods", labelSelector=f"job-name={name}"):
                if has_ended(pod):
                    return kubectl.run("logs", pod["metadata"]["name"]).decode(errors="replace")
                waiting = container_of(pod).get("state", {}).get("waiting", {})
                if waiting.get("reason") in _BAD_IMAGE:
                    raise GpufleetError(
                        f"The `image` of {cron_job} cannot be pulled: {waiting.get('message')}"
                    )
            context.pause(1)
        raise GpufleetError(
            f"The first pod of {cron_job} did not finish in {_TRIAL_SECONDS} s. `kubectl get events` tells why."
        )
    finally:
        with suppress(HostError):
            kubectl.run("delete", "job", name, "--wait=false")
