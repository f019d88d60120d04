import itertools
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.errors import GpufleetError
from gpufleet.planning.demand import Demand, Rent
from gpufleet.planning.fleet import FleetView
from gpufleet.planning.market import Market, offers_for
from gpufleet.planning.mounts import (
    Slot,
    VolumeOption,
    check_mounts,
    location_problem,
    match,
    slots_of,
    unavailable,
)
from gpufleet.planning.nodes import new_run
from gpufleet.planning.services.replicas import new_version, publication_of
from gpufleet.planning.volumes import about_to_take, change_problem, cleanup_time, cost_since, owner, users
from gpufleet.records.service import ServiceRecord
from gpufleet.records.volume import Attachment, VolumeRecord
from gpufleet.spec.loading import parse_configuration
from tests.planning.fleets import offer

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def volume(name, region="tor1", record=(), **keys):
    spec = parse_configuration(
        {"type": "volume", "name": name, "backend": "digitalocean", "region": region, "size": 10, **keys}
    )
    fields = {"phase": "active", "disk_id": "d", **dict(record)}
    return VolumeRecord(id=name, name=name, spec=spec, account="a", created_at=NOON, size_gb=10, **fields)


def task(*mounts, name="train", **keys):
    return parse_configuration(
        {"type": "task", "name": name, "commands": ["true"], "volumes": list(mounts), **keys}
    )


def service(*mounts, **keys):
    return parse_configuration(
        {"type": "service", "name": "api", "commands": ["true"], "port": 80, "volumes": list(mounts), **keys}
    )


def placed(run, **job):
    return run.but(jobs=[run.job.but(instance_id="host", **job)])


def test_each_node_fills_in_its_rank():
    spec = task(
        "/srv:/host",
        {"name": ["a-${{ dstack.node_rank }}", "b-${{ dstack.job_num }}"], "path": "/d"},
        nodes=2,
    )

    assert slots_of(spec) == [Slot(0, "/d", ("a-0", "b-0")), Slot(1, "/d", ("a-1", "b-1"))]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (task("dta:/d"), "no volume named 'dta'"),
        (task("east:/d", nodes=2), "volume of its own"),
        (service("east:/d", replicas=2), "2 replicas cannot share"),
        (task("east:/d", "east:/e"), "volume of its own"),
        (task("east:/d", "west:/e"), "east is on digitalocean tor1, west is on digitalocean sfo3"),
    ],
)
def test_mounts_that_can_never_work_are_refused(spec, message):
    with pytest.raises(GpufleetError, match=message):
        check_mounts(spec, {"east": volume("east"), "west": volume("west", "sfo3")})


def test_a_list_lets_a_run_go_to_the_region_of_any_free_volume():
    spec = task({"name": ["east", "west"], "path": "/d"})
    options = [VolumeOption(volume("east"), "is in use by other"), VolumeOption(volume("west", "SFO3"))]

    assert location_problem(spec, options, "digitalocean", "sfo3") is None
    assert "east, which is in use by other" in location_problem(spec, options, "digitalocean", "tor1")
    assert "is not on digitalocean tor1" in location_problem(spec, options, "local", "")
    assert (unavailable(spec, options), unavailable(spec, options[:1])) == (
        [],
        ["volume east is in use by other"],
    )


OPTIONS = [VolumeOption(volume(name)) for name in ("aa", "bb", "cc", "dd")]


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from(["aa", "bb", "cc", "dd"]), min_size=1, max_size=3), min_size=1, max_size=4
    )
)
def test_mounts_get_distinct_volumes_whenever_that_is_possible(choices):
    chosen = match([Slot(0, "/d", tuple(names)) for names in choices], OPTIONS, "digitalocean", "tor1")

    possible = {picks for picks in itertools.product(*choices) if len(set(picks)) == len(picks)}
    assert tuple(each.name for each in chosen) in possible if chosen else not possible


def test_a_job_owns_its_volume_until_it_is_collected_or_moved():
    run = new_run(task("data:/d"), NOON)
    held = Attachment(run_id=run.id, job_id=run.job.id, instance_id="host", instance="pool-0", machine_id="1")
    data = volume("data", record={"attachment": held})

    owning = [placed(run), placed(run, sent=True), placed(run, sent=True, state="done")]
    done_with = [run, placed(run, state="failed"), placed(run, sent=True, state="done", collected=True)]
    assert [owner(data, [each]) for each in (*owning, *done_with)] == [*owning, None, None, None]


def test_of_two_runs_that_would_rent_for_one_volume_only_the_first_does():
    first, second = (new_run(task("data:/d"), NOON + timedelta(seconds=n), renting_in="pool") for n in (0, 1))

    assert about_to_take("data", [first, second], {first.job.id}) is None
    assert about_to_take("data", [first, second], {second.job.id}) == first


def test_cleanup_counts_from_the_last_use_and_waits_for_runs_to_come():
    used = {"last_used_at": NOON + timedelta(hours=2)}
    data = volume("data", record=used, auto_cleanup_duration="1h")
    nightly = new_run(task("data:/d", schedule={"cron": "0 0 * * *"}), NOON)

    assert cleanup_time(data, []) == NOON + timedelta(hours=3)
    assert cleanup_time(data, ["train"]) is None
    spec = service("data:/d", replicas="0..1", scaling={"metric": "rps", "target": 1})
    publication = publication_of(spec, None)
    version = new_version(spec, 1, publication, NOON)
    asleep = ServiceRecord(
        id="s", name="api", user="u", submitted_at=NOON, publication=publication, version=version
    )
    assert (users("data", [nightly], [asleep]), users("other", [nightly], [asleep])) == (["api", "train"], [])
    assert cleanup_time(volume("data", auto_cleanup_duration="off"), []) is None


def test_only_what_keeps_the_data_may_change():
    data = volume("data")

    assert change_problem(data, volume("data", auto_cleanup_duration="1d").spec, None) is None
    assert "`size` of volume data cannot change" in change_problem(data, volume("data", size=20).spec, None)
    assert "belongs to `gpufleet apply`" in change_problem(data, data.spec, "org/research/dev")
    assert change_problem(data.but(left_by="org/research/dev"), data.spec, "org/research/dev") is None
    assert "belongs to the Pulumi stack" in change_problem(
        data.but(stack="org/research/dev"), data.spec, None
    )


def test_a_volume_costs_from_its_order_to_its_deletion():
    data = volume(
        "data", record={"monthly_price": 73, "billed_from": NOON, "ended_at": NOON + timedelta(hours=10)}
    )

    assert cost_since(data, NOON + timedelta(hours=4), NOON + timedelta(days=9)) == pytest.approx(0.6)
    assert cost_since(data, NOON + timedelta(days=1), NOON + timedelta(days=9)) == 0


def test_no_machine_is_rented_in_a_zone_for_a_volume_that_is_in_none():
    place = {"backend": "azure", "region": "eastus"}
    market = Market([offer().model_copy(update={**place, "zones": ["1"]})], NOON)
    pool = FleetView("pool", parse_configuration({"type": "fleet", "name": "pool", "nodes": "0..1"}), [])

    def choice(disk, **keys):
        spec = task("data:/d", image="python", **keys)
        return offers_for(pool, market, Demand(spec, False, volumes=(VolumeOption(disk, None),)))

    made, adopted = volume("data", **place), volume("data", **place, volume_id="theirs")
    assert "data, which is in no zone" in choice(made, availability_zones=["1"]).reasons[0]
    assert isinstance(choice(made), Rent)
    assert isinstance(choice(adopted, availability_zones=["1"]), Rent)
