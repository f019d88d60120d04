from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.agent.protocol import Claim, Gpu
from gpufleet.errors import GpufleetError
from gpufleet.planning.clusters import cluster_address, place_nodes, renting_is_futile
from gpufleet.planning.demand import Demand, Rent, Reuse, Unplaceable, eligible_fleets
from gpufleet.planning.market import Market
from gpufleet.planning.nodes import new_run
from gpufleet.planning.sighting import Sighting
from gpufleet.records.fleet import Ceiling
from gpufleet.records.instance import ExpectedJob
from tests.planning.samples import NOON, fleet, offer, own_host, rented_host, seen, task


def place(spec, view, offers=(), **demand):
    return place_nodes(Demand(spec, **demand), [view], lambda: Market(offers, NOON))


def claim_for(host, **resources):
    choices = place(task(resources=resources), fleet(seen(host)))
    return choices[0].claim if isinstance(choices, list) else str(choices)


def test_implicit_minimums_choose_among_offers_but_never_exclude_a_host():
    tiny = offer(1).model_copy(update={"shape": offer(1).shape.model_copy(update={"memory_gb": 4})})

    assert claim_for(own_host(cpus=1, memory_gb=2, disk_gb=10)) == Claim(share=1)
    assert "has 4 GB of memory" in str(place(task(), fleet(nodes="0..1"), [tiny]))
    assert "needs 8" in claim_for(own_host(memory_gb=2), memory="8GB..")


@pytest.mark.parametrize("host", [own_host(gpus=4, memory_gb=881), rented_host(gpus=4)])
def test_a_host_that_reports_a_little_less_than_was_sold_still_matches(host):
    assert len(claim_for(host, gpu="MI300X:4..", memory="896GB..").gpus) == 4
    assert "GB of memory" in claim_for(host, gpu="MI300X:4..", memory="1TB..")


def test_a_job_takes_the_fewest_blocks_that_hold_all_that_it_asks_for():
    host = own_host(gpus=8, blocks="auto", cpus=64)

    assert claim_for(host, gpu="MI300X:1..") == Claim(["gpu0"], 1 / 8)
    assert claim_for(host, gpu="1..", cpu="24..").share == 3 / 8
    assert len(claim_for(host, gpu={"total_memory": "500GB.."}).gpus) == 3
    assert "does not divide" in claim_for(host.but(blocks=3), gpu=1)


def test_upper_bounds_keep_a_job_off_a_dearer_rental_but_not_off_the_users_own_host():
    assert claim_for(own_host(gpus=8), gpu="MI300X:1") == Claim(["gpu0"], 1)
    assert "more than was asked for" in claim_for(rented_host(gpus=4), gpu="MI300X:1")


def test_a_partition_does_not_pass_for_a_whole_card():
    host = own_host()
    eighth = Gpu("p0", "amd", "MI300X", 24, partition="CPX")
    host = host.but(inventory=replace(host.inventory, gpus=[eighth]))

    assert "has MI300X/CPX:24GB:1" in claim_for(host, gpu="MI300X")
    assert claim_for(host, gpu="MI300X:24GB").gpus == ["p0"]


def test_a_cpu_run_prefers_a_cpu_host_then_spare_cpu_and_claims_no_gpu():
    busy_gpu_host = seen(rented_host(), other=Claim(["gpu0"], 1))

    (first,) = place(task(), fleet(busy_gpu_host, seen(own_host(1))))
    (second,) = place(task(), fleet(busy_gpu_host, seen(own_host(1), other=Claim(share=1))))

    assert first.sighting.instance.id == "own1"
    assert (second.sighting, second.claim) == (busy_gpu_host, Claim(spare_cpus=2))


def test_offers_are_in_stock_cheapest_first_and_within_the_approved_ceiling():
    offers = [offer(4), offer(2), offer(1, stock=0)]
    spec, view = task(resources={"gpu": "MI300X"}), fleet(nodes="0..4")

    assert place(spec, view, offers) == [Rent("pool", [offer(2), offer(4)])]
    assert place(spec, view, offers, ceiling=Ceiling.of([offer(2)])) == [Rent("pool", [offer(2)])]


@pytest.mark.parametrize(
    ("fields", "view", "reason"),
    [
        ({"resources": {"gpu": "H100"}}, fleet(nodes="0..1"), "1x has MI300X:192GB:1"),
        ({"resources": {"gpu": "MI300X:2"}}, fleet(nodes="0..1"), "sold out (2x)"),
        ({"max_price": 1}, fleet(nodes="0..1"), "over the `max_price`"),
        ({"creation_policy": "reuse"}, fleet(nodes="0..1"), "existing instances only"),
        ({"regions": ["eu"]}, fleet(nodes="0..1"), "not among the `regions`"),
        ({"availability_zones": ["a"]}, fleet(nodes="0..1"), "`availability_zones`"),
        ({"instance_types": ["8x"]}, fleet(nodes="0..1"), "`instance_types`"),
        ({"spot_policy": "spot"}, fleet(nodes="0..1"), "is not spot"),
        ({"image": None, "commands": ["x"], "resources": {"gpu": 1}}, fleet(nodes="0..1"), "set `image`"),
        (
            {"resources": {"gpu": 1}},
            fleet(seen(rented_host(), j=Claim(["gpu0"], 1)), nodes="0..1"),
            "limit of 1",
        ),
        ({"instances": ["pool-7"]}, fleet(seen(own_host())), "not among the `instances`"),
        ({"backends": ["hotaisle"]}, fleet(seen(own_host())), "not among the `backends`"),
        ({}, fleet(seen(own_host(docker=False))), "no usable Docker"),
        ({}, fleet(Sighting(own_host(), NOON, problem="timed out")), "unreachable: timed out"),
        ({"nodes": 2}, fleet(seen(own_host(0)), seen(own_host(1))), "`placement: cluster`"),
        ({"nodes": 2}, fleet(seen(own_host(0)), placement="cluster"), "only 1 of the 2 nodes"),
        ({"nodes": 3}, fleet(nodes="0..2", placement="cluster"), "may rent only 2 more"),
    ],
)
def test_a_run_that_cannot_start_says_why(fields, view, reason):
    assert reason in str(place(task(**fields), view, [offer(1), offer(2, stock=0)]))


def test_a_cluster_rents_all_of_its_nodes_only_if_stock_and_budget_hold_for_all():
    spec = task(nodes=2, resources={"gpu": 1})
    view = fleet(nodes="0..4", placement="cluster")

    assert [type(choice) for choice in place(spec, view, [offer(1)])] == [Rent, Rent]
    assert "sold out" in str(place(spec, view, [offer(1, stock=1)]))
    assert "budget" in str(
        place(spec, fleet(nodes="0..4", placement="cluster", budget={"per_hour": 5}), [offer(1)])
    )


def test_the_fleet_says_which_address_a_node_has():
    host = own_host(internal_ips=["172.16.0.1", "10.1.0.9"])
    by_network = fleet(ssh_config={"hosts": ["host0"], "network": "10.1.0.0/16"})
    by_name = fleet(ssh_config={"hosts": [{"hostname": "host0", "internal_ip": "192.168.3.3"}]})

    assert cluster_address(by_network, host) == "10.1.0.9"
    assert cluster_address(by_name, host) == "192.168.3.3"


def test_the_local_fleet_is_used_only_with_no_other_or_when_asked_for():
    assert eligible_fleets(task(), []) == ["local"]
    assert eligible_fleets(task(), ["pool"]) == ["pool"]
    assert eligible_fleets(task(backends=["hotaisle"]), []) == []
    assert "local" in eligible_fleets(task(backends=["local"]), ["pool"])
    with pytest.raises(GpufleetError, match="names poll"):
        eligible_fleets(task(fleets=["poll"]), ["pool"])


@given(
    hosts=st.lists(
        st.tuples(st.sampled_from([0, 1, 4, 8]), st.sampled_from([1, 2, "auto"])), min_size=1, max_size=4
    ),
    asks=st.lists(st.tuples(st.integers(0, 8), st.integers(1, 16), st.integers(1, 3)), max_size=12),
)
def test_placements_never_share_a_gpu_overfill_a_host_or_short_a_job(hosts, asks):
    sightings = {f"own{n}": seen(own_host(n, gpus, blocks)) for n, (gpus, blocks) in enumerate(hosts)}
    for number, (gpus, cpus, nodes) in enumerate(asks):
        spec = task(nodes=nodes, resources={"gpu": gpus, "cpu": f"{cpus}.."})
        choices = place(spec, fleet(*sightings.values(), placement="cluster"))
        if isinstance(choices, Unplaceable):
            assert choices.reasons
            continue
        assert len({choice.sighting.instance.id for choice in choices}) == nodes
        for choice in choices:
            assert isinstance(choice, Reuse)
            assert len(choice.claim.gpus) == gpus
            assert max(choice.claim.share * 16, choice.claim.spare_cpus) >= cpus
            planned = {**choice.sighting.planned, str(number): choice.claim}
            sightings[choice.sighting.instance.id] = replace(choice.sighting, planned=planned)
    for sighting in sightings.values():
        claims = sighting.claims.values()
        taken = [gpu for claim in claims for gpu in claim.gpus]
        assert len(taken) == len(set(taken))
        assert sum(claim.share for claim in claims) <= 1 + 1e-9
        assert sum(claim.spare_cpus for claim in claims) <= 16


def test_a_modest_node_leaves_the_only_large_host_to_the_node_that_needs_it():
    groups = [{"name": "head"}, {"name": "worker", "resources": {"memory": "256GB.."}}]
    view = fleet(seen(own_host(0, memory_gb=512)), seen(own_host(1, memory_gb=16)), placement="cluster")

    assert [choice.sighting.instance.id for choice in place(task(groups=groups), view)] == ["own1", "own0"]


def test_renting_stops_once_machines_for_a_job_have_proved_useless():
    spec = task(resources={"gpu": "MI300X:1"})
    run = new_run(spec, NOON)
    host = rented_host().but(expected=[ExpectedJob(run_id=run.id, job_id=run.job.id, resources={})])
    wrong = host.but(inventory=replace(host.inventory, gpus=[Gpu("0", "amd", "MI210", 64)]))
    failed = host.but(phase="terminated")

    assert renting_is_futile(Demand(spec), run, [seen(host)], [host, failed]) is None
    assert "has MI210:64GB:1" in renting_is_futile(Demand(spec), run, [seen(wrong)], [wrong])
    assert "2 machines" in renting_is_futile(Demand(spec), run, [], [failed, failed])
