"""The users, hosts and records that the measures start from."""

from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

from gpufleet.records.run import RunRecord
from tests.lab.host import LabHost
from tests.lab.lab import Lab
from tests.user import User

PYTHONS_KB = 'for p in /proc/[0-9]*; do grep -qs "^python" $p/comm && grep -s VmHWM $p/status; done; true'


@dataclass
class Site:
    folder: Path
    lab: Lab
    rounds: int
    megabytes: int
    peers: Path
    users: list[User] = field(default_factory=list)

    def user(self, *hosts: LabHost) -> User:
        """Return a new user. Their fleet `pool` has these hosts."""
        user = User(self.folder / str(len(self.users)))
        self.users.append(user)
        if hosts:
            add_fleet(user, "pool", hosts)
        return user

    def close(self) -> None:
        for user in self.users:
            user.log_off()


def add_fleet(user: User, name: str, hosts, **fields) -> None:
    login = {"user": hosts[0].user, "identity_file": str(hosts[0].identity_file)}
    user.apply(user.fleet(name, ssh_config={**login, "hosts": [host.address for host in hosts]}, **fields))


def copy_of(run: RunRecord, name: str) -> RunRecord:
    jobs = [job.but(id=str(uuid4()), name=f"{name}-0-0") for job in run.jobs]
    return run.but(id=str(uuid4()), name=name, jobs=jobs, submitted_at=run.submitted_at - timedelta(hours=1))


def add_history(user: User, name: str, count: int) -> None:
    """Copy the record of a run that has really been through."""
    runs = user.store.runs
    finished = runs.named(name)
    for number in range(count):
        runs.archive(runs.live.put(copy_of(finished, f"past-{number}")))


def agent_peaks_mb(host: LabHost) -> list[float]:
    """Return the peak memory of each Python process on a host whose jobs run none."""
    return [int(line.split()[1]) / 1024 for line in host.run(PYTHONS_KB).splitlines()]
