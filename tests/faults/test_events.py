"""Events and the webhook, with the real steps against the fake cloud."""

from datetime import timedelta

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.planning.queue import without_capacity
from gpufleet.records.base import utc_now
from gpufleet.records.event import EventFilter, Target
from gpufleet.records.instance import ExpectedJob, ownership_mark
from gpufleet.records.run import Repetition, RunRecord
from gpufleet_control.upkeep.announcing import GIVE_UP_AFTER, announce, note_budgets
from gpufleet_control.watcher.needs import needs_watching
from gpufleet_providers.steps.collecting import conclude
from gpufleet_providers.steps.machines.returning import give_back
from tests.fakes.faults import Drop, Reply
from tests.fakes.server import FakeServer
from tests.faults.bench import HOUR
from tests.user import eventually

SECRET = "T000-marker-41c7"


@pytest.fixture
def hook_server():
    server = FakeServer("127.0.0.1", lambda _: Reply(204), lambda _: [])
    yield server
    server.close()


@pytest.fixture
def hook(bench, hook_server, monkeypatch):
    monkeypatch.setenv("HOOK", SECRET)
    webhook = {"url": f"{hook_server.origin}/${{HOOK}}"}
    bench.user.configure(
        {**bench.cloud.backend, "settling_time": 0}, webhook=webhook, budget={"per_month": 10}
    )
    return hook_server


def told(store, **wanted):
    return [(event.actor, event.kind, event.message) for event in store.events.latest(EventFilter(**wanted))]


def submitted(store, name, **fields):
    return store.runs.add(RunRecord.new(name, "no GPU", utc_now(), user="researcher", **fields))


def end(store, run, state, **fields):
    job = {"state": state, "sent": True, "collected": True, "finished_at": utc_now(), **fields}
    return conclude(store, run, lambda current: current.but(jobs=[current.job.but(**job)]))


def make_due(store, age=timedelta(0)):
    for waiting in store.events.outbox.all():
        store.events.outbox.put(waiting.but(try_at=utc_now(), event=waiting.event.but(at=utc_now() - age)))


@pytest.mark.slow
def test_each_machine_has_its_reason_to_come_and_to_go(bench):
    store, run = bench.store, submitted(bench.store, "train")
    lease = bench.edit(bench.lease(), expected=[ExpectedJob(run_id=run.id, job_id=run.job.id, resources={})])
    store.user = "operator"
    give_back(bench.context, bench.rent(lease))
    bench.ready(idle_seconds=0)
    bench.reconcile()

    story = told(store, within=[Target(type="fleet", name="pool")])
    assert [(actor, kind.removeprefix("instance.")) for actor, kind, _ in story] == [
        *[("researcher", "rented"), ("operator", "terminating"), ("operator", "deleted")],
        *[("gpufleet", "rented"), ("gpufleet", "ready"), ("gpufleet", "deleted")],
    ]
    for position, why in {
        0: "/h) for run train",
        2: "a user asked",
        3: "to its size",
        5: "it was idle",
    }.items():
        assert why in story[position][2]
    assert len(told(store, targets=[Target(type="run", name="train")])) == 1
    assert len(told(store, within=[Target(type="run", name="train")], target_types=["instance"])) == 3
    assert told(store, since=utc_now()) == []


def test_a_teardown_goes_through_when_no_event_can_be_written(bench):
    folder = bench.store.folder / "store"
    folder.mkdir(parents=True)
    (folder / "events").write_text("in the way")

    give_back(bench.context, bench.rent())

    assert bench.cloud.machines == []
    assert bench.store.instances.live.all() == []


def test_attempts_of_retried_and_scheduled_runs_are_each_told_once(bench):
    store = bench.store
    retried = submitted(store, "a", repetition=Repetition(retry_on=["error"], retry_seconds=60))
    end(store, end(store, retried, "failed", exit_code=3), "done")
    nightly = submitted(store, "b", repetition=Repetition(cron=["0 0 * * *"]))
    nightly = end(store, nightly, "failed", exit_code=3)
    conclude(store, nightly, lambda run: run.ended("failed", "no_room", "Sold out.", utc_now()))

    def kinds(name):
        return [
            kind
            for _, kind, _ in told(store, targets=[Target(type="run", name=name)])
            if kind != "run.queued"
        ]

    assert kinds("a") == ["run.submitted", "run.retrying", "run.done"]
    assert kinds("b") == ["run.submitted", "run.failed", "run.failed"]


def test_old_events_go_and_pages_follow_on(bench):
    events = bench.store.events
    for number in range(5):
        events.record("volume.created", "data", str(number), once=str(number))
    events.prune(kept=4)
    page = events.latest(EventFilter(), 2)
    assert [event.message for event in [*events.latest(EventFilter(), 9, page[0].id), *page]] == list("1234")


@pytest.mark.slow
def test_the_webhook_hears_once_of_ends_strays_and_budgets(bench, hook):
    store = bench.store
    assert not needs_watching(store)
    run = submitted(store, "train")
    end(store, run, "failed", exit_code=7, message="<!channel>")
    assert needs_watching(store), "an event waits to be sent"
    held = submitted(store, "held")
    why = "It would pass the budget of project main."
    conclude(store, held, lambda current: without_capacity(current, why, utc_now()))
    bench.age(bench.rent(), 3 * HOUR)
    bench.cloud.add_foreign_vm().description = ownership_mark(store.keys.project_id, "unknown")

    for _ in range(2):
        conclude(store, run)
        note_budgets(store)
        bench.reconcile()
        assert announce(store) == []

    bodies = [request.json for request in hook.requests]
    assert [(body["event"]["kind"], body["event"]["target"]["name"]) for body in bodies][:4] == [
        *[
            ("run.failed", "train"),
            ("run.failed", "held"),
            ("project.budget", "main"),
            ("project.budget", "main"),
        ]
    ]
    assert [body["event"]["kind"] for body in bodies[4:]] == ["instance.stray"]
    assert bodies[0]["text"] == "[main] train failed with exit code 7. &lt;!channel&gt;"
    assert "of its $10.00 a month" in bodies[3]["text"]
    assert {request.path for request in hook.requests} == {f"/{SECRET}"}


def test_a_webhook_in_trouble_is_tried_again_in_order_then_given_up_and_its_url_is_never_told(bench, hook):
    store, said = bench.store, []
    for name in ("first", "second"):
        end(store, submitted(store, name), "done")
    for fault in (503, Drop()):
        hook.fail_next("POST", "", fault)
        said += announce(store) + announce(store)
        make_due(store)
    assert len(said) == len(hook.requests) == 2, "it pauses between tries"
    announce(store)
    assert [request.json["event"]["target"]["name"] for request in hook.requests] == ["first"] * 3 + [
        "second"
    ]
    assert len({request.headers["idempotency-key"] for request in hook.requests}) == 2

    for status, age in ((404, timedelta(0)), (500, GIVE_UP_AFTER)):
        end(store, submitted(store, "late"), "done")
        hook.fail_next("POST", "", status)
        make_due(store, age)
        announce(store)
        said += store.notices.take()
        assert f"It answered {status}" in said[-1]
    assert not needs_watching(store)
    written = [path.read_bytes() for path in bench.user.home.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in content for content in [*written, str(said).encode()])


def test_a_home_without_the_webhook_leaves_a_teammates_events_waiting(bench, hook):
    end(bench.store, submitted(bench.store, "train"), "done")
    bench.configure()
    assert (announce(bench.store), needs_watching(bench.store)) == ([], False)
    assert len(bench.store.events.outbox.keys()) == 1


@pytest.mark.extended
def test_the_watcher_reports_a_run_that_nobody_follows_and_then_goes(user, hook_server):
    user.configure(webhook={"url": hook_server.origin})
    hook_server.fail_next("POST", "", 503)

    user.apply(user.task("brief", "sleep 3"), "-d", env={"GPUFLEET_WATCH": "1"})

    eventually(lambda: [request.status for request in hook_server.requests] == [503, 204])
    assert hook_server.requests[1].json["text"].startswith("[main] brief finished after")
    eventually(lambda: not user.watchers())
    assert user.json("metrics", "brief")["samples"][0]["memory_bytes"] > 0
    assert [event["kind"] for event in user.json("event", "--target-run", "brief", "list")["events"]] == [
        *("run.submitted", "run.running", "run.done")
    ]


@pytest.mark.parametrize(
    "webhook", [{"url": f"ftp://{SECRET}"}, {"url": "http://127.0.0.1", "events": ["failed"]}]
)
def test_a_bad_webhook_is_refused_without_its_url(bench, webhook):
    bench.user.configure(webhook=webhook)
    with pytest.raises(GpufleetError, match=r"webhook.*Should") as refusal:
        bench.store.settings()
    assert SECRET not in str(refusal.value)
