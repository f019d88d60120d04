"""Only a host that says that it is idle, and has promised to stay so, is deleted."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet.agent.protocol import Claim, Launch
from gpufleet.hosts.client import HostRefused, Unreachable
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import FleetRecord
from gpufleet.records.instance import ExpectedJob, InstanceRecord, Policy
from gpufleet_control.infrastructure.fleets import delete_fleet
from gpufleet_providers.steps.machines.booting import prepare
from gpufleet_providers.steps.machines.returning import HostBusy, condemn_together, give_back
from gpufleet_providers.steps.machines.survey import sight
from gpufleet_providers.steps.machines.tending import tend
from tests.faults.bench import DELETE, HOUR
from tests.user import eventually

pytestmark = pytest.mark.slow


def test_work_that_arrives_just_as_the_idle_time_runs_out_keeps_the_host(bench):
    instance = bench.ready(idle_seconds=0)
    bench.host(instance).before["fence"] = lambda: bench.work(instance)

    assert bench.reconcile() == []

    assert bench.host(instance).status().busy_with.startswith("job")
    assert bench.cloud.requests_to(*DELETE) == []


def test_work_that_arrives_just_after_the_fence_is_turned_away(bench):
    instance = bench.ready(idle_seconds=0)

    def turned_away(_machine):
        with pytest.raises(HostRefused, match="takes no new work"):
            bench.work(instance)

    bench.cloud.before_delete = turned_away
    bench.reconcile()

    assert bench.cloud.machines == []


def test_a_new_host_waits_for_the_job_it_was_rented_for(bench):
    expected = [ExpectedJob(run_id="run", job_id="job", resources={})]
    instance = prepare(bench.context, bench.rent(bench.edit(bench.lease(idle_seconds=0), expected=expected)))

    bench.reconcile()
    assert len(bench.cloud.machines) == 1

    bench.host(instance).release("job")
    bench.reconcile()
    assert bench.cloud.machines == []


def test_a_new_host_waits_for_its_runs_other_nodes_but_not_for_ever(bench):
    expected = [ExpectedJob(run_id="run", job_id="job", resources={})]
    first, _ = (bench.rent(bench.edit(bench.lease(idle_seconds=0), expected=expected)) for _ in range(2))
    host = bench.host(prepare(bench.context, first))

    host.release("job")  # As its reservation runs out.
    tend(bench.context, bench.record(first))
    assert list(host.status().claims) == ["job"]

    host.release("job")
    tend(bench.context, bench.age(first, HOUR))
    assert bench.machine(first).deleted_by == "api"


def test_a_job_that_dies_in_setup_does_not_keep_its_host(bench):
    instance = bench.ready(idle_seconds=0)
    host = bench.host(instance)
    host.submit(Launch("job", "job", Claim(), argv=["/no/such/program"]))

    eventually(lambda: bench.reconcile() == [] and not bench.cloud.machines)

    assert bench.record(instance).reason == "idle_timeout"


def test_looking_at_status_never_restarts_the_timer(bench):
    instance = bench.ready(idle_seconds=HOUR)

    def idle_since():
        status = sight(bench.context, instance).status
        return status.now - status.idle_seconds

    before = idle_since()
    sight(bench.context, instance, inventory=True)
    assert bench.reconcile() == []
    assert idle_since() == pytest.approx(before, abs=0.001)


def test_two_passes_at_once_keep_the_minimum_size_with_no_delete_and_recreate_loop(bench):
    for _ in range(3):
        bench.ready(idle_seconds=0, keep=2)

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda i: tend(bench.context, i), bench.store.instances.live.all() * 2))

    assert (len(bench.cloud.history), len(bench.cloud.machines)) == (3, 2)


def test_idle_duration_off_means_never(bench):
    instance = bench.age(bench.ready(idle_seconds=None), 1000 * HOUR)

    assert tend(bench.context, instance).next_at is None
    assert bench.cloud.requests_to(*DELETE) == []


def test_paid_time_is_used_unless_a_delete_is_asked_for(bench):
    bench.cloud.set_minimum_minutes(2, 60)
    used, deleted = bench.ready(gpus=2, idle_seconds=0), bench.ready(gpus=2, idle_seconds=0)
    assert tend(bench.context, used).next_at == used.paid_until

    give_back(bench.context, deleted)
    assert bench.cloud.machines == [bench.machine(used)]

    bench.age(used, HOUR)
    bench.reconcile()
    assert bench.cloud.machines == []


def test_a_silent_host_is_reported_and_never_taken_for_idle(bench):
    instance = bench.ready(idle_seconds=0)
    bench.host(instance).failure = Unreachable("No answer.")

    assert "$2.99/h) is unreachable" in bench.reconcile()[0]
    assert bench.cloud.requests_to(*DELETE) == []


def test_a_fence_left_by_a_dead_pass_is_lifted_if_the_host_is_wanted(bench):
    instance = bench.ready(idle_seconds=HOUR)
    bench.host(instance).fence()

    bench.reconcile()

    assert bench.work(instance)
    assert bench.cloud.requests_to(*DELETE) == []


def test_a_deletion_that_another_guard_began_is_finished_and_never_undone(bench):
    instance = bench.ready(idle_seconds=HOUR, keep=1)
    bench.host(instance).fence(final=True)
    with pytest.raises(HostRefused):
        bench.host(instance).unfence()

    bench.reconcile()

    assert bench.cloud.machines == []


def test_a_pass_does_not_lift_the_fence_of_a_delete_under_way(bench):
    first, second = bench.ready(idle_seconds=HOUR), bench.ready(idle_seconds=HOUR)
    with ThreadPoolExecutor() as pool:

        def tend_the_first():
            tending = pool.submit(tend, bench.context, first)
            eventually(lambda: tending.done() or any("the size of fleet" in line for line in bench.said))

        bench.host(second).before["fence"] = tend_the_first
        condemn_together(bench.context, [first, second])

    assert bench.host(first).status().fenced
    bench.reconcile()
    assert bench.cloud.machines == []


def test_one_busy_host_spares_all_that_were_to_be_deleted_with_it(bench):
    idle, busy = bench.ready(), bench.ready()
    bench.work(busy)

    with pytest.raises(HostBusy):
        condemn_together(bench.context, [idle, busy])

    assert not bench.host(idle).status().fenced
    bench.reconcile()
    assert len(bench.cloud.machines) == 2


def test_a_refused_fleet_delete_leaves_nothing_for_reconcile_to_finish(bench):
    bench.store.fleets.put(FleetRecord(id="pool", sealed_spec="", created_at=utc_now()))
    instance, seen = bench.ready(), []
    job, host = bench.work(instance), bench.host(instance)
    host.before["fence"] = lambda: seen.append(bench.store.fleets.get("pool").deleting)

    with pytest.raises(HostBusy):
        delete_fleet(bench.context, "pool")
    assert seen == [False]
    assert bench.cloud.requests_to(*DELETE) == []

    host.stop(job, abort=True)
    delete_fleet(bench.context, "pool")
    assert bench.cloud.machines == bench.store.fleets.all() == []


def test_a_host_hears_of_a_policy_that_changed_while_it_was_silent(bench):
    instance = bench.ready(idle_seconds=HOUR, deletes_itself=True)
    host = bench.host(instance)
    host.failure = Unreachable("No answer.")
    bench.edit(instance, policy=Policy(idle_seconds=None), sealed_env="sealed")
    bench.reconcile()

    host.failure = None
    bench.reconcile()
    bench.reconcile()

    assert [orders and orders.idle_seconds for orders in host.orders] == [HOUR, None]
    note = InstanceRecord.model_validate_json(host.note())
    assert note == bench.record(instance).but(sealed_env=None)
