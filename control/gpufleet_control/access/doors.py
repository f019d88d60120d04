"""`project.doors`: the ways into jobs. What is not served runs on the user's machine, and has a form for servers."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from gpufleet.agent.protocol import JobAccess
from gpufleet.hosts.client import Agent
from gpufleet.planning.dev_environment import jupyter_port, jupyter_token
from gpufleet.planning.launch import image_for
from gpufleet.records.run import RunRecord
from gpufleet.spec.runs import DevEnvironmentSpec
from gpufleet_control.access.aliases import sync_aliases
from gpufleet_control.access.entry import (
    entry_options,
    let_in,
    once_started,
    open_entry,
    running_on,
)
from gpufleet_control.access.mirrors import Mirror
from gpufleet_control.access.pods import PodTunnel, pod_command
from gpufleet_control.access.stanzas import Stanzas
from gpufleet_control.access.tunnel import Tunnel
from gpufleet_control.api import Api, Forbidden, served
from gpufleet_control.teams.permissions import require_entry
from gpufleet_providers.steps.collecting import collect_run
from gpufleet_providers.steps.jobs import spec_of


@dataclass(frozen=True)
class Desk:
    """What attaching needs to know of a dev environment."""

    ide: str | None
    counts_sessions: bool
    """It ends when nobody has been connected for a while."""
    notebook_port: int | None = None
    notebook_token: str = field(default="", repr=False)


@dataclass(frozen=True)
class Login:
    options: list[str]
    """With the destination, they take ssh, scp or sftp into a job."""
    destination: str
    working_dir: str

    def command(self, words: Sequence[str], *, terminal: bool) -> list[str]:
        """Return a local command that runs `words` in the job, or its shell if there are none."""
        remote = [f"exec {shlex.join(words)}"] if words else []
        return ["ssh", *self.options, "-t" if terminal else "-T", "--", self.destination, *remote]


class Doors(Api):
    @served("member")
    def desk(self, run: RunRecord) -> Desk | None:
        """Describe a dev environment that is under way. Any other run has None."""
        spec = None if run.finished else spec_of(self.store, run)
        if not isinstance(spec, DevEnvironmentSpec):
            return None
        require_entry(self.context, run, 0)
        desk = Desk(spec.ide, isinstance(spec.inactivity_duration, int))
        if spec.ide != "jupyter":
            return desk
        seed = self.store.keys.derive(f"jupyter {run.id}")
        return replace(desk, notebook_port=jupyter_port(spec, seed), notebook_token=jupyter_token(seed))

    @served("member")
    def let_in(self, run: RunRecord, rank: int, public_key: str) -> JobAccess:
        """Let an SSH key into a job, whose SSH server is reached only through the tunnel."""
        return let_in(self.context, self._enterable(run, rank), rank, public_key)[0]

    @served("member")
    def collect(self, run: RunRecord) -> None:
        """Save the logs and outputs of those of a run's jobs that have ended."""
        if live := self.store.runs.live.get(run.id):
            collect_run(self.context, live)

    @served("viewer")
    def reachable(self) -> Mirror:
        """Return the runs under way that the caller may enter, for their SSH aliases."""
        store, stanzas = self.store, Stanzas()
        runs = [run for run in store.runs.live.all() if not run.finished and self._may_enter(run)]
        logins = {
            job.id: stanzas.login_name(store, run, rank) for run in runs for rank, job in enumerate(run.jobs)
        }
        return Mirror(runs=[run.but(notes=[]) for run in runs], logins=logins)

    def entrance(self, run: RunRecord, rank: int) -> list[str]:
        """Return a command whose standard streams are the job's SSH server."""
        run = self._enterable(run, rank)
        return self.context.agent(running_on(self.store, run, rank)).access_command(run.jobs[rank].id)

    def login(self, run: RunRecord, rank: int = 0, cancelled: Callable[[], bool] = bool) -> Login:
        """Wait while the host sets a job up, and return the way in."""
        entry = open_entry(replace(self.context, cancelled=cancelled), run, rank)
        return Login(entry_options(self.store, run, rank, entry), run.jobs[rank].name, entry.working_dir)

    def command(self, run: RunRecord, rank: int, words: Sequence[str], *, terminal: bool) -> list[str]:
        """Return a local command that runs `words` in a job, or its shell if there are none."""
        if pod := self._pod(run, rank):
            return pod_command(*pod, words, terminal=terminal)
        return self.login(run, rank).command(words, terminal=terminal)

    def tunnel(
        self, run: RunRecord, rank: int, ports: Sequence[int], cancelled: Callable[[], bool]
    ) -> Callable[[], Tunnel | PodTunnel]:
        """Wait while the host sets a job up, and return what opens a tunnel to its ports."""
        if pod := self._pod(run, rank, cancelled):
            return partial(PodTunnel, *pod, ports, visit=run.type == "dev-environment")
        login = self.login(run, rank, cancelled)
        return partial(Tunnel, login.options, login.destination, ports)

    def aliases(self) -> dict[tuple[str, int], str]:
        """Bring the SSH aliases up to date, and return each job's best, by run id and rank."""
        return sync_aliases(self.store.home)

    def shares_ports(self, run: RunRecord, rank: int) -> bool:
        """Whether a job is a plain process on this machine, and so has its ports itself."""
        instance, spec = self.store.instances.host_of(run.jobs[rank]), spec_of(self.store, run)
        return bool(instance and spec and not instance.target and image_for(spec, instance, None) is None)

    def _pod(
        self, run: RunRecord, rank: int, cancelled: Callable[[], bool] = bool
    ) -> tuple[Agent, str] | None:
        """Return the agent and the id of a job that kubectl reaches from here, with no need of SSH."""
        if run.pod is None:
            return None
        run = self.store.runs.latest(run)
        return once_started(replace(self.context, cancelled=cancelled), run, rank), run.jobs[rank].id

    def _may_enter(self, run: RunRecord) -> bool:
        try:
            require_entry(self.context, run, 0)
        except Forbidden:
            return False
        return self.store.role != "viewer"

    def _enterable(self, run: RunRecord, rank: int) -> RunRecord:
        run.check_job(rank)
        running_on(self.store, run, rank)
        require_entry(self.context, run, rank)
        return run
