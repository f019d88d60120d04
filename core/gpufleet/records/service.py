from datetime import datetime
from typing import Any

from pydantic import field_serializer

from gpufleet.records.base import Record, Value
from gpufleet.records.fleet import Ceiling
from gpufleet.records.kubernetes import PodPlace
from gpufleet.records.replicas import Ending, Failure
from gpufleet.records.run import KEPT_NOTES, Note
from gpufleet.spec.traffic import RateLimit, Scaling, ServedModel


class Publication(Value):
    """How a service is reached. It holds no secret."""

    auth: bool = True
    strip_prefix: bool = True
    model: ServedModel | None = None
    rate_limits: list[RateLimit] = []
    read_timeout_seconds: int = 3600
    """How long a replica may take to begin its answer."""
    routed: bool = False
    """It has a router, whose paths other than those for inference stay private."""
    wakes: bool = False
    """It may have no replica, and a request then starts one."""
    gateway: str | None = None
    https: bool = True

    @field_serializer("model")
    def _as_written(self, model: ServedModel | None) -> dict[str, Any] | None:
        # With its defaults filled in, `format: tgi` would not be read back.
        return model.to_stored() if model else None


class Group(Value):
    """Replicas that are alike. A service without `groups` has one."""

    name: str
    revision: int
    """The version that last changed what these replicas run."""
    least: int
    most: int
    wanted: int
    scaling: Scaling | None = None
    resources: str = ""
    router: str | None = None
    needs: list[str] = []
    """The places, as GROUP/SLOT, whose addresses its replicas are given as they start."""
    ceiling: Ceiling | None = None
    pod: PodPlace | None = None
    """Set for replicas on Kubernetes."""
    proven: bool = False
    """A replica of this revision has been ready."""
    given_up: bool = False
    """Its new replicas keep failing, so none is added while the service has one that serves."""
    scaled_at: datetime | None = None
    ready_at: datetime | None = None
    """When one of its replicas last became ready."""

    def bounded(self, replicas: int) -> int:
        return min(max(replicas, self.least), self.most)


class Version(Value):
    """What one apply asked for."""

    number: int = 1
    sealed_spec: str = ""
    bundle: str | None = None
    groups: list[Group] = []
    publication: Publication = Publication()
    fleets: list[str] = []
    offer_count: int = 3
    in_place: bool = False
    """The user has agreed that an old replica stops before its successor starts."""
    ready_seconds: int | None = None
    cron: list[str] = []
    volumes: list[str] = []
    """Those that its replicas may mount, which are in use even while it has none."""

    @property
    def scales(self) -> bool:
        return any(group.scaling for group in self.groups)

    @property
    def tied(self) -> bool:
        """Whether replicas are told each other's addresses, and so cannot be swapped one by one."""
        return any(group.needs for group in self.groups)

    def group(self, name: str | None) -> Group | None:
        return next((group for group in self.groups if group.name == name), None)

    def with_group(self, group: Group) -> "Version":
        return self.but(groups=[group if each.name == group.name else each for each in self.groups])


class ServiceRecord(Record):
    """A service that is under way. Each of its replicas is a run, whose `replica` names this record."""

    name: str
    user: str
    stack: str | None = None
    """The user's own Pulumi stack that declares it. None for the CLI's."""
    home: str | None = None
    """In a shared project, the home that submitted it, unless that is this one."""
    submitted_at: datetime
    publication: Publication
    version: Version = Version()
    fallback: Version | None = None
    """The version to go back to, until the current one has replaced it."""
    versions: int = 1
    """How many there have been, failed ones included."""
    members: dict[str, bool] = {}
    """The ids of the runs that count as its replicas, and whether each has been seen ready."""
    next_number: int = 0
    last_replica: str | None = None
    """The id of the latest, whose log is the service's when it has no other."""
    failure: Failure | None = None
    setbacks: int = 0
    """Replicas that have failed since one last became ready."""
    not_before: datetime | None = None
    """No replica is added until then: after a setback, or for its schedule."""
    ending: Ending | None = None
    notes: list[Note] = []

    def updates(self, group: Group) -> bool:
        """Whether a group is on trial: its failure would undo the current version."""
        earlier = self.fallback.group(group.name) if self.fallback else None
        return self.fallback is not None and (earlier is None or earlier.revision != group.revision)

    def noting(self, text: str, now: datetime) -> "ServiceRecord":
        return self.but(notes=[*self.notes, Note(at=now, text=text)][-KEPT_NOTES:])
