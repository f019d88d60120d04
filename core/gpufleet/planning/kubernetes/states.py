"""What the objects in a cluster say of a job, in the words that a host's agent would use."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from gpufleet.agent.endings import after_exit, failure, timed_out
from gpufleet.agent.ledger import Ending
from gpufleet.agent.protocol import Claim, JobStatus, Serving
from gpufleet.agent.runtime import Exit
from gpufleet.planning.kubernetes.manifests import GATED
from gpufleet.planning.kubernetes.objects import (
    Object,
    age,
    annotations,
    condition,
    container_of,
    has_ended,
    has_run,
    last_exit,
    seconds,
)
from gpufleet.records.job import JobRecord
from gpufleet.records.run import NO_CAPACITY, RunRecord

ENDING = "gpufleet/ending"
"""On a pod that was told to end: why."""
STARTED = "gpufleet/started"
"""On a gated pod: the container's restart count, and the time, when it was last let go."""
WAITING_FOR_A_NODE = "Waiting for a node"
PATIENCE_SECONDS = 300
"""For how long a pod may fail to start for a cause that might pass."""

_STARTS = 2
"""How often a replica that has never been ready may end. Kubernetes pauses for 10 s and more between starts."""
_INDEX = "batch.kubernetes.io/job-completion-index"
_INTERRUPTED = "instance_unreachable"
_STARTING = ("ContainerCreating", "PodInitializing", None)
_FOR_GOOD = re.compile(
    r"not found|unauthorized|denied|forbidden|manifest unknown|no match for platform|no space left|"
    r"no basic auth|invalid reference|couldn't parse image|runAsNonRoot",
    re.IGNORECASE,
)
_POLICY = re.compile(r"forbidden|denied|is invalid")
_NO_CLAIM = re.compile(r'persistentvolumeclaim "[^"]+" (not found|is being deleted)')
_CACHE_SECONDS = 15
"""The scheduler may not have heard yet of a claim that is new."""


@dataclass(frozen=True)
class Evidence:
    workload: Object | None
    """The Job or Deployment."""
    pod: Object | None
    events: Sequence[Object] = field(default_factory=list)
    """The pod's or, with no pod, its maker's. Oldest first."""


@dataclass(frozen=True)
class Reading:
    status: JobStatus
    doom: Ending | None = None
    """How to end a job that will never start, although Kubernetes would go on trying."""
    outcome_unknown: bool = False


def pod_of(rank: int, pods: Sequence[Object]) -> Object | None:
    """Pick from the pods of one attempt. A Deployment may have had several, of which the latest counts."""
    own = [pod for pod in pods if annotations(pod).get(_INDEX, "0") == str(rank)]
    return max(
        own, key=lambda p: (ENDING in annotations(p), p["metadata"]["creationTimestamp"]), default=None
    )


def needs_events(pod: Object | None) -> bool:
    """Whether only events can tell what is holding a job up."""
    return pod is None or (bool(pod["spec"].get("nodeName")) and not has_run(pod))


def read_job(run: RunRecord, job: JobRecord, found: Evidence, now: float) -> Reading | None:
    """Return None for a job that the cluster has not been told to start."""
    submitted = job.accepted_at.timestamp() if job.accepted_at else now
    base = JobStatus(job.id, "submitted", job.claim or Claim(), submitted, name=job.name)
    if job.started_at:
        base = replace(base, started_at=job.started_at.timestamp(), log_bytes=1)
    if job.finished:
        ending = Ending(
            state=job.state, reason=job.reason or "", message=job.message, exit_code=job.exit_code
        )
        return Reading(_ended(base, ending, job.finished_at.timestamp() if job.finished_at else now))
    if found.pod is None:
        return _without_pod(run, job, base, found, now)
    pod = found.pod
    if run.replica and not (pod["status"].get("phase") == "Failed" and ENDING in annotations(pod)):
        return _replica(run, job, base, found, now)
    if has_ended(pod):
        return Reading(_finished(_with_start(base, pod), pod, now))
    return _under_way(run, base, found, now)


def _without_pod(
    run: RunRecord, job: JobRecord, base: JobStatus, found: Evidence, now: float
) -> Reading | None:
    workload = found.workload
    if workload is None or workload["spec"].get("suspend"):
        text = "Its objects were deleted or suspended in the cluster, so its outcome is unknown."
        lost = _ended(base, failure("executor_error", text), now)
        return Reading(lost, outcome_unknown=True) if job.accepted_at else None
    told, rank = workload.get("status", {}), run.jobs.index(job)
    if workload["kind"] == "Job":
        if _lists(told.get("completedIndexes"), rank) or (len(run.jobs) == 1 and told.get("succeeded")):
            done = Ending(state="done", reason="done_by_runner", exit_code=0)
            return Reading(_ended(replace(base, log_bytes=1), done, now))
        if _lists(told.get("failedIndexes"), rank) or (len(run.jobs) == 1 and told.get("failed")):
            text = "Its pod was deleted or evicted before it succeeded."
            return Reading(_ended(replace(base, log_bytes=1), failure(_INTERRUPTED, text), now))
    refusals = [event["message"] for event in found.events if event.get("reason") == "FailedCreate"]
    refusals += [
        each["message"] for each in told.get("conditions", []) if each.get("reason") == "FailedCreate"
    ]
    if not refusals:
        return Reading(replace(base, message="Waiting for Kubernetes to create its pod"))
    if "exceeded quota" in refusals[-1]:
        return _waiting(run, base, refusals[-1], now)
    text = f"Kubernetes refuses its pod: {refusals[-1]}"
    # An admission webhook that is down for a moment fails a creation too.
    hopeless = _POLICY.search(refusals[-1]) or age(workload, now) > PATIENCE_SECONDS
    doom = failure("creating_container_error", text) if hopeless else None
    return Reading(replace(base, message=text), doom)


def _under_way(run: RunRecord, base: JobStatus, found: Evidence, now: float) -> Reading:
    assert found.pod is not None
    pod = found.pod
    state, base = container_of(pod).get("state", {}), _with_start(base, pod)
    if ENDING in annotations(pod) or pod["metadata"].get("deletionTimestamp"):
        return Reading(replace(base, state="terminating"))
    if not pod["spec"].get("nodeName"):
        why = condition(pod, "PodScheduled").get("message")
        if (missing := _NO_CLAIM.search(why or "")) and age(pod, now) > _CACHE_SECONDS:
            return Reading(base, failure("volume_error", f"It cannot have its volume: {missing[0]}."))
        return _waiting(run, base, why, now) if why else Reading(replace(base, message="Being scheduled"))
    if "running" in state or "terminated" in state:
        if _let_go_at(pod) is not None or "terminated" in state:
            return Reading(replace(base, state="running", ready=True))
        waits_for = "the other pods" if run.jobs[1:] else "its files"
        return Reading(
            replace(base, ready=bool(pod["status"].get("podIP")), message=f"Waiting for {waits_for}")
        )
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _STARTING:
        latest = found.events[-1] if found.events else {}
        told = (
            latest.get("message")
            if latest.get("type") == "Warning" or latest.get("reason") == "Pulling"
            else None
        )
        return Reading(
            replace(base, state="pulling", message=told or f"Starting on {pod['spec']['nodeName']}")
        )
    # While it backs off, an older kubelet no longer says why the pull failed.
    causes = [e["message"] for e in found.events if e.get("message", "").startswith("Failed to pull")]
    text = causes[-1] if causes else f"{waiting['reason']}: {waiting.get('message', '')}"
    hopeless = _FOR_GOOD.search(text) or age(pod, now) > PATIENCE_SECONDS
    doom = failure("creating_container_error", text) if hopeless else None
    return Reading(replace(base, state="pulling", message=text), doom)


def _waiting(run: RunRecord, base: JobStatus, why: str, now: float) -> Reading:
    why = why.partition(" preemption:")[0].replace(" no new claims to deallocate,", "")
    overdue = run.wait_until is not None and now > run.wait_until.timestamp() and not base.started_at
    doom = failure(NO_CAPACITY, f"Its `retry` duration ran out. {why}") if overdue else None
    return Reading(replace(base, message=f"{WAITING_FOR_A_NODE}: {why}"), doom)


def _replica(run: RunRecord, job: JobRecord, base: JobStatus, found: Evidence, now: float) -> Reading:
    assert found.pod is not None
    pod = found.pod
    container = container_of(pod)
    ready = condition(pod, "Ready").get("status") == "True" and ENDING not in annotations(pod)
    was_ready = ready or bool(job.serving and job.serving.was_ready)
    port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
    base = replace(
        base, serving=Serving(ready, was_ready, container.get("restartCount", 0), f"localhost:{port}")
    )
    exited = last_exit(pod)
    if not exited or ENDING in annotations(pod):
        return _under_way(run, base, found, now)
    ending = _after_exit(exited)
    if not was_ready and container["restartCount"] + ("running" not in container["state"]) >= _STARTS:
        text = f"It ended before it was ready. {ending.get('message') or 'The job exited with code 0.'}"
        reason = ending["reason"] if exited["exitCode"] else "container_exited_with_error"
        doom = Ending(state="failed", reason=reason, message=text, exit_code=exited["exitCode"])
        return Reading(replace(_with_start(base, pod), state="running", message=text), doom)
    if "running" in container["state"]:
        return _under_way(run, base, found, now)
    return Reading(
        replace(base, state="running", message=f"Restarting. {ending.get('message') or ''}".strip())
    )


def _finished(base: JobStatus, pod: Object, now: float) -> JobStatus:
    exited = last_exit(pod) or {}
    ending = _imposed_ending(pod) or _after_exit(exited or {"exitCode": 0})
    if ending["reason"] in ("done_by_runner", "container_exited_with_error") and exited.get("startedAt"):
        # A gated job may be over before its pod has been told when it was let go.
        base = replace(base, started_at=base.started_at or seconds(exited["startedAt"]))
    if exited and base.started_at:  # Otherwise the code is not the job's.
        ending.setdefault("exit_code", exited["exitCode"])
    return _ended(base, ending, seconds(exited["finishedAt"]) if exited.get("finishedAt") else now)


def _imposed_ending(pod: Object) -> Ending | None:
    told, disruption = pod["status"], condition(pod, "DisruptionTarget").get("message")
    if requested := annotations(pod).get(ENDING):
        return cast(Ending, json.loads(requested))
    if told["phase"] == "Succeeded":
        return None
    if told.get("reason") == "DeadlineExceeded":
        return timed_out(pod["spec"]["activeDeadlineSeconds"])
    if disruption or told.get("reason") or not last_exit(pod):
        why = told.get("message") or disruption or told.get("reason") or "It gave no reason."
        return failure(_INTERRUPTED, f"Kubernetes ended its pod. {why}")
    return failure(_INTERRUPTED, "Its pod was deleted.") if pod["metadata"].get("deletionTimestamp") else None


def _after_exit(exited: Object) -> Ending:
    told = re.fullmatch(r"gpufleet (\w+) (.*)", exited.get("message", ""), re.DOTALL)
    if told:
        state = "failed" if told[1].endswith("error") else "terminated"
        return Ending(state=state, reason=told[1], message=told[2], exit_code=exited["exitCode"])
    if exited.get("reason") in ("StartError", "ContainerCannotRun"):
        return failure("creating_container_error", f"The container did not start: {exited.get('message')}")
    return after_exit(Exit(exited["exitCode"], 1, out_of_memory=exited.get("reason") == "OOMKilled"), None)


def _with_start(base: JobStatus, pod: Object) -> JobStatus:
    return replace(base, started_at=base.started_at or _let_go_at(pod), log_bytes=int(has_run(pod)))


def _let_go_at(pod: Object) -> float | None:
    """Return when the container that the pod has now began the job's commands."""
    container = container_of(pod)
    if GATED in annotations(pod):
        restarts, _, at = annotations(pod).get(STARTED, "").partition(" ")
        return float(at) if restarts == str(container.get("restartCount")) else None
    state = container.get("state", {})
    started = (state.get("running") or state.get("terminated") or {}).get("startedAt")
    # A container that could not be started gives the year 1970.
    return (seconds(started) or None) if started else None


def _ended(base: JobStatus, ending: Ending, at: float) -> JobStatus:
    return replace(
        base,
        state=ending["state"],
        reason=ending.get("reason"),
        message=ending.get("message"),
        exit_code=ending.get("exit_code"),
        finished_at=at,
    )


def _lists(indexes: str | None, rank: int) -> bool:
    """Look in a list such as `1,3-5`."""
    spans = [span.split("-") for span in indexes.split(",")] if indexes else []
    return any(int(span[0]) <= rank <= int(span[-1]) for span in spans)
