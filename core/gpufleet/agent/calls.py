"""Everything that a client can ask. Each call is a short process of its own, so imports are lazy."""

from __future__ import annotations

import os
import time
from contextlib import contextmanager, suppress
from typing import Any, Iterator

from . import ledger as rules
from .job_log import log_size, read_chunks, read_index
from .ledger import ABORTED, STOPPED, ClaimRecord, Ledger, Reservation, Status
from .machine import cpu_count
from .metrics.health import check_gpus
from .recovery import catch_up, observe
from .state import State
from .wire import JOB_ID, PROTOCOL, AgentError, Caller, Refused, describe_crash

POLL_SECONDS = 0.025
RECHECK_SECONDS = 1.0
KILL_SECONDS = 120
MAX_NOTE_BYTES = 64 * 1024


def serve(request: dict[str, Any], folder: str, archive: str) -> None:
    caller = Caller()
    try:
        try:
            caller.send(result=_dispatch(request, State(folder, archive), caller))
        except Refused as refusal:
            caller.send(refused=refusal.reason, error=str(refusal))
        except Exception as error:
            caller.send(error=describe_crash(error))
    finally:
        os._exit(0)  # The client may be gone, and the interpreter's shutdown only costs time.


def _dispatch(request: dict[str, Any], state: State, caller: Caller) -> object:
    if request["protocol"] != PROTOCOL:
        raise AgentError(f"The agent speaks version {PROTOCOL} of the protocol, not {request['protocol']}.")
    arguments = request["arguments"]
    if not JOB_ID.fullmatch(arguments.get("job_id", "none")):
        raise AgentError(f"{arguments['job_id']!r} is not a job id. Use letters, digits, dots and dashes.")
    calls = Calls(state, caller, watch_logins=request["folder"] is None)
    if request["upgraded"] and calls.seen["keeper"]:
        from .keeper_setup import use_this_version

        with suppress(OSError):  # On a full disk the old keeper carries on.
            use_this_version(state)
    return getattr(calls, request["call"])(**arguments)


class Calls:
    def __init__(self, state: State, caller: Caller, watch_logins: bool) -> None:
        self._state = state
        self._caller = caller
        self._watch_logins = watch_logins
        self._stamp = state.stamp()
        self.seen = catch_up(state, watch_logins)
        self._seen_at = time.monotonic()

    def inventory(self) -> object:
        from .inventory import take_inventory

        return take_inventory(self._state.folder)

    def status(self) -> object:
        faults = check_gpus(self._state.folder, hurried=True)
        with self._edit() as ledger:
            finished, now = self._state.all_finished(ledger), time.time()
        unfinished = [self._with_log_size(job["status"]) for job in ledger["jobs"].values()]
        return {
            "now": now,
            "revision": ledger["revision"],
            "claims": rules.claims(ledger),
            "jobs": [*finished, *unfinished],
            "idle_seconds": rules.idle_seconds(ledger, now),
            "busy_with": rules.busy_with(ledger),
            "fenced": ledger["fenced"],
            "tearing_down": ledger["tearing_down"],
            "gpu_faults": faults,
        }

    def wait(self, revision: int, timeout: float) -> object:
        deadline = time.monotonic() + timeout
        while self.seen["revision"] == revision and time.monotonic() < deadline:
            self._pause()
        return self.status()

    def reserve(self, job_id: str, claim: ClaimRecord, ttl_seconds: float, replaces: str | None) -> None:
        faults = check_gpus(self._state.folder, max_age_seconds=1) if claim["gpus"] else {}
        with self._edit() as ledger:
            if self._state.find(ledger, job_id):
                return
            for gpu in faults.keys() & claim["gpus"]:
                raise Refused("no_room", f"GPU {gpu} {faults[gpu]}.")
            rules.admit(ledger, job_id, claim, cpu_count(), replaces)
            if rules.claims(ledger).get(job_id) != claim:
                ledger["revision"] += 1
            ledger["reservations"][job_id] = Reservation(claim=claim, expires_at=time.time() + ttl_seconds)

    def release(self, job_id: str) -> None:
        with self._edit() as ledger:
            rules.release(ledger, job_id, time.time())

    def submit(self, job_id: str, launch: dict[str, Any], uv: str | None) -> Status:
        from .submission import start_job

        with self._edit() as ledger:
            known = self._state.find(ledger, job_id)
            if known:
                return self._with_log_size(known)
            # The local fleet's agent leaves its user's machine as it is.
            return start_job(self._state, ledger, launch, uv, at_boot=self._watch_logins)

    def proceed(self, job_id: str) -> None:
        with self._edit() as ledger:
            if job_id in ledger["jobs"]:
                ledger["jobs"][job_id]["held"] = False
            elif not self._state.find(ledger, job_id):
                raise AgentError(f"Job {job_id} cannot proceed, as it has not been submitted.")

    def set_workers(self, job_id: str, workers: dict[str, str]) -> None:
        from .serving.workers import save_workers

        with self._edit() as ledger:
            if job_id in ledger["jobs"]:
                save_workers(self._state.job_folder(job_id), workers)

    def job(self, job_id: str) -> Status | None:
        with self._edit() as ledger:
            status = self._state.find(ledger, job_id)
        return self._with_log_size(status) if status else None

    def stop(self, job_id: str, abort: bool) -> Status | None:
        deadline = self._request_stop(job_id, abort) + KILL_SECONDS
        self.seen = self._state.read()
        while job_id in self.seen["jobs"]:
            if time.time() > deadline:
                raise AgentError(
                    f"Job {job_id} has not ended though it was killed. Check Docker and drivers."
                )
            self._pause()
        return self.job(job_id)

    def read_log(self, job_id: str, offset: int, follow: bool) -> None:
        folder = self._state.job_folder(job_id)
        while True:
            # The state is read before the size, so the last bytes are never missed.
            running = job_id in self.seen["jobs"]
            final = None if running else self._find_finished(job_id)
            if not running and not final:
                return
            end = max(log_size(folder), final.get("log_bytes", 0) if final else 0)
            if offset < end:
                for after, chunk in read_chunks(folder, offset, end):
                    self._caller.send(chunk, offset=after)
                offset = end
            if not (follow and running):
                return
            self._pause()

    def open_access(self, job_id: str, public_key: str) -> object:
        from .access.entrance import open_access

        return open_access(self._state, job_id, public_key)

    def admit_tunnel(self, job_id: str, gateway: str, public_key: str) -> object:
        from .serving.tunnel_keys import admit

        return admit(self._state, job_id, gateway, public_key)

    def dismiss_tunnel(self, job_id: str, gateway: str) -> None:
        from .serving.tunnel_keys import dismiss

        if job_id in self.seen["jobs"]:
            dismiss(self._state, self.seen["jobs"][job_id]["token"], gateway)

    def gateway(self, action: str, **arguments: Any) -> object:
        from . import gateway

        return getattr(gateway, action)(**arguments)

    def notes(self, job_id: str) -> object:
        from .diagnostics import read_diagnostics

        folder = self._state.job_folder(job_id)
        return {"diagnostics": read_diagnostics(folder), "log_index": read_index(folder)}

    def samples(self, job_ids: list[str], last: int | None) -> object:
        from .metrics.series import read_series

        return {
            job: read_series(self._state.job_folder(job), last) for job in job_ids if JOB_ID.fullmatch(job)
        }

    def forget(self, job_id: str) -> None:
        from .retention import forget

        if job_id in self.seen["jobs"]:
            raise Refused("busy", f"Job {job_id} has not finished. Stop it first.")
        if self._find_finished(job_id):
            forget(self._state, [job_id])

    def receive_bundle(self, job_id: str, bundle: str, size: int) -> None:
        from .transfer.receiving import Receiver

        Receiver(self._state, self._caller, job_id).receive(bundle, size)

    def place_bundle(self, job_id: str, bundle: str) -> object:
        from .transfer.copying import place_bundle

        return place_bundle(self._state, self._caller, job_id, bundle)

    def send_path(self, job_id: str, path: str) -> object:
        from .transfer.copying import send_path

        return send_path(self._state, self._caller, job_id, path)

    def unmount(self, volume: str) -> None:
        from .volumes import release

        release(self._state, volume)

    def release_outputs(self, job_id: str) -> None:
        from .volumes import unmount_all

        with suppress(AgentError):  # It is tried again, and reported, before a volume is detached.
            unmount_all(self._state.job_folder(job_id))
        with self._edit() as ledger:
            rules.release_outputs(ledger, job_id)

    def fence(self, min_idle_seconds: float, force: bool, final: bool) -> None:
        with self._edit() as ledger:
            rules.fence(ledger, time.time(), min_idle_seconds, force, final)

    def unfence(self) -> None:
        with self._edit() as ledger:
            rules.unfence(ledger)

    def leave_note(self, text: str) -> None:
        content = text.encode()
        if len(content) > MAX_NOTE_BYTES:
            raise AgentError(f"A note may have {MAX_NOTE_BYTES} bytes, not {len(content)}.")
        with self._edit():
            if self._state.note.read() != content:
                self._state.note.write(content)

    def note(self) -> str | None:
        with self._edit():
            content = self._state.note.read()
        return None if content is None else content.decode()

    def keep(self, self_teardown: dict[str, Any] | None) -> str:
        from .keeper_setup import configure

        return configure(self._state, self_teardown)

    @contextmanager
    def _edit(self) -> Iterator[Ledger]:
        with self._state.edit() as ledger:
            observe(ledger, watch_logins=False)
            yield ledger

    def _pause(self) -> None:
        """Wait a moment, then refresh `seen` if it may be out of date."""
        self._caller.pause(POLL_SECONDS)
        stamp = self._state.stamp()
        if stamp != self._stamp or time.monotonic() - self._seen_at > RECHECK_SECONDS:
            self._stamp = stamp
            self.seen = catch_up(self._state, self._watch_logins)
            self._seen_at = time.monotonic()

    def _find_finished(self, job_id: str) -> Status | None:
        with self._edit() as ledger:
            return self._state.find_finished(ledger, job_id)

    def _with_log_size(self, status: Status) -> Status:
        if "finished_at" in status:
            return status
        return {**status, "log_bytes": log_size(self._state.job_folder(status["job_id"]))}

    def _request_stop(self, job_id: str, abort: bool) -> float:
        """Return the time by which the job will have been killed."""
        from .submission import bar_job, wake_supervisor

        with self._edit() as ledger:
            job, now = ledger["jobs"].get(job_id), time.time()
            if job is None:
                if not self._state.find(ledger, job_id):
                    bar_job(self._state, ledger, job_id, STOPPED)
                return now
            kill_at = now if abort else now + job["stop_seconds"]
            rules.request_stop(ledger, job, ABORTED if abort else STOPPED, kill_at)
            self._state.save(ledger)
            wake_supervisor(self._state, job)
            return kill_at
