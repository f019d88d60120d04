"""Letting a key in to a running job, and serving one connection."""

from __future__ import annotations

import json
import os
import shlex
import sys
from contextlib import nullcontext, suppress
from typing import Protocol

from ..detach import role_command
from ..ledger import Job
from ..process.trace import MARK_VARIABLE
from ..shell import exports
from ..state import State
from ..wire import OWN_SESSION, AgentError, describe_crash
from .door import ENTRANCE, UNATTENDED, Door
from .openssh import make_key
from .settings import bare_key


class Server(Protocol):
    def install(self) -> tuple[str, str]:
        """Make ready to serve, and return the name to log in with and the working folder."""

    def allow(self, keys: str) -> None:
        """Replace the authorized keys."""

    def serve(self) -> None:
        """Serve one connection on the standard streams."""


def open_access(state: State, job_id: str, public_key: str) -> dict[str, str]:
    key, door = bare_key(public_key), Door(state.job_folder(job_id))
    _running_job(state, job_id)
    with door.locked():
        job = _running_job(state, job_id)
        if not door.read(ENTRANCE):
            _install(state, job, door)
        keys = door.read("allowed").splitlines()
        if key not in keys:
            allowed = "".join(f"{each}\n" for each in [*keys, key])
            _server_for(state, door, job["token"]).allow(allowed)
            door.write("allowed", allowed)
        return dict(json.loads(door.read("details")))


def connect(state: State, job_id: str) -> None:
    door = Door(state.job_folder(job_id))
    try:
        # The login's rc files may have left a line unfinished, and ssh skips only whole ones.
        os.write(1, b"\r\n")
        with nullcontext() if os.environ.get(UNATTENDED) else door.visit():
            _server_for(state, door, os.environ[MARK_VARIABLE]).serve()
    except BrokenPipeError:
        pass
    except Exception as error:
        print(f"gpufleet: {describe_crash(error)}", file=sys.stderr, flush=True)


def _running_job(state: State, job_id: str) -> Job:
    job = state.read()["jobs"].get(job_id)
    if job is None or "started_at" not in job["status"] or job["ending"]:
        raise AgentError(f"Job {job_id} is not running, so there is nothing to connect to.")
    return job


def _install(state: State, job: Job, door: Door) -> None:
    door.write("runtime", "docker" if job["docker"] else "process")
    for name in ("host_key", "host_key.pub"):  # Of an attempt that failed.
        with suppress(FileNotFoundError):
            os.unlink(door.path(name))
    make_key(door.path("host_key"))
    command = role_command(sys.executable, door.keep_agent(state.archive), "connect", state.folder)
    user, working_dir = _server_for(state, door, job["token"]).install()
    details = {"user": user, "host_key": bare_key(door.read("host_key.pub")), "working_dir": working_dir}
    door.write("details", json.dumps(details))
    # A connection must find the engine that this call found.
    variables = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    variables.update({"PATH": os.environ.get("PATH", os.defpath), MARK_VARIABLE: job["token"]})
    connecting = shlex.join([*command, job["status"]["job_id"], OWN_SESSION])
    door.write(ENTRANCE, f"{exports(variables)}exec {connecting}\n")


def _server_for(state: State, door: Door, token: str) -> Server:
    if door.read("runtime") == "docker":
        from ..docker.container import resource_name
        from ..docker.engine import Engine
        from .container import ContainerServer

        return ContainerServer(door, Engine.find(), resource_name(token))
    from .process import ProcessServer

    return ProcessServer(state, door)
