"""Offers, growth and fall-over."""

import pytest

from tests.fakes.hotaisle import Status


def test_offers_show_price_stock_and_minimum_charge(user, hotaisle):
    hotaisle.set_stock(4, 0, listed=True)
    user.configure({**hotaisle.backend, "bare_metal": True})

    lines = [" ".join(line.split()) for line in user.run("offer", "--gpu", "MI300X").stdout.splitlines()]

    assert any("MI300X:192GB:2 26 448GB $5.98/h $5.98 (1h)" in line for line in lines)
    assert any("MI300X:192GB:8" in line and "(8h)" in line for line in lines)
    assert "sold out" in lines[-1]
    assert [
        o["shape"]["gpu_count"] for o in user.json("offer", "--gpu", "2..", "--max-price", "6")["offers"]
    ] == [2]
    assert "No offer matches" in user.run("offer", "--gpu", "H100").stderr
    assert hotaisle.requests_to("POST", "") == []


def test_a_missing_variable_or_a_bad_key_is_named(user, hotaisle):
    user.configure({**hotaisle.backend, "creds": {"type": "api_key", "api_key": "${THE_KEY}"}})

    assert "THE_KEY" in user.run("offer", code=1).stderr
    refused = user.run("offer", code=1, env={"THE_KEY": "not-the-key"}).stderr
    assert "key" in refused
    assert "not-the-key" not in refused


def test_a_fleet_grows_on_demand_falls_over_when_sold_out_and_stops_at_its_limit(user, cloud, gpu_task):
    cloud.set_stock("1x MI300X 8 cores", 0)
    cloud.fail_next("POST", "virtual_machines/$", Status(404))
    user.apply(user.fleet(nodes="0..2"))

    user.apply(gpu_task("one", "sleep 600", gpu="MI300X"), "-d")
    user.apply(gpu_task("two", "sleep 600"), "-d")
    refused = user.apply(gpu_task("three", "true"), code=1)

    assert [machine.shape.gpus for machine in cloud.machines] == [2, 1]
    assert "limit of 2" in refused.stderr
    assert [instance["price"] for instance in user.instances()] == [5.98, 2.99]
    assert "renting 2x MI300X" in user.run("logs", "-d", "one").stdout


@pytest.mark.extended
def test_bare_metal_is_rented_marked_and_matches_its_nominal_memory(user, cloud, lab):
    user.configure({**cloud.backend, "bare_metal": True})
    (offer,) = user.json("offer", "--gpu", "MI300X:8")["offers"]
    resources = {"gpu": "MI300X:8", "memory": f"{offer['shape']['memory_gb']:.0f}GB.."}
    fleet = user.fleet(nodes=1, resources={"gpu": "MI300X:8"})

    plan = user.apply(fleet).stderr
    result = user.apply(user.task("wide", "ls /dev/dri | wc -l", image=lab.IMAGE, resources=resources))

    assert "the fleet keeps 1" in plan
    assert result.stdout == "8\n"
    assert [machine.description.startswith("gpufleet:") for machine in cloud.machines] == [True]
    user.run("delete", "-y", "-f", fleet)
    assert cloud.machines == []
