"""The HTTP form of `Project`. Served methods become calls; the few below also do something on this machine."""

import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from gpufleet.errors import GpufleetError
from gpufleet.hosts.transfer import Parcel
from gpufleet.records.base import utc_now
from gpufleet.records.run import RunRecord
from gpufleet.store.links import ServerLink
from gpufleet.store.project import Home
from gpufleet.store.servers import find_server
from gpufleet_control.access.doors import Doors
from gpufleet_control.access.mirrors import satchel
from gpufleet_control.api import Part
from gpufleet_control.project import Project
from gpufleet_control.remote.connection import Connection, ServerUnreachable
from gpufleet_control.remote.doors import RemoteDoors
from gpufleet_control.remote.operations import served_by
from gpufleet_control.remote.session import OverHttp, Session
from gpufleet_control.runs.job_files import JobFiles
from gpufleet_providers.steps.context import ignore

RECONNECT_SECONDS = 15 * 60
_RETRY_SECONDS = 2.0


class RemoteProject(OverHttp, Project):
    doors: RemoteDoors

    def __init__(
        self,
        name: str | None = None,
        *,
        home: Path | str | None = None,
        say: Callable[[str], None] = ignore,
        link: ServerLink | None = None,
    ) -> None:
        """`link` stands in for the one that the home has under this name."""
        found = (name, link) if name and link else find_server(Home(home), name)
        if found is None:
            raise GpufleetError("That project is not on a server. `gpufleet project add` adds one.")
        self._connect(Home(home), *found, say)

    def _connect(self, home: Home, name: str, link: ServerLink, say: Callable[[str], None]) -> None:
        self.name, self.home, self.say, self.url = name, home, say, link.url
        self._token = link.token
        session = Session(Connection(link.url, link.token, name, say), home, satchel(home, name))
        _wire(self, session, Project, None)
        for name, part in vars(Project).items():
            if isinstance(part, Part):
                form = _OWN_FORMS.get(part.kind) or type(part.kind.__name__, (OverHttp, part.kind), {})
                setattr(self, name, _wire(object.__new__(form), session, part.kind, name))

    def token(self) -> str:
        return self._token

    def logs(
        self, run: RunRecord, job: int = 0, *, follow: bool = False, since: datetime | None = None
    ) -> Iterator[bytes]:
        """A followed log goes on through lost connections and restarts of the server."""
        given, lost_at, attempts = 0, None, len(run.earlier_jobs)
        while True:
            try:
                now = len(self.latest(run).earlier_jobs) if lost_at else attempts
                if lost_at and (run.service or now != attempts):
                    given, since, attempts = 0, lost_at, now  # What was given may be another job's.
                position = 0
                for chunk in self.session.call("logs", run=run, job=job, follow=follow, since=since):
                    position, lost_at = position + len(chunk), None
                    if position > given:
                        chunk, given = chunk[given - position :], position
                        yield chunk
                return
            except ServerUnreachable:
                if not follow or (lost_at and (utc_now() - lost_at).total_seconds() > RECONNECT_SECONDS):
                    raise
                if lost_at is None:
                    self.say(f"The server is unreachable; {run.name} carries on. Reconnecting.")
                lost_at = lost_at or utc_now()
                time.sleep(_RETRY_SECONDS)

    def catch_up(self) -> list[str]:
        news = self.news()
        self.doors.mirror(news.mirror)
        return news.notices


class _RemoteFiles(OverHttp, JobFiles):
    def send(self, run: RunRecord, rank: int, parcel: Parcel) -> list[str]:
        return self.place(run, rank, self.session.upload(parcel))


_OWN_FORMS: dict[type, type] = {Doors: RemoteDoors, JobFiles: _RemoteFiles}


def _wire(target: Any, session: Session, kind: type, part: str | None) -> Any:
    target.session = session
    for operation in served_by(kind, part):
        if operation.method.__name__ not in vars(type(target)):
            setattr(target, operation.method.__name__, session.method(operation))
    return target
