import pytest

from gpufleet.planning.nodes import new_run
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import FleetRecord
from gpufleet_control.applying import declare
from gpufleet_control.changes import FleetChange, GatewayChange, VolumeChange
from gpufleet_control.folders.checkouts import read_folders
from gpufleet_control.inputs import Overrides, load
from gpufleet_control.plans.reviews import PlanOptions, make_review
from gpufleet_control.project import Project
from gpufleet_providers.steps.gateways.serving import enrol
from gpufleet_providers.steps.volumes import provide, record
from tests.faults.bench import Bench


class Desk(Bench):
    """Reviews folders for real, and applies them to the records and the cloud with no Pulumi."""

    def __init__(self, folder, cloud):
        super().__init__(folder, cloud)
        self.project = Project.of(self.context)

    def write(self, path, kind, **fields):
        name = path.rpartition("/")[2]
        usual = {"fleet": {"nodes": "0..2"}, "task": {"commands": ["true"]}}.get(kind, {})
        return self.user.write(f"{path}.yml", {"type": kind, "name": name, **usual, **fields})

    def review(self, *names, given_id=None, **options):
        paths = [self.user.folder / name for name in names]
        requests = load(paths, Overrides(use_profile=False))
        folders = read_folders(paths, requests, given_id=given_id, pruning=options.get("prune", False))
        return make_review(self.project, requests, folders, PlanOptions(**options))

    def actions(self, *names, **options):
        review = self.review(*names, **options)
        return {each.name: each.action for each in (*review.changes, *review.removals)}

    def apply(self, *names, **options):
        review = self.review(*names, **options)
        for change in review.changes:
            declare(self.project, review, change, self._record(change))

    def edit_job(self, name, **fields):
        run = self.store.runs.named(name)
        self.store.runs.archive(run, lambda r: r.but(jobs=[r.job.but(**fields)]))

    def _record(self, change):
        store, sealed = self.store, self.store.keys.seal(change.spec.to_stored())
        if change.action == "none":
            return getattr(change, "run", None)
        if isinstance(change, FleetChange):
            store.fleets.put(FleetRecord(id=change.name, sealed_spec=sealed, created_at=utc_now()))
        elif isinstance(change, VolumeChange):
            provide(self.context, record(self.context, change.volume))
        elif isinstance(change, GatewayChange):
            enrol(store, change.gateway)
        elif change.service:
            store.services.put(
                change.service.record.but(version=change.service.record.version.but(sealed_spec=sealed))
            )
            return change.run
        else:
            return store.runs.add(
                new_run(change.spec, utc_now(), sealed_spec=sealed, fleets=change.run.fleets)
            )
        return None


@pytest.fixture
def desk(hotaisle, tmp_path):
    desk = Desk(tmp_path, hotaisle)
    yield desk
    desk.close()
