"""Rollouts, failures and scaling."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.planning.services.rollouts import is_settled
from gpufleet.planning.services.summaries import summary
from gpufleet.planning.services.updates import with_version
from gpufleet.planning.support import ignored
from gpufleet.records.run import NO_CAPACITY, Wait
from tests.planning.world import SCALING, World, spec_of


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    before=st.integers(1, 4),
    after=st.integers(1, 4),
    breaks_at=st.none() | st.integers(0, 3),
    in_place=st.booleans(),
    dice=st.randoms(use_true_random=False),
)
def test_a_rollout_keeps_its_capacity_cuts_no_request_and_ends_on_one_version(
    before, after, breaks_at, in_place, dice
):
    world = World(replicas=before).settle()
    world.apply(in_place, commands=["two"], replicas=after)
    loaded, broke = 0, False
    for _ in range(80):
        world.busy = {run.job.id for run in world.live if run.was_ready and dice.random() < 0.3}
        moves = world.step()
        assert not {run.job.id for run in moves.stop} & world.busy
        assert len(world.live) <= max(before, after) + (not in_place)
        if not (in_place and broke):
            assert len(world.serving) >= min(before, after) - in_place - broke * (after > before)
        for run in [run for run in world.starting if dice.random() < 0.6]:
            if run.replica.revision == 2 and loaded == breaks_at:
                world.fail(run)
                broke = True
            else:
                world.load(run)
                loaded += 1
    world.busy = set()

    assert world.settle().revisions() == ([1] * before if broke else [2] * after)
    assert is_settled(world.service, world.live)
    assert (world.service.fallback, world.service.ending) == (None, None)
    assert bool(world.service.failure) == broke


def test_a_broken_update_costs_one_replica_and_restores_how_the_service_was_published():
    world = World(replicas=3, auth=False, model="old").settle()
    world.apply(commands=["two"], auth=True, model="new")
    assert (world.service.publication.auth, world.service.publication.model.name) == (True, "old")
    world.step()
    (trial,) = world.starting
    world.fail(trial)

    assert world.settle().revisions() == [1, 1, 1]
    assert len(world.runs) == 4
    assert not world.service.publication.auth
    assert (world.service.failure.version, world.service.failure.exit_code) == (2, 3)


@pytest.mark.parametrize(("minutes", "survives"), [(119, True), (121, False)])
def test_a_model_may_load_for_two_hours(minutes, survives):
    world = World()
    world.step()
    world.step(minutes * 60)
    assert bool(world.live) == survives
    assert survives or "ready_timeout" in world.service.ending.message


def test_an_update_that_never_becomes_ready_is_undone():
    world = World(ready_timeout="10m").settle()
    world.apply(commands=["two"])
    world.step()
    world.step(601)
    assert [run.replica.revision for run in world.live] == [1]
    assert world.service.failure.reason == "ready_timeout_exceeded"


def test_scaling_and_the_fate_of_each_update_are_events():
    world = World(replicas="1..2", scaling=SCALING).settle()
    world.apply(commands=["two"])
    world.step()
    world.fail(world.starting[0])
    world.settle().apply(commands=["three"])
    world.settle().rps = 90
    world.step(3600)

    assert world.events == [
        ("run.rollout", "Version 2 has failed, so version 1 stays."),
        ("run.rollout", "Version 3 has taken over."),
        ("run.scaled", "Scaling from 1 to 2: 90 requests a second."),
    ]


def test_settings_that_no_replica_depends_on_restart_none():
    world = World(replicas=2).settle()
    world.apply(replicas=3, auth=False, rate_limits=[{"rps": 1}], priority=5)
    assert world.settle().revisions() == [1, 1, 1]


def test_only_the_group_that_changed_is_rolled_and_a_dropped_group_goes_last():
    def groups(**commands):
        return [{"name": name, "replicas": 1, "commands": [text]} for name, text in commands.items()]

    world = World(groups=groups(a="x", b="x", c="x")).settle()
    world.apply(groups=groups(a="x", b="y"))
    assert [run.replica.group for run in world.step().drain] == []
    assert {run.replica.group: run.replica.revision for run in world.settle().live} == {"a": 1, "b": 2}


def test_a_crash_at_the_first_start_fails_the_service_and_stops_the_rest():
    world = World(replicas=2)
    world.step()
    world.fail(world.live[0])
    world.step()
    assert (world.service.ending.status, world.live) == ("failed", [])


@pytest.mark.parametrize("reason", ["container_exited_with_error", NO_CAPACITY])
def test_replacements_that_crash_or_waste_machines_come_ever_later_and_then_the_service_fails(reason):
    world, times = World().settle(), []
    while not world.service.ending:
        for run in world.live:
            world.fail(run, reason, waited=False)
            times.append(world.now)
        world.step(10)
    assert len(times) == 3
    assert times[2] - times[1] > times[1] - times[0]


def crashing_beside_one_that_serves(replicas=2):
    world = World(replicas=replicas).settle()
    for _ in range(48):
        for run in world.live[1:]:
            world.fail(run)
        world.step(1800)
    return world


@pytest.mark.parametrize(("replicas", "rented"), [(2, 5), (7, 6)])
def test_replacements_that_crash_while_another_serves_are_given_up_in_plain_sight(replicas, rented):
    world = crashing_beside_one_that_serves(replicas)

    assert (len(world.runs) - replicas, len(world.serving), world.service.ending) == (rented, 1, None)
    assert "no more are tried" in summary(world.service, world.live, None, world.now).service.waits
    assert [kind for kind, text in world.events if "no more are tried" in text] == ["run.rollout"]


@pytest.mark.parametrize("news", ["apply", "host gone", "host silent"])
def test_replacements_that_were_given_up_are_tried_again_after_an_apply_or_when_none_serves(news):
    world = crashing_beside_one_that_serves()
    if news == "apply":
        world.apply()
    elif news == "host gone":
        world.fail(world.live[0], "instance_unreachable")
    else:
        world.membership(world.live[0], lost=True)

    assert world.step().add
    assert world.settle().revisions() == [1, 1]
    assert summary(world.service, world.live, None, world.now).service.waits is None


@pytest.mark.parametrize("reason", ["instance_unreachable", "interrupted_by_no_capacity", NO_CAPACITY])
def test_losing_a_host_or_finding_none_never_fails_a_service_that_has_worked(reason):
    world = World().settle()
    for _ in range(5):
        world.fail(world.live[0], reason)
        world.step(3600)
        world.step(3600)
    assert (world.service.ending, len(world.live)) == (None, 1)


@pytest.mark.parametrize("returns", [True, False])
def test_a_silent_replica_gets_a_stand_in_and_is_stopped_only_once_that_is_ready(returns):
    world = World().settle()
    (silent,) = world.live
    world.membership(silent, lost=True)
    assert (len((moves := world.step()).add), moves.stop) == (1, [])
    world.membership(silent, lost=not returns)
    if returns:
        world.step()
    assert [run.id == silent.id for run in world.settle().live] == [returns]


def test_replicas_that_were_given_a_lost_peers_address_start_afresh():
    worker = {"replicas": 2, "commands": ["join ${{ groups[0].replicas[0].IP_ADDRESS }}"]}
    world = World(groups=[{"replicas": 1, "commands": ["head"]}, worker]).settle()
    first = {run.id for run in world.live}
    world.fail(world.live[0], "instance_unreachable")

    head, *workers = world.settle().live
    assert not first & {run.id for run in world.live}
    assert [run.replica.peers for run in workers] == [{"0/0": head.id}] * 2


@pytest.mark.parametrize(("cron", "status"), [(None, "terminated"), ("0 9 * * *", None)])
def test_max_duration_ends_the_service_or_leaves_it_to_its_schedule(cron, status):
    world = World(replicas=2, schedule=cron and {"cron": cron}).settle()
    world.edit(world.live[0], state="terminated", reason="max_duration_exceeded", finished_at=world.now)
    assert world.settle().live == []
    assert (world.service.ending and world.service.ending.status) == status
    assert len(world.step(24 * 3600).add) == (2 if cron else 0)


def test_scaling_follows_the_load_within_its_range_and_its_delays():
    world = World(replicas="1..4", scaling=SCALING).settle()
    world.rps = 25
    assert len(world.step().add) == 2
    world.rps = 1000
    assert not world.step(50)
    assert len(world.settle().live) == 4
    world.rps = 0
    assert not world.step(400)
    world.step(200)
    assert len(world.settle().live) == 1


def test_a_service_changed_to_scale_to_zero_stays_up_while_in_use_and_wakes_as_its_newest_version():
    world = World().settle()
    world.apply(replicas="0..1", scaling=SCALING)
    world.busy = {world.live[0].job.id}
    assert not world.step(3600)
    world.busy = set()
    assert world.settle().live == []

    world.apply(replicas="0..1", scaling=SCALING, commands=["three"])
    assert world.settle().live == []
    world.held = 1
    world.step()
    world.held = 0
    assert not world.step(3000), "a model that is still loading is not scaled down"
    assert world.settle().revisions() == [3]


def test_an_update_at_zero_that_turns_out_broken_falls_back_for_the_waiting_request():
    world = World(replicas="0..1", scaling=SCALING)
    world.held = 1
    world.settle().held = 0
    world.step(3600)
    world.settle().apply(commands=["two"])
    world.settle().held = 1
    world.step()
    world.fail(world.live[0])
    assert world.settle().revisions() == [1]


def test_old_replicas_stay_where_they_were_and_as_guarded_until_they_take_no_requests():
    world = World(model="old").settle()
    (old,) = world.live
    world.busy = {old.job.id}
    before = world.service.publication
    world.apply(commands=["two"], auth=False, model="new", strip_prefix=False, https=False)
    world.step()
    assert world.service.publication == before

    assert world.settle().revisions() == [2]
    assert not world.runs[old.id].finished
    assert world.service.publication == world.service.version.publication != before


def test_an_update_that_was_planned_before_a_rollback_has_a_way_back_too():
    world = World().settle()
    world.apply(commands=["two"])
    world.step()
    planning = world.service
    world.apply(commands=["two"], auth=False)
    planned, world.service = world.service.version, planning
    world.fail(world.starting[0])
    world.step()

    world.service = with_version(world.service, planned, world.now)
    world.step()
    world.fail(world.starting[0])
    assert (world.settle().revisions(), world.service.ending) == ([1], None)


def test_an_update_takes_in_the_scaling_and_readiness_since_its_plan():
    world = World(replicas="1..4", scaling=SCALING)
    planning = world.service
    world.apply(auth=False)
    planned, world.service, world.rps = world.service.version, planning, 30
    (group,) = with_version(world.settle().service, planned, world.now).version.groups
    assert (group.wanted, group.proven) == (3, True)


def test_a_replica_that_hangs_every_host_gets_only_two_stand_ins():
    world = World().settle()
    for _ in range(10):
        for run in world.live:
            world.membership(run, lost=True)
        world.step()
    assert len(world.live) == 3


def test_a_replica_that_waits_for_a_deleted_fleet_makes_way_for_one_that_may_use_the_new():
    world = World()
    world.step()
    (run,) = world.live
    world.runs[run.id] = run.unplaced().but(wait=Wait(reason="No capacity.", try_at=world.now))
    assert not world.step()
    world.service = world.service.but(version=world.service.version.but(fleets=["new"]))
    assert [each.fleets for each in world.settle().live] == [["new"]]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"scaling": SCALING}, "`scaling`"),
        ({"setup": ["pip install x"]}, "`setup`"),
        ({"stop_criteria": "master-done"}, "`stop_criteria`"),
        ({"groups": [{"replicas": 1, "commands": ["a ${{ secrets.KEY }}"]}]}, "secrets.NAME"),
    ],
)
def test_a_key_that_does_nothing_for_a_service_is_named(fields, named):
    (warning,) = ignored(spec_of(**fields))
    assert named in warning
