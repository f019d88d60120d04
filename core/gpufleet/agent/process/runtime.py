"""The supervisor's side of a job that runs as plain processes."""

from __future__ import annotations

import json
import os
import resource
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Callable

from .. import environment
from ..accelerators import process_env
from ..access.door import Door
from ..cluster import mpi_hostfile, network_variables, note_trouble
from ..detach import detach
from ..job_log import log_size
from ..ledger import Job
from ..locks import is_locked, locked, try_lock
from ..machine import LINUX, boot_id
from ..metrics.samples import Usage
from ..metrics.usage import process_usage
from ..processes import find_process, send_signal
from ..protocol import Cluster, Mount
from ..runtime import Exit, JobFailed, Work
from ..shell import plain_command
from ..state import State
from ..transfer.cache import Cache
from ..transfer.covers import furnish
from .account import find_account
from .python_env import PythonSetup, uv_folders
from .trace import MARK_VARIABLE, Trace, TraceFile, job_processes, kill_all
from .workspace import Workspace, arrange, create_workspace


def job_variables(
    work: Work, workspace: Workspace, working_dir: str, inherited: dict[str, str]
) -> dict[str, str]:
    launch, venv = work.launch, workspace.path("venv")
    folders = [workspace.path("bin"), inherited.get("PATH", os.defpath)]
    variables: dict[str, str | None] = {
        **inherited,
        **environment.TERMINAL,
        **process_env(work.gpus, work.host_gpus),
        **network_variables(launch.cluster),
        "HOME": workspace.path("home"),
        "USER": workspace.account.name,
        "LOGNAME": workspace.account.name,
        "PWD": working_dir,
        "DSTACK_WORKING_DIR": working_dir,
        "DSTACK_MPI_HOSTFILE": workspace.path("hostfile"),
    }
    if launch.python:
        variables.update(VIRTUAL_ENV=venv, DSTACK_VENV_DIR=venv)
        folders.insert(0, f"{venv}/bin")
    variables.update({"PATH": os.pathsep.join(folders), **launch.env})
    return {name: value for name, value in variables.items() if value is not None}


class ProcessRuntime:
    def __init__(self, state: State, job: Job) -> None:
        self._state = state
        self._job = job
        self._folder = state.job_folder(job["status"]["job_id"])
        self._relay_lock = os.path.join(self._folder, "relay.lock")
        self._mark = {MARK_VARIABLE: job["token"]}
        self._workspace: Workspace | None = None
        self._relay_orders: dict[str, object] = {}
        self._listen_for_peers: Callable[[], None] | None = None

    def fetch(self, work: Work, report: Callable[[str], None]) -> None:
        launch = work.launch
        if launch.script is None and not launch.argv:
            raise JobFailed("executor_error", "The job has nothing to run. Set `commands` or `image`.")
        self._workspace = create_workspace(self._folder, self._job["token"], find_account(launch.user))
        setup = PythonSetup(self._workspace, self._state.path("tools"), self._mark, work.uv)
        if launch.python:
            report(f"Preparing Python {launch.python}")
            setup.create_environment(launch.python)
        setup.provide_commands()

    def prepare(self, work: Work, report: Callable[[str], None]) -> str:
        launch, workspace = work.launch, self._workspace
        assert workspace
        working_dir = workspace.resolve(launch.working_dir or ".")
        binds = arrange(workspace, launch.mounts, working_dir)
        binds, variables = furnish(workspace, launch, working_dir, binds, Cache(self._state).blobs, report)
        work = replace(work, launch=replace(launch, env={**launch.env, **variables}))
        self._relay_orders = self._orders(work, working_dir, binds)
        if launch.cluster:
            self._listen_for_peers = self._admit_peers(launch.cluster)
        return working_dir

    def start(self, work: Work) -> None:
        lock = try_lock(self._relay_lock)
        assert lock is not None
        relay = detach(self._state, "relay", self._relay_orders, lock, answers=True)
        assert relay.stdout
        with relay.stdout:
            problem = json.loads(relay.stdout.readline() or b"{}")
        if problem:
            raise JobFailed(problem["reason"], problem["message"])
        if self._listen_for_peers:
            self._listen_for_peers()

    def alive(self) -> bool:
        return is_locked(self._relay_lock) or self._main_lives()

    def wait(self) -> Exit:
        with locked(self._relay_lock):
            trace = self._trace()
        if "exit_code" in trace:
            return Exit(trace["exit_code"], trace["log_bytes"], trace["exited_at"])
        # The relay was killed. The job cannot print any more, but it may still be doing useful work.
        while self._main_lives():
            time.sleep(0.25)
        return Exit(None, log_size(self._folder))

    def signal(self, number: int) -> bool:
        return send_signal(self._processes(), number) > 0

    def usage(self) -> Usage:
        return process_usage(self._processes())

    def clean_up(self) -> None:
        if Door(self._folder).remove():  # SSH servers and their sessions are not the relay's children.
            kill_all(lambda: job_processes(self._trace(), self._job["token"]))
        if "exit_code" not in self._trace():
            kill_all(self._processes)
        for root in ("private", "elsewhere"):
            shutil.rmtree(os.path.join(self._folder, root, "peers"), ignore_errors=True)
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self._folder, root, "script"))

    def _admit_peers(self, cluster: Cluster) -> Callable[[], None] | None:
        """Prepare SSH between the nodes, and return what starts its server."""
        from ..access.process import ProcessServer

        assert self._workspace
        most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))  # RDMA pins its buffers.
        server = ProcessServer(self._state, Door(self._folder))
        with note_trouble(self._folder):
            server.install_for_peers(cluster, self._workspace)
            return lambda: server.listen_for_peers(self._mark)
        return None

    def _orders(self, work: Work, working_dir: str, binds: list[Mount]) -> dict[str, object]:
        launch, workspace = work.launch, self._workspace
        assert workspace
        inherited = environment.for_jobs(os.environ)
        if not workspace.account.foreign:
            inherited.update(uv_folders())
        workspace.write("hostfile", mpi_hostfile(launch))
        argv = launch.argv
        if launch.script is not None:
            argv = plain_command(launch.shell, workspace.write("script", launch.script + "\n"))
        return {
            "job_folder": self._folder,
            "root": workspace.root,
            "account": workspace.account,
            "token": self._job["token"],
            "argv": argv,
            "working_dir": working_dir,
            "env": {**job_variables(work, workspace, working_dir, inherited), **self._mark},
            "binds": [asdict(bind) for bind in binds],
        }

    def _trace(self) -> Trace:
        # The pids of an earlier boot are strangers' now.
        return TraceFile(self._folder).read() if self._job["boot_id"] == boot_id() else {}

    def _processes(self) -> set[int]:
        # On Linux a living relay is the ancestor of them all, and nobody's environment has to be read.
        trace = self._trace()
        return job_processes(trace, None if LINUX and _lives(trace.get("relay")) else self._job["token"])

    def _main_lives(self) -> bool:
        return _lives(self._trace().get("main"))


def _lives(identity: tuple[int, str] | None) -> bool:
    if not identity:
        return False
    process = find_process(identity[0])
    return process is not None and process.started == identity[1]
