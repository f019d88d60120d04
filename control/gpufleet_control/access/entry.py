"""The way into one job's SSH server."""

from dataclasses import dataclass
from pathlib import Path

from gpufleet.agent.protocol import JobAccess
from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import Agent
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.files import write_file
from gpufleet.store.project import Store
from gpufleet_control.access.ssh_syntax import command_value, path_value
from gpufleet_providers.steps.context import Context

_HOST_KEY_NAME = "gpufleet-job"
_POLL_SECONDS = 1.0


class NotRunning(GpufleetError):
    """The job has ended, or no host has it yet."""


@dataclass(frozen=True)
class Entry:
    user: str
    working_dir: str
    proxy: list[str]
    """A command whose standard streams are the job's SSH server."""


def open_entry(context: Context, run: RunRecord, rank: int) -> Entry:
    """Let the project's key in, waiting while the host sets the job up, and pin the server's key."""
    store = context.store
    run = store.runs.latest(run)
    access, agent = let_in(context, run, rank, store.keys.ssh_public_key)
    pin(store, run, rank, access.host_key)
    return Entry(access.user, access.working_dir, agent.access_command(run.jobs[rank].id))


def let_in(context: Context, run: RunRecord, rank: int, public_key: str) -> tuple[JobAccess, Agent]:
    agent = once_started(context, run, rank)
    return agent.open_access(run.jobs[rank].id, public_key), agent


def once_started(context: Context, run: RunRecord, rank: int) -> Agent:
    agent = context.agent(running_on(context.store, run, rank))
    _await_start(context, agent, run, run.jobs[rank].id)
    return agent


def running_on(store: Store, run: RunRecord, rank: int) -> InstanceRecord:
    run.check_job(rank)
    job = run.jobs[rank]
    if run.finished or (job.finished and not run.attempt_over):
        raise NotRunning(f"{run.name if run.finished else job.name} has ended.")
    instance = store.instances.host_of(job) if job.sent else None
    if instance is None or job.finished:
        raise NotRunning(f"{run.name} is not running yet. `gpufleet attach {run.name}` waits for it.")
    return instance


def pin(store: Store, run: RunRecord, rank: int, host_key: str) -> None:
    # The key has come over the host's own pinned connection, so it replaces that of an earlier attempt.
    write_file(pinned_key_file(store, run, rank), f"{_HOST_KEY_NAME} {host_key.strip()}\n".encode())


def pinned_key_file(store: Store, run: RunRecord, rank: int) -> Path:
    return store.home.path / "ssh" / "known_hosts" / f"{run.id}.{rank}"


def login_settings(store: Store, run: RunRecord, rank: int) -> dict[str, str]:
    """Return the settings, as ssh_config spells them, that do not depend on the job having started."""
    return {
        "IdentityFile": path_value(store.keys.ssh_key_file),
        "IdentitiesOnly": "yes",
        "PubkeyAuthentication": "yes",
        "PreferredAuthentications": "publickey",
        "HostKeyAlias": _HOST_KEY_NAME,
        "UserKnownHostsFile": path_value(pinned_key_file(store, run, rank)),
        "GlobalKnownHostsFile": "/dev/null",
        "StrictHostKeyChecking": "yes",
        "UpdateHostKeys": "no",
        "CheckHostIP": "no",
        # A shared connection could outlive the run, and be taken for the next one of the same name.
        "ControlPath": "none",
        "ServerAliveInterval": "10",
        "ServerAliveCountMax": "3",
    }


def entry_options(store: Store, run: RunRecord, rank: int, entry: Entry) -> list[str]:
    settings = login_settings(store, run, rank) | {
        "User": entry.user,
        "ProxyCommand": command_value(entry.proxy),
        "BatchMode": "yes",
        "LogLevel": "ERROR",
        "EscapeChar": "none",
    }
    return [
        "-F",
        "/dev/null",
        *(word for key, value in settings.items() for word in ("-o", f"{key}={value}")),
    ]


def _await_start(context: Context, agent: Agent, run: RunRecord, job_id: str) -> None:
    while (status := agent.job(job_id)) and not status.finished and not status.started_at:
        agent.advance(status)
        context.pause(_POLL_SECONDS)
    if status is None or status.finished:
        raise NotRunning(f"{run.name} has ended." if status else f"{run.name} is not running.")
