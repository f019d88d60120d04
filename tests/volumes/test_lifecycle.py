"""Creating, adopting and deleting volumes on each cloud, with its faults. Pulumi is not needed for these."""

import math
from datetime import timedelta

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.planning.nodes import new_run
from gpufleet.records.base import utc_now
from gpufleet.spec.loading import parse_configuration
from gpufleet_control.doctor import volumes as checks
from gpufleet_control.doctor.patient import Patient
from gpufleet_control.inputs import Overrides, load
from gpufleet_control.project import Project
from gpufleet_control.reports.costs import budget_uses
from gpufleet_control.upkeep.reconcile import pending_updates
from gpufleet_control.upkeep.volume_upkeep import tend_volumes
from gpufleet_control.watcher.needs import needs_watching
from gpufleet_providers.clouds.volumes import open_disks
from gpufleet_providers.steps.machines.renting import NotRented, rent
from gpufleet_providers.steps.volumes import plan_volume, provide, record
from tests.clouds.accounts import Account
from tests.fakes.azure import FakeAzure
from tests.fakes.digitalocean_volumes import FakeDigitalOceanWithVolumes
from tests.fakes.faults import Drop, Late

pytestmark = pytest.mark.slow


class Owner(Account):
    def __init__(self, folder, fake):
        super().__init__(folder, {**fake.backend, "settling_time": 0})
        self.fake, self.project = fake, Project.of(self.context)

    def plan(self, name="data", **keys):
        written = {"type": "volume", "name": name, "backend": self.fake.TYPE, "region": self.fake.REGION}
        return plan_volume(self.store, parse_configuration({**written, **(keys or {"size": 100})}))

    def apply(self, name="data", **keys):
        return provide(self.context, record(self.context, self.plan(name, **keys).volume))

    def findings(self):
        patient = Patient(self.context)
        return [f"{f.level}: {f.text}" for f in (*checks.recorded(patient), *checks.unrecorded(patient))]


@pytest.fixture(params=[FakeDigitalOceanWithVolumes, FakeAzure], ids=lambda fake: fake.TYPE)
def fake(request):
    with request.param() as cloud:
        yield cloud


@pytest.fixture
def owner(fake, tmp_path):
    return Owner(tmp_path, fake)


def test_a_volume_is_priced_marked_moved_and_deleted_through_lost_replies(owner, fake):
    plan = owner.plan()
    assert plan.volume.monthly_price == {"digitalocean": 10, "azure": 19.71}[fake.TYPE]
    assert (fake.disks, owner.store.volumes.live.all()) == ([], [])

    fake.fail_next(*fake.CREATE_DISK, Drop())
    volume = owner.apply()
    (disk,) = fake.disks
    assert (volume.phase, volume.disk_id, disk.mark, disk.size_gb) == ("active", disk.id, volume.mark, 100)
    assert (owner.plan().action, owner.plan(size=100, auto_cleanup_duration="1h").action) == (
        "none",
        "update",
    )
    report = owner.project.costs("run")
    assert (report.hourly, report.total > 0) == (pytest.approx(volume.monthly_price / 730), True)
    assert owner.findings() == [f"ok: Volume {volume.label} exists."]

    offer = next(offer for offer in owner.cloud.offers() if offer.region == fake.REGION)
    api, machine = open_disks(owner.store, fake.TYPE).api, owner.launch(offer)
    fake.fail_next(*fake.MOVE_DISK, Drop())
    assert api.attach(api.disk(disk.id, fake.REGION), machine.id)[-1] == disk.link
    with pytest.raises(GpufleetError, match="though not by gpufleet, so it was not deleted"):
        owner.project.volumes.delete("data")
    fake.fail_next(*fake.MOVE_DISK, Drop())
    api.detach(api.disk(disk.id, fake.REGION))

    fake.fail_next(*fake.DELETE_DISK, Drop())
    owner.project.volumes.delete("data")
    assert (fake.disks, owner.project.volumes.all(), owner.project.costs("run").hourly) == ([], [], 0)
    assert owner.project.costs("run").volumes["data"] >= report.total


def test_a_create_that_lands_late_is_found_and_a_failed_delete_is_finished(owner, fake):
    late = fake.fail_next(*fake.CREATE_DISK, Late())
    with pytest.raises(GpufleetError, match="may have been created, so it counts as billing"):
        owner.apply()
    assert needs_watching(owner.store)
    assert tend_volumes(owner.context) == []
    assert owner.project.volumes.get("data").volume.phase == "failed"

    late.land()
    assert "was created, but the answer was lost" in owner.findings()[0]
    assert tend_volumes(owner.context) == []
    assert owner.project.volumes.get("data").volume.disk_id == fake.disks[0].id

    fake.fail_next(*fake.DELETE_DISK, 400, times=math.inf)
    with pytest.raises(GpufleetError, match="not confirmed deleted"):
        owner.project.volumes.delete("data")
    assert "counts as billing" in owner.project.reconcile().problems[0]
    fake.clear_faults()
    assert owner.project.reconcile().problems == []
    assert (fake.disks, needs_watching(owner.store)) == ([], False)


def test_a_refused_volume_costs_nothing_and_can_be_corrected(owner, fake):
    for keys, message in (({"size": "99TB"}, "at most"), ({"size": 1, "region": "mars"}, "'mars'")):
        with pytest.raises(GpufleetError, match=message):
            owner.plan(**keys)
    fake.exhaust_quota()
    with pytest.raises(GpufleetError, match="was not created"):
        owner.apply(size=900)
    assert owner.project.costs("run").hourly == 0

    fake.has_quota = True
    assert owner.apply(size=0.5).size_gb == 1


def test_an_adopted_volume_is_never_written_to_or_deleted(owner, fake):
    theirs = fake.add_foreign_disk(size_gb=7)
    for keys, message in (
        ({"volume_id": "nothing"}, "no volume 'nothing'"),
        ({"volume_id": theirs.id, "region": fake.OTHER_REGION}, "Correct `region`"),
    ):
        with pytest.raises(GpufleetError, match=message):
            owner.plan(**keys)

    volume = owner.apply(volume_id=theirs.name)
    assert (volume.disk_id, volume.size_gb, volume.price) == (theirs.id, 7, 0)
    with pytest.raises(GpufleetError, match="is volume data already"):
        owner.plan("again", volume_id=theirs.id)
    owner.project.volumes.delete("data")

    assert (fake.disks, owner.project.volumes.all()) == ([theirs], [])
    assert {request.method for request in fake.requests if "oauth2" not in request.path} == {"GET"}


def test_cleanup_and_deletion_spare_a_volume_that_a_run_waits_for(owner, fake):
    volume = owner.apply(size=1, auto_cleanup_duration="1h")
    assert (needs_watching(owner.store), list(pending_updates(owner.store))) == (True, [])
    nightly = {
        "type": "task",
        "name": "nightly",
        "commands": ["true"],
        "volumes": ["data:/d"],
        "schedule": {"cron": "0 0 1 1 *"},
    }
    run = owner.store.runs.add(new_run(parse_configuration(nightly), utc_now()))

    def two_hours_pass():
        owner.store.volumes.note_use(["data"], utc_now() - timedelta(hours=2))

    two_hours_pass()
    tend_volumes(owner.context)
    with pytest.raises(GpufleetError, match="in use by nightly"):
        owner.project.volumes.delete("data")
    owner.project.stop(run)
    tend_volumes(owner.context)
    assert len(fake.disks) == 1

    two_hours_pass()
    (update,) = pending_updates(owner.store)
    update.run(owner.context)
    assert fake.disks == []
    assert f"Volume {volume.label} was deleted after 1h unused" in owner.store.notices.take()[0]


def test_doctor_names_a_volume_that_vanished_and_one_without_a_record(owner, fake):
    gone, forgotten = owner.apply("gone"), owner.apply("forgotten")
    fake.destroy(fake.disks[0])
    owner.store.volumes.live.remove("forgotten")

    vanished, stray = owner.findings()
    assert vanished.startswith(f"problem: Volume {gone.label} no longer exists")
    assert f"volume_id: {forgotten.disk_id}" in stray
    assert "Its data is lost" in owner.plan("gone").warnings[0]
    assert owner.apply("gone").id != gone.id


def test_a_plan_rents_beside_a_new_volume_and_for_only_one_of_its_runs(owner, fake):
    user, mounts = owner.user, {"image": "busybox", "volumes": ["data:/data"]}
    place = {"backend": fake.TYPE, "region": fake.OTHER_REGION}
    volume = user.write("data.yml", {"type": "volume", "name": "data", "size": 1, **place})
    files = [
        user.task("first", "true", **mounts),
        user.task("second", "true", **mounts),
        volume,
        user.fleet(nodes="0..2"),
    ]

    _, planned, first, second = owner.project.plan(load(files, Overrides(use_profile=False)))

    assert planned.price_change > 0
    assert {offer.region for offer in first.offers} == {fake.OTHER_REGION}
    assert second.problem == "No capacity: volume data is about to be used by first."
    assert fake.disks == []


def test_volumes_count_towards_the_projects_budget(tmp_path):
    with FakeDigitalOceanWithVolumes() as fake:
        owner = Owner(tmp_path, fake)
        owner.user.configure(fake.backend, budget={"per_hour": 1})
        owner.apply(size=7300)

        with pytest.raises(
            GpufleetError, match=r"Volume more .* would pass the budget .* \$1.00/h is billing"
        ):
            owner.plan("more", size=100)
        with pytest.raises(NotRented, match=r"\$1.00/h is billing"):
            rent(owner.context, owner.lease(), None)
        assert owner.plan(size=7300).action == "none"
        assert [use.hourly for use in budget_uses(owner.store)] == [1]
