"""Looking up the objects of jobs, and their logs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader
from typing import cast

from gpufleet.planning.kubernetes.manifests import ATTEMPT_LABEL, object_name
from gpufleet.planning.kubernetes.objects import CONTAINER, Object, container_of, event_time, seconds
from gpufleet.planning.kubernetes.states import Evidence, needs_events, pod_of
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet_providers.kubernetes.kubectl import TIMEOUT_SECONDS, Denied, Kubectl, NotFound

_CHUNK_BYTES = 2**18
_RESTART_BYTES = 2**40
"""A container that starts again has a new log. Its offsets begin this far after those of the one before."""
_NEVER = 2.0**40


@dataclass(frozen=True)
class Pods:
    """Those of gpufleet in one namespace, at one moment."""

    kubectl: Kubectl
    items: Sequence[Object]
    version: str
    timeout: float

    @classmethod
    def look(cls, kubectl: Kubectl, run: RunRecord | None = None, timeout: float = TIMEOUT_SECONDS) -> "Pods":
        selector = f"{ATTEMPT_LABEL}={run.job.id}" if run else ATTEMPT_LABEL
        found = kubectl.get(kubectl.path("pods", labelSelector=selector), timeout)
        return cls(kubectl, found["items"], found["metadata"]["resourceVersion"], timeout)

    def of(self, run: RunRecord, job: JobRecord) -> Object | None:
        own = [pod for pod in self.items if pod["metadata"]["labels"][ATTEMPT_LABEL] == run.job.id]
        return pod_of([each.id for each in run.jobs].index(job.id), own)

    def evidence(self, run: RunRecord, job: JobRecord) -> Evidence:
        """Fetch whatever else it takes to tell a job's state. For a pod that runs or has run, that is nothing."""
        pod = self.of(run, job)
        if job.finished or not needs_events(pod):
            return Evidence(None, pod)
        workload = None
        if pod is None:
            with suppress(NotFound):
                path = self.kubectl.path("deployments" if run.replica else "jobs", object_name(run))
                workload = self.kubectl.get(path, self.timeout)
        subject = pod or workload
        return Evidence(workload, pod, self.events(subject["metadata"]["name"]) if subject else [])

    def events(self, name: str) -> list[Object]:
        with suppress(Denied):
            found = self.kubectl.items("events", self.timeout, fieldSelector=f"involvedObject.name={name}")
            return sorted(found, key=event_time)
        return []

    def wait_for_change(self, most_seconds: int) -> bool:
        """Return False if the cluster would not say."""
        query = {"watch": 1, "resourceVersion": self.version, "timeoutSeconds": most_seconds}
        path = self.kubectl.path("pods", "", everywhere=False, labelSelector=ATTEMPT_LABEL, **query)
        command = self.kubectl.command("get", "--raw", path, f"--request-timeout={most_seconds + 10}s")
        line = self.kubectl.first_line(command)
        return not line or json.loads(line)["type"] != "ERROR"


def read_log(kubectl: Kubectl, pod: Object, offset: int, follow: bool) -> Iterator[tuple[int, bytes]]:
    position = _first_offset(pod)
    # A pod that has been replaced counts its restarts afresh.
    offset = offset if offset < position + _RESTART_BYTES else position
    with kubectl.reading(_logs(kubectl, pod, f"--follow={str(follow).lower()}")) as output:
        while chunk := cast(BufferedReader, output).read1(_CHUNK_BYTES):
            position += len(chunk)
            if position > offset:
                yield position, chunk[-(position - offset) :]


def log_index(kubectl: Kubectl, pod: Object) -> list[tuple[float, int]]:
    index, position, second = [], _first_offset(pod), b""
    with kubectl.reading(_logs(kubectl, pod, "--timestamps")) as output:
        at_start = True
        while line := output.readline(_CHUNK_BYTES):
            stamp, _, text = line.partition(b" ") if at_start else (second, b"", line)
            if stamp[:19] != second[:19]:
                with suppress(ValueError):
                    index.append((seconds(stamp.decode()) // 1, position))
            position, second, at_start = position + len(text), stamp, line.endswith(b"\n")
    # The size is told nowhere else.
    return [*index, (_NEVER, position)]


def _logs(kubectl: Kubectl, pod: Object, flag: str) -> list[str]:
    return kubectl.command("logs", pod["metadata"]["name"], f"--container={CONTAINER}", flag)


def _first_offset(pod: Object) -> int:
    return int(container_of(pod).get("restartCount", 0)) * _RESTART_BYTES
