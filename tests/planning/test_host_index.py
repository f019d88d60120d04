import random
from collections import Counter
from dataclasses import replace

from gpufleet.agent.protocol import Claim
from gpufleet.planning.capacity import Capacity, wants_gpu
from gpufleet.planning.clusters import place_nodes
from gpufleet.planning.demand import Demand, Reuse, Unplaceable
from gpufleet.planning.host_index import HostIndex
from gpufleet.planning.nodes import nodes_of
from gpufleet.planning.placement import Fitter, preference
from tests.planning.crowds import some_fleet, some_host, some_queue
from tests.planning.samples import own_host, seen, task


def alone(demand, views):
    """Place a run with no memory of others. For one node, that is trying every host."""
    nodes = nodes_of(demand.task)
    if len(nodes) > 1:
        return place_nodes(demand, views, None)
    demand = replace(demand, node=nodes[0].resources)
    hosts = [(s, Capacity.of_instance(s.instance)) for view in views for s in view.sightings]
    tried = [(host, Fitter(demand).claim_on(*host)) for host in hosts]
    if fitting := [(host, claim) for host, claim in tried if isinstance(claim, Claim)]:
        host, claim = min(
            fitting, key=lambda pair: preference(*pair[0], for_gpus=wants_gpu(demand.resources))
        )
        return [Reuse(host[0], claim)]
    return Unplaceable([f"{host[0].instance.name} {misfit.reason}" for host, misfit in tried])


def test_a_queue_gets_the_places_and_reasons_that_its_runs_would_get_one_at_a_time():
    outcomes = Counter()
    for dice in map(random.Random, range(60)):
        views = {name: some_fleet(name, dice) for name in "ab"}
        plain = {name: {s.instance.id: s for s in view.sightings} for name, view in views.items()}
        kept = {name: replace(view, sightings=HostIndex(view.sightings)) for name, view in views.items()}
        for number, demand in enumerate(some_queue(dice, 50)):
            if dice.random() < 0.15:
                _join_or_change(some_host("a", dice.randrange(14), dice), kept["a"].sightings, plain["a"])
            names = dice.choice(["a", "b", "ab"])
            expected = alone(demand, [replace(views[n], sightings=[*plain[n].values()]) for n in names])

            choices = place_nodes(demand, [kept[name] for name in names], None)

            outcomes[type(choices)] += 1
            if isinstance(choices, Unplaceable):
                assert str(choices) == str(expected)
                continue
            assert choices == expected
            for rank, choice in enumerate(choices):
                host, job_id = choice.sighting.instance, f"{number}-{rank}"
                kept[host.fleet].sightings.count_on(choice, job_id)
                planned = {**choice.sighting.planned, job_id: choice.claim}
                plain[host.fleet][host.id] = replace(choice.sighting, planned=planned)
    assert min(outcomes[list], outcomes[Unplaceable]) > 500


def _join_or_change(sighting, index, plain):
    (index.revise if sighting.instance.id in plain else index.add)(sighting)
    plain[sighting.instance.id] = sighting


def test_a_full_host_is_not_tried_again_for_runs_that_differ_only_in_their_work(monkeypatch):
    tried, claim_on = [], Fitter.claim_on
    monkeypatch.setattr(Fitter, "claim_on", lambda *host: tried.append(host) or claim_on(*host))
    index = HostIndex(seen(own_host(number, gpus=4, blocks="auto")) for number in range(50))
    for number in range(200):
        spec = task(name=f"run-{number}", commands=[f"train {number}"], resources={"gpu": 1})
        index.count_on(index.find(Demand(spec, displaces=frozenset({str(number)}))), str(number))

    assert 200 <= len(tried) <= 200 + 50


def test_a_job_that_is_planned_again_frees_what_it_had():
    index, demand = HostIndex([seen(own_host(gpus=2, blocks=2))]), Demand(task(resources={"gpu": 1}))
    small = index.find(demand)
    index.count_on(index.find(Demand(task(resources={"gpu": 2}))), "job")
    assert isinstance(index.find(demand), Unplaceable)

    index.count_on(small, "job")

    assert index.find(demand).claim.gpus == ["gpu1"]


def test_replicas_whose_commands_let_them_move_get_a_port_where_others_were_refused():
    def replica(command):
        return Demand(task(type="service", port=80, commands=[command]), host_network=True)

    index = HostIndex([seen(own_host(blocks="auto"), other=Claim(ports=[80]))])

    assert "has a replica on port 80" in str(index.find(replica("serve")))
    assert index.find(replica("serve $PORT")).claim.ports == [81]
