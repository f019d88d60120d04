"""A namespace of a cluster, answering as a host's agent does, so that the same steps serve both."""

import time
import zlib
from collections.abc import Generator, Iterator
from contextlib import suppress
from importlib import resources
from typing import Any

from gpufleet.agent.access.settings import bare_key, user_server
from gpufleet.agent.ledger import ABORTED, STOPPED, Ending
from gpufleet.agent.protocol import Claim, Diagnostic, HostStatus, JobAccess, JobNotes, JobStatus, Launch
from gpufleet.hosts.client import Agent, HostError, Unreachable
from gpufleet.hosts.exchange import Frame, Supply
from gpufleet.hosts.transfer import Parcel
from gpufleet.planning.kubernetes.manifests import job_label, object_name
from gpufleet.planning.kubernetes.objects import Object, event_text, event_time, has_run
from gpufleet.planning.kubernetes.scripts import SCRATCH
from gpufleet.planning.kubernetes.states import Reading, read_job
from gpufleet.records.job import JobRecord
from gpufleet.records.kubernetes import Namespace
from gpufleet.records.run import RunRecord
from gpufleet_providers.kubernetes import files, pods, steering
from gpufleet_providers.kubernetes.kubectl import Kubectl, NotFound
from gpufleet_providers.kubernetes.pods import Pods
from gpufleet_providers.steps.context import Context

_BY_SIBLING = Ending(
    state="terminated", reason="terminated_by_server", message="Another node of the run has ended."
)
_SSH = f"{SCRATCH}/ssh"
_LOOK_AGAIN_SECONDS = 10
"""A pod that has not started may be held up by what no change of the pod tells, such as an event or the time."""
_LEAST_WAIT_SECONDS = 3
"""Each look starts a process, and a change ends the wait at once anyway."""
_STOP_SLACK_SECONDS = 60


class KubernetesAgent(Agent):
    """The project's records say which jobs to look for. Only `advance` and `wait` act unasked."""

    def __init__(self, context: Context, namespace: Namespace) -> None:
        self._context, self._store = context, context.store
        self.kubectl = Kubectl(context.store, namespace)

    def status(self, timeout: float = 10) -> HostStatus:
        return self._status(Pods.look(self.kubectl, timeout=timeout))[0]

    def wait(self, revision: int, timeout: float) -> HostStatus:
        deadline = time.monotonic() + timeout
        while True:
            found = Pods.look(self.kubectl)
            status, readings = self._status(found)
            if any(
                self.advance(each.status).state != each.status.state
                for each in readings
                if self._needs_help(each)
            ):
                return self.status()
            left = deadline - time.monotonic()
            if status.revision != revision or left <= 0:
                return status
            starting = any(not each.started_at for each in status.jobs)
            seconds = min(left, _LOOK_AGAIN_SECONDS) if starting else left
            if not found.wait_for_change(max(round(seconds), _LEAST_WAIT_SECONDS)):
                self._context.pause(1)

    def job(self, job_id: str) -> JobStatus | None:
        reading = self._read(job_id)
        return reading.status if reading else None

    def advance(self, status: JobStatus) -> JobStatus:
        found = self._find(status.job_id)
        if found is None or status.state == "terminating":
            return status
        run, job = found
        healthy = status.state == "running" and not status.message
        if healthy or (reading := self._read(job.id)) is None:
            return status
        if reading.status.finished and self._pod(run, job) is None:
            steering.note_loss(self._context, run, job, reading)
        elif reading.doom:
            return self._end(run, job, reading.doom)
        elif self._needs_help(reading):
            self.proceed(job.id)
            return self.job(job.id) or status
        return reading.status

    def submit(self, launch: Launch) -> JobStatus:
        run, job = self._require(launch.job_id)
        if run.replica is None:
            self.kubectl.patch("job", object_name(run), {"spec": {"suspend": False}})
        return JobStatus(job.id, "submitted", launch.claim, time.time(), name=job.name)

    def proceed(self, job_id: str) -> None:
        run, job = self._require(job_id)
        if failure := steering.let_go(self._context, self.kubectl, run, job):
            self._end(run, job, failure)

    def stop(self, job_id: str, abort: bool = False) -> JobStatus:
        found = self._find(job_id)
        if found is None:  # Another command has collected it meanwhile.
            return JobStatus(job_id, "terminated", Claim(), time.time())
        if (status := self.job(job_id)) and status.finished:
            return status
        by_sibling = found[0].ending and not found[0].stop_requested
        return self._end(*found, _BY_SIBLING if by_sibling else ABORTED if abort else STOPPED)

    def read_log(self, job_id: str, offset: int = 0, follow: bool = False) -> Iterator[tuple[int, bytes]]:
        found = self._find(job_id)
        pod = self._pod(*found) if found else None
        if pod and has_run(pod):
            # Another command may have saved the log just now, and deleted the pod.
            with suppress(NotFound):
                yield from pods.read_log(self.kubectl, pod, offset, follow)

    def notes(self, job_id: str) -> JobNotes:
        if (found := self._find(job_id)) is None:
            return JobNotes()
        look = Pods.look(self.kubectl, found[0])
        pod = look.of(*found)
        events = look.events(pod["metadata"]["name"] if pod else object_name(found[0]))
        # A deadline is how a pod is stopped, and the job's own ending says why.
        events = [event for event in events if event.get("reason") != "DeadlineExceeded"]
        told = [Diagnostic(event_time(event), event_text(event)) for event in events]
        return JobNotes(told, pods.log_index(self.kubectl, pod) if pod and has_run(pod) else [])

    def forget(self, job_id: str) -> None:
        """The jobs of a run share their objects, which go when no other job's log is still in them."""
        found = self._find(job_id)
        if not any(j.sent and not j.collected and j.id != job_id for j in (found[0].jobs if found else ())):
            steering.delete_objects(self.kubectl, job_label(job_id))

    def release(self, job_id: str) -> None:
        self.forget(job_id)

    def open_access(self, job_id: str, public_key: str) -> JobAccess:
        private, public = self._store.keys.derive_ssh_keys(f"pod {job_id}")
        config = user_server(_SSH, [f"Subsystem sftp internal-sftp -d {_SSH}/work"])
        script, keys = (
            resources.files(__package__).joinpath("sshd.sh").read_text(),
            f"{bare_key(public_key)}\n{private}",
        )
        folder = self.kubectl.script(self.pod_name(job_id), script, config, supply=[keys.encode()])
        return JobAccess("gpufleet", bare_key(public), folder.rstrip("\n"))

    def access_command(self, job_id: str) -> list[str]:
        return self.kubectl.in_pod(self.pod_name(job_id), [f"{_SSH}/serve"])

    def lay(self, job_id: str, parcel: Parcel) -> None:
        files.lay(self.kubectl, self.pod_name(job_id), parcel, lambda _: self._context.pause(0))

    def pod_name(self, job_id: str) -> str:
        return str(self.running_pod(job_id)["metadata"]["name"])

    def running_pod(self, job_id: str) -> Object:
        run, job = self._require(job_id)
        pod = self._pod(run, job)
        if pod is None or pod["status"].get("phase") != "Running":
            raise HostError(f"{job.name} is not running, so there is nothing to connect to.")
        return pod

    def converse(
        self, call: str, arguments: dict[str, Any], silence_seconds: float = 0, supply: Supply | None = None
    ) -> Generator[tuple[Frame, bytes], None, None]:
        if call != "send_path":
            raise HostError(f"Pods have no agent, and so no {call.replace('_', ' ')}.")
        pieces = files.fetch(self.kubectl, self.pod_name(arguments["job_id"]), arguments["path"])
        yield from (({}, piece) for piece in pieces)

    def _call(
        self,
        call: str,
        arguments: dict[str, Any],
        silence_seconds: float = 0,
        total_seconds: float | None = None,
    ) -> Any:
        return list(self.converse(call, arguments))

    def _status(self, found: Pods) -> tuple[HostStatus, list[Reading]]:
        now, jobs = time.time(), self._store.runs.jobs_on(self.kubectl.namespace.instance_id)
        asked = [(run, job) for run, job in jobs if job.sent and not job.collected]
        readings = [r for run, job in asked if (r := read_job(run, job, found.evidence(run, job), now))]
        statuses = [each.status for each in readings]
        facts = [(each.job_id, each.state, each.ready, each.message, each.serving) for each in statuses]
        return HostStatus(now, zlib.crc32(repr(facts).encode()), jobs=statuses), readings

    def _read(self, job_id: str) -> Reading | None:
        found = self._find(job_id)
        return found and read_job(*found, Pods.look(self.kubectl, found[0]).evidence(*found), time.time())

    def _needs_help(self, reading: Reading) -> bool:
        """The pods of a run on several nodes are let go together, by whoever collects that run."""
        status, found = reading.status, self._find(reading.status.job_id)
        alone = found is not None and len(found[0].jobs) == 1
        return bool(reading.doom or (alone and status.ready and status.state == "submitted"))

    def _end(self, run: RunRecord, job: JobRecord, ending: Ending) -> JobStatus:
        grace = steering.end(self._context, self.kubectl, run, job, ending)
        deadline = time.monotonic() + grace + _STOP_SLACK_SECONDS
        while (status := self.job(job.id)) and not status.finished:
            if time.monotonic() > deadline:
                raise Unreachable(
                    f"The node of {job.name} has not confirmed that its pod has ended. "
                    "If that node is gone for good, delete it with kubectl."
                )
            self._context.pause(0.5)
        return status or JobStatus(job.id, ending["state"], job.claim or Claim(), time.time())

    def _pod(self, run: RunRecord, job: JobRecord) -> Object | None:
        return Pods.look(self.kubectl, run).of(run, job)

    def _find(self, job_id: str) -> tuple[RunRecord, JobRecord] | None:
        jobs = self._store.runs.jobs_on(self.kubectl.namespace.instance_id)
        return next(((run, job) for run, job in jobs if job.id == job_id), None)

    def _require(self, job_id: str) -> tuple[RunRecord, JobRecord]:
        if found := self._find(job_id):
            return found
        raise HostError("The job has ended.")
