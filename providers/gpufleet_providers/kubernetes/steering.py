"""What a host's agent would do for a job by itself: letting it start, ending it, and clearing up."""

import json
import time
from contextlib import suppress
from datetime import timedelta

from gpufleet.agent.endings import failure
from gpufleet.agent.ledger import Ending
from gpufleet.bundles.keeping import kept
from gpufleet.bundles.progress import Meter, size_text
from gpufleet.hosts.errors import HostError, Unreachable
from gpufleet.planning.kubernetes.manifests import ATTEMPT_LABEL, RUN_LABEL, job_label
from gpufleet.planning.kubernetes.objects import annotations, container_of, has_ended, has_run
from gpufleet.planning.kubernetes.scripts import SCRATCH, go_ahead
from gpufleet.planning.kubernetes.states import ENDING, STARTED, Reading
from gpufleet.records.base import utc_now
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.locks import LockHeld
from gpufleet_providers.kubernetes import files
from gpufleet_providers.kubernetes.kubectl import CommandFailed, Denied, Kubectl, NotFound
from gpufleet_providers.kubernetes.pods import Pods
from gpufleet_providers.steps.context import Context

_KINDS = "jobs,deployments,replicasets,pods,services,secrets"
_CLEARING = timedelta(days=1)
"""For how long a silent cluster keeps a finished run's stack. One that is gone must not keep it for ever."""
# The second name stays when the job has taken the first, and tells that this container has had its turn.
_GO = f'cd {SCRATCH} && cat >draft && ln draft "gone.$1" && mv draft go'
_HAS_GONE = f'[ ! -e "{SCRATCH}/gone.$1" ] || echo yes'


def let_go(context: Context, kubectl: Kubectl, run: RunRecord, job: JobRecord) -> Ending | None:
    """Send a gated pod its files and its peers' addresses, once. Returns how to end it if that cannot be done."""
    lock = f"the start of {job.name} {job.id[:8]}"
    with suppress(LockHeld, NotFound):
        with context.hold(lock, wait=False):
            ending = _let_go(context, kubectl, run, job)
        context.store.locks.discard(lock)
        return ending
    return None


def _let_go(context: Context, kubectl: Kubectl, run: RunRecord, job: JobRecord) -> Ending | None:
    found = Pods.look(kubectl, run)
    peers = [found.of(run, peer) for peer in run.jobs]
    addresses = [address for peer in peers if peer and (address := peer["status"].get("podIP"))]
    pod = found.of(run, job)
    if pod is None or len(addresses) < len(peers) or "running" not in container_of(pod).get("state", {}):
        return None
    name, restarts = pod["metadata"]["name"], str(container_of(pod)["restartCount"])
    if not kubectl.script(name, _HAS_GONE, restarts):
        try:
            variables = _send_files(context, kubectl, name, run.bundle, job.name) if run.bundle else {}
        except CommandFailed as error:
            return failure("executor_error", f"Its files could not be laid down. {error}")
        text = go_ahead(run, [peer.id for peer in run.jobs].index(job.id), addresses, variables)
        # A job that is over at once takes this command with it.
        try:
            kubectl.script(name, _GO, restarts, supply=[text.encode()])
        except CommandFailed as error:
            if not str(error).endswith("exit code 137"):
                return failure("executor_error", f"It could not be told to start. {error}")
    kubectl.patch("pod", name, {"metadata": {"annotations": {STARTED: f"{restarts} {time.time():.0f}"}}})
    return None


def end(context: Context, kubectl: Kubectl, run: RunRecord, job: JobRecord, ending: Ending) -> int:
    """Have a job end, keeping its pod for the log. Returns for how many seconds it may linger."""
    pod = Pods.look(kubectl, run).of(run, job)
    if pod is None or not has_run(pod):
        # Nothing in the cluster could tell this ending. Its objects go when it is collected.
        _record(context, run, job, ending)
        if len(run.jobs) == 1:
            kubectl.run("delete", "jobs,deployments", f"--selector={job_label(job.id)}", "--wait=false")
        return 0
    name = pod["metadata"]["name"]
    if has_ended(pod) and not run.replica:
        return 0
    with suppress(NotFound):
        if run.replica:
            _disown(kubectl, run)
        # A pod that has passed its deadline is stopped with its grace period, and stays.
        why = {} if ENDING in annotations(pod) else {ENDING: json.dumps(ending)}
        kubectl.patch("pod", name, {"metadata": {"annotations": why}, "spec": {"activeDeadlineSeconds": 1}})
    if ending["state"] == "aborted":
        with suppress(HostError):
            kubectl.script(name, "kill -KILL -1")
    return int(pod["spec"].get("terminationGracePeriodSeconds", 0))


def note_loss(context: Context, run: RunRecord, job: JobRecord, reading: Reading) -> None:
    """Record what is missing of a job that has ended and has no pod."""
    gap, unknown = "its pod was deleted before the log was collected", reading.outcome_unknown
    if not job.finished:
        context.store.runs.change(
            run, lambda r: r.with_job(job.id, lambda j: j.but(log_gap=gap, outcome_unknown=unknown))
        )


def delete_objects(kubectl: Kubectl, selector: str) -> None:
    kubectl.run("delete", _KINDS, f"--selector={selector}", "--wait=false")
    # Only some vendors need one, and an older cluster has no such kind.
    with suppress(HostError):
        kubectl.run("delete", "resourceclaimtemplates", f"--selector={selector}", "--wait=false")


def delete_leftovers(context: Context, run: RunRecord) -> None:
    """A run that is stopped while it is being declared may get objects after it has become history."""
    assert run.pod is not None
    try:
        with suppress(Denied):
            delete_objects(Kubectl(context.store, run.pod.namespace), f"{RUN_LABEL}={run.id}")
    except Unreachable as error:
        if utc_now() < (run.outcome.finished_at or run.submitted_at) + _CLEARING:
            raise Unreachable(f"{run.name} may have left objects, so this is tried again. {error}") from None


def _send_files(context: Context, kubectl: Kubectl, pod: str, bundle_id: str, name: str) -> dict[str, str]:
    parcel, meter, done = kept(context.store, bundle_id), Meter(context.say, f"{name}: sending files"), 0

    def progress(size: int) -> None:
        nonlocal done
        context.pause(0)
        meter(done := done + size)

    variables = files.lay(kubectl, pod, parcel, progress)
    context.say(f"{name}: sent {size_text(done)} of files")
    return variables


def _disown(kubectl: Kubectl, run: RunRecord) -> None:
    """Remove what would replace a replica's pod, and leave the pod."""
    for kind in ("deployments", "replicasets"):
        kubectl.run("delete", kind, f"--selector={ATTEMPT_LABEL}={run.job.id}", "--cascade=orphan")


def _record(context: Context, run: RunRecord, job: JobRecord, ending: Ending) -> None:
    state, reason, message = ending["state"], ending["reason"], ending.get("message") or ""
    context.store.runs.change(
        run, lambda r: r.with_job(job.id, lambda j: j.ended(state, reason, message, utc_now()))
    )
