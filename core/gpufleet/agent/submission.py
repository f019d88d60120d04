"""Taking a job on, or barring it. Callers hold the ledger."""

from __future__ import annotations

import os
import re
import signal
import time
from contextlib import suppress
from typing import Any

from .detach import detach
from .ledger import ClaimRecord, Ending, Job, Ledger, Starts, Status, admit, claims, release
from .locks import is_locked, try_lock
from .machine import boot_id, cpu_count
from .state import State
from .wire import AgentError

CLEANUP_ATTEMPTS = 3
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def start_job(state: State, ledger: Ledger, launch: dict[str, Any], uv: str | None, at_boot: bool) -> Status:
    """`at_boot` says whether a replica may have the host start it after a reboot."""
    job_id = launch["job_id"]
    _check(launch)
    admit(ledger, job_id, launch["claim"], cpu_count())
    job = Job(
        status=Status(
            job_id=job_id,
            name=launch["name"],
            outputs=launch["outputs"],
            state="submitted",
            claim=launch["claim"],
            submitted_at=time.time(),
        ),
        token=os.urandom(8).hex(),
        docker=launch["image"] is not None,
        boot_id=boot_id(),
        archive=state.archive,
        max_seconds=launch["max_seconds"],
        stop_seconds=launch["stop_seconds"],
        inactivity_seconds=launch["inactivity_seconds"],
        utilization=launch["utilization"],
        supervisor_pid=None,
        held=launch["gated"],
        has_outputs=bool(launch["outputs"]),
        launched=False,
        stop=None,
        ending=None,
        cleanups_left=CLEANUP_ATTEMPTS,
        replica=None,
    )
    if launch["serve"]:
        job["replica"] = Starts(ready_at=None, failed=0, recent=0, reused=False, at_boot=at_boot)
        job["status"]["serving"] = {"ready": False, "probes": []}
    os.makedirs(os.path.join(state.job_folder(job_id), "log"), exist_ok=True)
    lock = try_lock(state.supervisor_lock(job))
    assert lock is not None
    ledger["reservations"].pop(job_id, None)
    ledger["jobs"][job_id] = job
    ledger["revision"] += 1
    # On record before it starts: a crash in between fails the job, but can never run it twice.
    state.save(ledger)
    detach(state, "supervisor", {"job": job, "launch": launch, "uv": uv}, lock)
    return job["status"]


def bar_job(state: State, ledger: Ledger, job_id: str, ending: Ending) -> None:
    """End a job that has not arrived, so that it does not run when it does."""
    now = time.time()
    claim = claims(ledger).get(job_id) or ClaimRecord(gpus=[], share=0.0, spare_cpus=0, ports=[])
    status = Status(job_id=job_id, claim=claim, submitted_at=now, finished_at=now)
    state.bury(ledger, [{**status, **ending}])
    release(ledger, job_id, now)


def wake_supervisor(state: State, job: Job) -> None:
    # A dead one's pid may be another's by now.
    if is_locked(state.supervisor_lock(job)) and job["supervisor_pid"]:
        with suppress(ProcessLookupError):
            os.kill(job["supervisor_pid"], signal.SIGUSR1)


def _check(launch: dict[str, Any]) -> None:
    if launch["script"] is not None and launch["argv"] is not None:
        raise AgentError("A job takes a script or an argument list, not both.")
    if min(launch["claim"]["share"], launch["claim"]["spare_cpus"]) < 0:
        raise AgentError("A claim cannot be negative.")
    # Left to the runtimes, these would be refused with the value quoted.
    for name, value in launch["env"].items():
        if not name or "=" in name or "\0" in name + value:
            shown = name.partition("=")[0]
            raise AgentError(f"Variable {shown!r} cannot be set: check it for `=` in the name, or NUL.")
    for probe in launch["serve"]["probes"] if launch["serve"] else []:
        for name, value in probe["headers"]:
            if not HEADER_NAME.fullmatch(name) or set(value) & set("\r\n\0"):
                raise AgentError(
                    f"A probe cannot send the header {name!r}: check its name, and for line breaks."
                )
