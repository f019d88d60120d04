"""A service's planners, driven together as reconcile drives them, over hosts and a proxy that are make-believe."""

from datetime import UTC, datetime, timedelta

from gpufleet.agent.protocol import Serving
from gpufleet.planning.services.replicas import new_replica, new_version, place, publication_of
from gpufleet.planning.services.revising import revised
from gpufleet.planning.services.rollouts import next_moves
from gpufleet.planning.services.updates import as_update
from gpufleet.records.service import ServiceRecord
from gpufleet.records.traffic import Traffic
from gpufleet.spec.runs import ServiceSpec

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
SCALING = {"metric": "rps", "target": 10, "scale_up_delay": 60, "scale_down_delay": 600}


def spec_of(**fields):
    commands = {} if "groups" in fields else {"commands": ["one"]}
    return ServiceSpec.from_stored({"name": "web", "port": 8000, **commands, **fields})


class World:
    def __init__(self, **fields):
        self.fields, self.spec, self.now = fields, spec_of(**fields), NOON
        publication = publication_of(self.spec, None)
        version = new_version(self.spec, 1, publication, NOON)
        self.service = ServiceRecord(
            id="s", name="web", user="me", submitted_at=NOON, publication=publication, version=version
        )
        self.runs, self.busy, self.rps, self.held = {}, set(), 0.0, 0
        self.events = []

    @property
    def live(self):
        return [run for run in self.runs.values() if not run.finished]

    @property
    def starting(self):
        return [run for run in self.live if not run.was_ready]

    @property
    def serving(self):
        return [run for run in self.live if run.ready and not run.replica.draining_since]

    def revisions(self):
        return sorted(run.replica.revision for run in self.serving)

    def apply(self, in_place=False, **changes):
        after = spec_of(**(self.fields | changes))
        version = new_version(after, self.service.versions + 1, publication_of(after, None), self.now)
        self.service = as_update(self.service, self.spec, after, version.but(in_place=in_place), self.now)
        self.spec = after

    def step(self, seconds=1):
        self.now += timedelta(seconds=seconds)
        traffic = Traffic(
            rps={60: self.rps},
            held=self.held,
            in_flight=dict.fromkeys(self.busy, 1),
            routed_to=[run.job.id for run in self.serving],
            watched_seconds=1000,
        )
        members = [self.runs[key] for key in self.service.members]
        service, events = revised(self.service, members, self.live, traffic, self.now)
        self.events += events
        moves = next_moves(service, self.live, traffic, self.now)
        for group, slot in moves.add:
            run = new_replica(service, self.spec, group, slot, self.now)
            self.runs[run.id] = run
            self.edit(run, sent=True, state="running", started_at=self.now)
            service = service.but(members={**service.members, run.id: False}, next_number=len(self.runs))
        holders = {place(r.replica.group, r.replica.slot): r.id for r in self.live}
        for run in (run for run in self.live if run.replica.addresses and not run.replica.peers):
            self.membership(run, peers={key: holders[key] for key in run.replica.addresses.values()})
        for run in moves.drain:
            self.membership(run, draining_since=self.now)
        for run in moves.stop:
            self.runs[run.id] = self.runs[run.id].but(stop_requested=True)
            self.edit(run, state="terminated", finished_at=self.now)
        self.service = service
        return moves

    def edit(self, run, **changes):
        self.runs[run.id] = self.runs[run.id].with_job(run.job.id, lambda job: job.but(**changes))

    def membership(self, run, **changes):
        self.runs[run.id] = self.runs[run.id].with_membership(**changes)

    def load(self, run):
        self.edit(run, serving=Serving(ready=True, was_ready=True))

    def fail(self, run, reason="container_exited_with_error", waited=True):
        self.runs[run.id] = self.runs[run.id].but(wait_until=self.now if waited else None)
        self.edit(
            run, state="failed", reason=reason, message="It crashed.", exit_code=3, finished_at=self.now
        )

    def settle(self):
        for _ in range(60):
            self.step()
            for run in self.starting:
                self.load(run)
        return self
