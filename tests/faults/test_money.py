"""Budgets at the moment of renting, and the bill."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from gpufleet.agent.protocol import Claim
from gpufleet.errors import GpufleetError
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet.spec.budget import Budget
from gpufleet_control.reports.prometheus import exposition
from gpufleet_providers.steps.machines.renting import NotRented
from gpufleet_providers.steps.machines.returning import give_back
from tests.faults.bench import CREATE, DELETE, HOUR


@pytest.mark.parametrize("owner", ["project main", "fleet pool"])
@pytest.mark.parametrize("gpus", [1, 8])
def test_concurrent_rentals_stop_at_the_hourly_budget(bench, owner, gpus):
    bench.cloud.set_price(gpus, 300)
    bench.cloud.set_stock(gpus, 5)
    bench.cloud.account.maximum_servers = 5
    bench.configure(budget={"per_hour": 6} if owner == "project main" else None)
    budget = Budget(per_hour=6) if owner == "fleet pool" else None

    with ThreadPoolExecutor(5) as pool:
        outcomes = [pool.submit(bench.rent, lease, budget) for lease in [bench.lease(gpus) for _ in range(5)]]

    assert len(bench.cloud.history) == 2
    assert sum(f"budget of {owner}: $6.00/h is billing" in str(o.exception()) for o in outcomes) == 3


def test_a_fleets_budget_counts_only_its_own_machines(bench):
    bench.rent(bench.lease(fleet="other"))

    bench.rent(budget=Budget(per_hour=3))

    assert len(bench.cloud.machines) == 2


def test_a_machine_counts_against_the_budget_until_it_is_confirmed_gone(bench):
    bench.configure(budget={"per_hour": 3})
    instance = bench.rent()
    bench.cloud.fail_next(*DELETE, 401)
    with pytest.raises(GpufleetError, match="not confirmed deleted"):
        give_back(bench.context, instance)

    with pytest.raises(NotRented, match="budget"):
        bench.rent()
    bench.reconcile()
    bench.rent()
    assert len(bench.cloud.requests_to(*CREATE)) == 2


@pytest.mark.parametrize("owner", ["project main", "fleet pool"])
def test_the_minimum_charges_of_deleted_machines_use_up_the_months_budget(bench, owner):
    bench.cloud.set_minimum_minutes(2, 60)
    bench.configure(budget={"per_month": 10} if owner == "project main" else None)
    budget = Budget(per_month=10) if owner == "fleet pool" else None
    give_back(bench.context, bench.rent(bench.lease(2), budget))

    with pytest.raises(NotRented, match=rf"budget of {owner}: \$5.98 of its \$10.00 a month is spent"):
        bench.rent(bench.lease(2), budget)
    assert len(bench.cloud.history) == 1


@pytest.fixture
def billed(bench):
    """A deleted machine of $5.98/h that was held for two hours, and used by `train` for half an hour."""
    instance = bench.age(bench.rent(bench.lease(gpus=2)), 2 * HOUR)
    began = instance.order.placed_at
    give_back(bench.context, instance)
    bench.store.instances.ended.change(instance.id, lambda i: i.but(ended_at=began + timedelta(hours=2)))
    times = {"accepted_at": began, "finished_at": began + timedelta(minutes=30)}
    job = JobRecord(
        id="job", name="train-0-0", state="done", instance_id=instance.id, claim=Claim(share=1), **times
    )
    run = RunRecord(id="run", name="train", user="ada", submitted_at=began, jobs=[job])
    bench.store.runs.archive(bench.store.runs.add(run))
    return bench.user


@pytest.mark.parametrize(
    ("by", "lines"),
    [
        ("run", {"(idle)": (0, 8.97), "train": (2.99, 0)}),
        ("user", {"(idle)": (0, 8.97), "ada": (2.99, 0)}),
        ("fleet", {"pool": (2.99, 8.97)}),
    ],
)
def test_cost_shows_idle_time_as_waste(billed, by, lines):
    report = billed.json("cost", "--by", by, "--since", "1d")

    assert {line["name"]: (line["used"], line["idle"]) for line in report["lines"]} == lines
    assert (report["total"], report["per_hour_now"]) == (11.96, 0)


def test_cost_by_day_is_a_table_with_bars_and_the_budget(bench, billed):
    bench.configure(budget={"per_month": 100})

    table = billed.run("cost", "--by", "day", "--since", "1d").stdout

    assert f"{bench.store.instances.ledger()[0].order.placed_at:%Y-%m-%d}" in table
    assert "░░" in table
    assert "$11.96 since" in table
    assert "of which $8.97 (75%) was idle time" in table
    assert re.search(r"Budget of project main: \$[\d.]+ of \$100.00 this month", table)


def test_the_plan_shows_the_minimum_charge_and_the_paid_time_and_changes_nothing(bench):
    bench.cloud.set_minimum_minutes(2, 60)
    size = {"min": 0, "target": 1, "max": 1}
    fleet = bench.user.fleet(nodes=size, idle_duration="5m", resources={"gpu": "MI300X:2"})

    plan = " ".join(bench.user.run("preview", "-f", fleet).stdout.split())

    assert "$5.98/h more, with a minimum charge of $5.98" in plan
    assert "After 5m idle, but kept warm for the 1h that are paid for" in plan
    assert {request.method for request in bench.cloud.requests} == {"GET"}


def test_scrapes_read_an_ended_machine_again_only_if_its_record_has_changed(bench):
    instances, memory, rented = bench.store.instances, {}, bench.rent()

    def scraped_cost():
        store = bench.user.store
        store.remember_history(memory)
        return float(re.search(rb"\ngpufleet_month_cost_dollars{.*} (.*)", exposition([store]))[1])

    ended = instances.end(rented, "idle", rented.order.placed_at + timedelta(hours=1))
    first = scraped_cost()
    (file,) = instances.ended.folder.iterdir()
    stat = file.stat()
    file.write_text("Whoever reads this again fails.".ljust(stat.st_size))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert scraped_cost() == first > 0

    instances.end(instances.reopen(ended), "idle", rented.order.placed_at + timedelta(hours=2))
    assert scraped_cost() == pytest.approx(2 * first)
