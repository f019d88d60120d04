"""A run, with its attempts, its place in the queue and its story."""

from collections.abc import Callable
from datetime import datetime
from getpass import getuser
from typing import Any
from uuid import uuid4

from gpufleet.agent.protocol import FINAL_STATES
from gpufleet.errors import GpufleetError
from gpufleet.records.base import Record, Value
from gpufleet.records.fleet import Ceiling
from gpufleet.records.job import JobRecord
from gpufleet.records.kubernetes import PodPlace
from gpufleet.records.replicas import Membership, ServiceState

NO_CAPACITY = "failed_to_start_due_to_no_capacity"
INTERRUPTED = "interrupted_by_no_capacity"
HOST_LOST = ("instance_unreachable", INTERRUPTED)

WAITING = "Waiting."


KEPT_NOTES = 500

_EVENTS = {
    NO_CAPACITY: {"no-capacity"},
    **{reason: {"interruption", "error"} for reason in HOST_LOST},
}


class Note(Value):
    """A line of a run's story, for `logs -d`."""

    at: datetime
    text: str


class Repetition(Value):
    """When a run that has ended starts again."""

    retry_on: list[str] = []
    retry_seconds: int = 0
    cron: list[str] = []


class Wait(Value):
    """Why a run is in the queue."""

    reason: str
    not_before: datetime | None = None
    try_at: datetime
    """When to look again although no host has been freed, as stock may have come back."""
    tries: int = 0
    refused: bool = False
    """A rental has failed, so none is tried before `try_at`."""


class RunRecord(Record):
    name: str
    type: str = "task"
    user: str
    stack: str | None = None
    """The user's own Pulumi stack that declares it. None for the CLI's."""
    home: str | None = None
    """In a shared project, the home that submitted it, unless that is this one."""
    submitted_at: datetime
    resources: str = ""
    sealed_spec: str | None = None
    """Kept while the run is live."""
    bundle: str | None = None
    volumes: list[list[str]] = []
    """For each mount of each node, the volumes of which it takes one."""
    fleets: list[str] = []
    """The fleets that its plan considered. It never goes elsewhere."""
    ceiling: Ceiling | None = None
    """None if the plan rented nothing."""
    offer_count: int = 3
    """How many offers its plan showed."""
    renting_in: str | None = None
    """The fleet whose next update should rent for it."""
    priority: int = 0
    startup_order: str = "any"
    stop_criteria: str = "all-done"
    repetition: Repetition = Repetition()
    wait: Wait | None = None
    wait_until: datetime | None = None
    """Until when finding no capacity means waiting rather than failing."""
    jobs: list[JobRecord]
    """The current attempt, in rank order."""
    earlier_jobs: list[JobRecord] = []
    retries: int = 0
    stop_requested: bool = False
    discards_outputs: bool = False
    notes: list[Note] = []
    replica: Membership | None = None
    service: ServiceState | None = None
    """Set on the summary of a service, whose `jobs` are those of its replicas, and may be none."""
    pod: PodPlace | None = None
    """Set for a run on Kubernetes."""

    @classmethod
    def new(cls, name: str, resources: str, now: datetime, **fields: Any) -> "RunRecord":
        fields.setdefault("jobs", [JobRecord(id=str(uuid4()), name=f"{name}-0-0")])
        fields.setdefault("user", login_name())
        return cls(id=str(uuid4()), name=name, submitted_at=now, resources=resources, **fields)

    @property
    def job(self) -> JobRecord:
        """The job of rank 0."""
        return self.jobs[0]

    @property
    def outcome(self) -> JobRecord:
        """The job whose fate is the run's: the first to end badly, or else the master."""
        if self.service:
            return self._service_outcome(self.service)
        bad = [job for job in self.jobs if job.finished and job.state != "done"]
        first = min(
            bad, key=lambda job: (job.reason == "terminated_by_server", job.finished_at), default=self.job
        )
        master_decides = self.stop_criteria == "master-done" and self.job.state == "done"
        return self.job if master_decides and first.state != "failed" else first

    def _service_outcome(self, service: ServiceState) -> JobRecord:
        cause = service.ending or service.failure
        return JobRecord(
            id=self.id,
            name=self.name,
            state=service.status,
            reason=cause.reason if cause else None,
            message=cause.message if cause else None,
            exit_code=service.failure.exit_code if service.failure and service.status == "failed" else None,
        )

    @property
    def ready(self) -> bool:
        """Whether it is a replica that passed its probes when its host was last heard."""
        silent = self.replica is None or self.replica.lost
        return not (silent or self.job.finished) and self.job.serving is not None and self.job.serving.ready

    @property
    def public_id(self) -> str:
        """The id by which users know it, which for a replica is its service's."""
        return self.replica.service_id if self.replica else self.id

    @property
    def host_network(self) -> bool:
        return self.replica is not None and self.replica.host_network

    @property
    def was_ready(self) -> bool:
        return self.job.serving is not None and self.job.serving.was_ready

    @property
    def ending(self) -> bool:
        """Whether whatever is left of this attempt should be stopped."""
        if self.stop_requested or any(job.finished and job.state != "done" for job in self.jobs):
            return True
        return self.stop_criteria == "master-done" and self.job.finished

    @property
    def attempt_over(self) -> bool:
        return all(job.finished for job in self.jobs)

    @property
    def will_retry(self) -> bool:
        job = self.outcome
        if self.stop_requested or job.state != "failed" or job.outcome_unknown:
            return False
        if job.reason == NO_CAPACITY:
            return bool(self.wait_until and job.finished_at and job.finished_at < self.wait_until)
        return bool(_EVENTS.get(job.reason or "", {"error"}) & set(self.repetition.retry_on))

    @property
    def finished(self) -> bool:
        if self.service:
            return self.service.status in FINAL_STATES
        scheduled = bool(self.repetition.cron) and not self.stop_requested
        return self.attempt_over and not (self.will_retry or scheduled)

    @property
    def collected(self) -> bool:
        return self.attempt_over and all(job.collected or not job.sent for job in self.jobs)

    @property
    def status(self) -> str:
        if self.service:
            return self.service.status
        if self.finished:
            return "terminated" if self.outcome.state == "aborted" else self.outcome.state
        if self.attempt_over or self.waiting:
            return "pending"
        if self.ending or any(job.state == "terminating" for job in self.jobs):
            return "terminating"
        if any(job.started_at for job in self.jobs):
            return "running"
        return "provisioning" if self.renting_in or self.job.instance_id else "submitted"

    @property
    def waiting(self) -> Wait | None:
        """Its wait, unless a machine is being rented to end it."""
        return None if self.renting_in else self.wait

    @property
    def has_waited(self) -> bool:
        return bool(self.wait or self.earlier_jobs) or any(n.text.startswith(WAITING) for n in self.notes)

    @property
    def queued(self) -> bool:
        """Whether it is up to the CLI or reconcile to start it."""
        return self.stack is None and not self.ending and any(job.accepted_at is None for job in self.jobs)

    @property
    def hosts(self) -> list[str]:
        """The names of the instances that its jobs are on."""
        return list(dict.fromkeys(job.instance for job in self.jobs if job.instance))

    @property
    def placed(self) -> bool:
        return all(job.instance_id for job in self.jobs)

    @property
    def sent(self) -> bool:
        return any(job.sent for job in self.jobs)

    def check_job(self, rank: int) -> None:
        if not 0 <= rank < len(self.jobs):
            jobs = f"jobs 0 to {len(self.jobs) - 1}" if len(self.jobs) > 1 else "job 0"
            raise GpufleetError(f"{self.name} has no job {rank}, only {jobs}.")

    def last_sent(self, rank: int) -> JobRecord | None:
        """Return the latest attempt of a node that a host was sent."""
        attempts = reversed([*self.earlier_jobs, *self.jobs])
        return next((job for job in attempts if job.name == self.jobs[rank].name and job.sent), None)

    def find_job(self, job_id: str) -> JobRecord | None:
        return next((job for job in self.jobs if job.id == job_id), None)

    def with_job(self, job_id: str, edit: Callable[[JobRecord], JobRecord]) -> "RunRecord":
        return self.but(jobs=[edit(job) if job.id == job_id else job for job in self.jobs])

    def with_membership(self, **changes: Any) -> "RunRecord":
        return self.but(replica=self.replica and self.replica.but(**changes))

    def unplaced(self) -> "RunRecord":
        """Take the jobs off hosts that are known not to have started them."""
        return self.but(jobs=[job.unplaced() for job in self.jobs])

    def noting(self, text: str, now: datetime) -> "RunRecord":
        return self.but(notes=[*self.notes, Note(at=now, text=text)][-KEPT_NOTES:])

    def ended(self, state: str, reason: str, message: str, now: datetime) -> "RunRecord":
        """End the jobs that no host has been sent."""
        jobs = [job if job.sent else job.ended(state, reason, message, now) for job in self.jobs]
        return (
            self
            if jobs == self.jobs
            else self.but(jobs=jobs, wait=None, renting_in=None).noting(message, now)
        )


def login_name() -> str:
    try:
        return getuser()
    except (KeyError, OSError):  # A container's uid may have no name.
        return "unknown"
