"""The parent of a job's processes. It copies their output to the log, reaps them, and records the exit.

It does for a process what Docker does for a container: the job loses nothing if its supervisor dies.
"""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any

from ..diagnostics import note
from ..job_log import LogWriter
from ..machine import LINUX
from ..processes import find_process
from ..runtime import JobFailed
from ..wire import describe_crash
from . import namespace
from .account import Account
from .context import Context, listen, tell_context
from .terminal import open_terminal, read_burst
from .trace import Trace, TraceFile, job_processes, kill_all
from .workspace import Workspace

PR_SET_CHILD_SUBREAPER = 36


def relay(orders: dict[str, Any]) -> None:
    folder = orders["job_folder"]
    trace_file, trace = TraceFile(folder), Trace(relay=_identity(os.getpid()))
    try:
        trace_file.read()  # A replica's earlier starts have written it.
        trace_file.write(trace)
        if LINUX:
            # Orphans become this process's children, so neither setsid nor a double fork escapes.
            namespace.call_libc("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        wakeups = _child_wakeups()
        terminal, job_side = open_terminal()
        listener = listen(folder)
        main = _start(orders, job_side)
    except Exception as error:
        reason = error.reason if isinstance(error, JobFailed) else "executor_error"
        _answer({"reason": reason, "message": describe_crash(error)})
        return
    trace["main"] = _identity(main.pid)
    with suppress(OSError):
        trace_file.write(trace)
    if listener:
        tell_context(
            listener, Context(os.getpid(), Account(*orders["account"]), orders["working_dir"], orders["env"])
        )
    _answer({})
    log = LogWriter(folder)
    code = _copy_until_exit(main.pid, terminal, wakeups, log)
    if not LINUX or _reap() is not None:
        kill_all(lambda: job_processes(trace, None if LINUX else orders["token"]))
        _reap()
    while select.select([terminal], [], [], 0)[0]:
        log.write(read_burst(terminal))
    trace_file.write({**trace, "exit_code": code, "exited_at": time.time(), "log_bytes": log.size})


def _identity(pid: int) -> tuple[int, str]:
    process = find_process(pid)
    return pid, process.started if process else ""


def _answer(answer: dict[str, str]) -> None:
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(answer).encode() + b"\n")


def _child_wakeups() -> int:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader


def _start(orders: dict[str, Any], output: int) -> subprocess.Popen[bytes]:
    account = Account(*orders["account"])
    workspace = Workspace(orders["job_folder"], orders["root"], account)
    if account.foreign:
        os.fchown(output, account.uid, -1)  # Otherwise the job could not open /dev/stderr.
    _mount_all(workspace, orders["binds"])
    try:
        workspace.make_folder(orders["working_dir"])
        return subprocess.Popen(
            orders["argv"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=orders["working_dir"],
            env=orders["env"],
            start_new_session=True,
            preexec_fn=account.become,
        )
    except OSError as error:
        raise JobFailed("executor_error", f"The job could not start. {describe_crash(error)}") from None


def _mount_all(workspace: Workspace, binds: list[dict[str, Any]]) -> None:
    stage, entered = os.path.join(workspace.job_folder, "stage"), False
    for bind in binds:
        try:
            if not entered:
                os.makedirs(stage, exist_ok=True)
                namespace.enter_namespace()
                entered = True
            namespace.bind(bind["host_path"], bind["path"], stage)
        except OSError as error:
            problem = f"{bind['path']} cannot be provided without a container: {error.strerror}."
            if not bind["optional"]:
                advice = "Use a path under ~/ or the host's own path, or set `image`."
                raise JobFailed("volume_error", f"{problem} {advice}") from None
            note(workspace.job_folder, f"{problem} It is optional, so the job runs without it.")


def _reap() -> dict[int, int] | None:
    """Return the exit codes of the children that have ended, or None if there is no child at all."""
    codes: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return codes or None
        if pid == 0:
            return codes
        codes[pid] = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _copy_until_exit(main: int, terminal: int, wakeups: int, log: LogWriter) -> int:
    while True:
        ready = select.select([terminal, wakeups], [], [])[0]
        if terminal in ready:
            log.write(read_burst(terminal))
        if wakeups in ready:
            os.read(wakeups, 4096)
            code = (_reap() or {}).get(main)
            if code is not None:
                return code
