"""The bill, from records on disk."""

from datetime import timedelta

import pytest

from gpufleet.agent.protocol import Claim
from gpufleet.records.job import JobRecord
from gpufleet.records.replicas import Membership
from gpufleet.records.run import RunRecord
from gpufleet.records.service import Publication, ServiceRecord
from gpufleet.store.project import Home
from gpufleet_control.reports.costs import cost_report
from gpufleet_providers.steps.context import Context
from tests.planning.samples import NOON, rented_host


def replica(number, *hours):
    """It had an attempt for each of these hours."""
    starts = [NOON + timedelta(hours=hour) for hour in hours]
    used = {"name": "chat", "state": "failed", "instance_id": "rented0", "claim": Claim(share=1)}
    *earlier, last = [
        JobRecord(id=str(start), accepted_at=start, finished_at=start + timedelta(hours=1), **used)
        for start in starts
    ]
    member = Membership(service_id="service", number=number, revision=1)
    return RunRecord.new("chat", "", NOON, user="ada", replica=member, jobs=[last], earlier_jobs=earlier)


@pytest.mark.parametrize(("grouping", "payer"), [("run", "chat"), ("user", "ada")])
def test_a_service_pays_once_for_every_attempt_of_its_past_and_present_replicas(tmp_path, grouping, payer):
    store = Home(tmp_path).open("main")
    store.instances.ended.put(rented_host().but(ended_at=NOON + timedelta(hours=5)))
    terms = {"name": "chat", "user": "ada", "submitted_at": NOON, "publication": Publication()}
    store.services.put(ServiceRecord(id="service", **terms))
    store.runs.archive(store.runs.add(replica(0, 0)))
    store.runs.add(replica(1, 1, 2))

    lines = cost_report(Context(store), grouping, NOON).lines

    assert {line.name: line.total for line in lines} == pytest.approx({payer: 9, "(idle)": 6})
