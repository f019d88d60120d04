"""Price limits, drift, Markdown and questions."""

import json
import os
import sys
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from gpufleet.errors import GpufleetError
from gpufleet_cli import terminal
from gpufleet_cli.views.plan_reports import plan_json, plan_markdown
from gpufleet_control.plans.reviews import PlanOptions

pytestmark = pytest.mark.slow

ONE_GPU = {"image": "rocm/pytorch", "resources": {"gpu": "MI300X:1.."}}
SCALING = {"replicas": "0..3", "scaling": {"metric": "rps", "target": 1}, "port": 80}


@pytest.mark.parametrize(
    ("kind", "fields", "now", "most"),
    [
        ("task", {}, 2.99, 2.99),
        ("task", {"schedule": {"cron": "0 3 * * *"}}, 0, 2.99),
        ("service", SCALING, 0, 8.97),
        ("service", {**SCALING, "replicas": "1..3"}, 2.99, 8.97),
    ],
)
def test_max_cost_counts_what_may_be_rented_later_and_gives_up_dearer_offers(desk, kind, fields, now, most):
    desk.write("infra/pool", "fleet", nodes="0..3")
    desk.write("infra/run", kind, **ONE_GPU, **fields)

    assert desk.review("infra").most_added > most
    allowed = desk.review("infra", max_cost=most)
    assert (allowed.problems, allowed.price_change, allowed.most_added) == ([], now, pytest.approx(most))
    assert allowed.changes[-1].run.ceiling.price == 2.99
    assert f"run ${most}/h" in desk.review("infra", max_cost=most - 0.01).too_dear


def test_no_limit_admits_a_machine_whose_price_is_unknown(desk):
    desk.write("infra/pool", "fleet")
    desk.write("infra/run", "task", image="x", resources={"gpu": "B200"}, retry=True)
    review = desk.review("infra", max_cost=1e6)

    assert "not listed" in review.too_dear
    assert json.loads(json.dumps(plan_json(review), allow_nan=False))["most_added"] is None
    for limit in (-1, float("nan"), float("inf")):
        with pytest.raises(GpufleetError, match="dollars per hour"):
            PlanOptions(max_cost=limit)


def test_drift_is_found_and_nothing_is_written(desk):
    desk.write("infra/pool", "fleet", nodes="0..4")
    desk.write("infra/train", "task")
    desk.apply("infra")
    gone, unrecorded, changed, _ = (desk.ready() for _ in range(4))
    desk.cloud.add_foreign_vm()
    assert desk.review("infra", refresh=True).drift == []
    desk.edit_job("train", instance_id=gone.id, sent=True, state="running")
    desk.cloud.delete_by_hand(desk.machine(gone).id)
    desk.store.instances.live.remove(unrecorded.id)
    desk.edit(changed, inventory=replace(changed.inventory, gpus=[]))

    def stored():
        return {path: path.read_bytes() for path in desk.user.home.rglob("*.json")}

    before, review = stored(), desk.review("infra", refresh=True, prune=True)

    assert {each.state: each.type for each in review.drift} == {
        "gone": "instance",
        "changed": "instance",
        "unrecorded": "machine",
    }
    assert "gained MI300X" in plan_markdown(review, verbose=False)
    assert review.changes[-1].over
    assert (stored(), len(desk.cloud.machines)) == (before, 4)


def test_markdown_keeps_text_as_text_shows_no_secret_and_fits_a_comment(desk):
    text = "x\n```\n</details><img src=x> @all [a](http://b)\r```\u2028/merge | ~~~"
    desk.write("infra/pool", "fleet")
    desk.write("infra/train", "task", env={"KEY": "hunter2"}, **ONE_GPU)
    review = desk.review("infra")
    noisy = replace(review.changes[1], warnings=[text * 20], problem=text)

    page = plan_markdown(replace(review, changes=[noisy] * 120), verbose=True)

    outside = [token.content for token in MarkdownIt().parse(page) if token.type != "fence"]
    assert not any(word in part for word in ("@all", "<img", "/merge", "http") for part in outside)
    assert "@all" in page
    assert "KEY" in page
    assert "hunter2" not in page
    assert len(page) < 65_536
    assert page.endswith("```\n\n</details>")


def test_piped_answers_are_taken_in_turn_and_a_silent_pipe_is_not_asked(monkeypatch, capsys):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(terminal, "PIPED_ANSWER_SECONDS", 0)
        pipe.write(b"Yes \r\nn\n")

        assert [terminal.confirm("One?"), terminal.confirm("Two?")] == [True, False]
        with pytest.raises(GpufleetError, match="Pass -y"):
            terminal.confirm("Three?")

    assert capsys.readouterr().err == "One? [y/N] yes\nTwo? [y/N] no\n"


def test_the_command_refuses_a_dearer_plan_and_a_slip_is_not_taken_for_changes(desk):
    desk.write("infra/pool", "fleet", nodes=2)

    assert "pool $5.98/h" in desk.user.apply("infra", "--max-cost", "5", code=1).stderr
    assert (desk.cloud.history, desk.store.fleets.all()) == ([], [])
    desk.user.run("preview", "-f", "infra", "--detailed-exitcode", "--prnue", code=1)
