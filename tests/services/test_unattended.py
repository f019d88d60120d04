"""Services that nobody waits for, and the keys that the other stories leave out. All on the local fleet."""

import pytest

from tests.services.callers import Load, chat, facts
from tests.user import eventually

URL = "http://localhost:3000/proxy/services/main/web/"
SERVE = "exec python3 server.py --host 127.0.0.1 --port $PORT"

pytestmark = pytest.mark.extended


def test_with_no_watcher_a_version_that_got_ready_unseen_serves_and_outlives_a_broken_update(service, user):
    user.apply(service("broken"), "-d", code=None)
    assert user.wait_for_status("web", "failed")["exit_code"] == 3
    user.run("stop", "-y", "web")
    assert (user.store.services.all(), user.runs()["web"]["status"]) == ([], "failed")

    user.apply(service("1", commands=["sleep 5", SERVE]), "-d")
    # As when an image takes a while to pull, and so the host tells the address after `apply` has gone.
    (run,) = user.store.runs.live.all()
    user.store.runs.change(run, lambda r: r.with_job(r.job.id, lambda job: job.but(serving=None)))
    token = user.store.tokens.own()
    eventually(lambda: user.store.runs.live.get(run.id).job.serving)
    eventually(lambda: chat(URL, token).is_success)
    assert not any(group.proven for group in user.store.services.all()[0].version.groups)

    with Load(URL, token) as load:
        broken = user.apply(service("broken", auth=False), "-d", "--wait", code=3)
    assert "so version 1 stays" in " ".join(broken.stderr.split())
    assert set(load.answers) == {"1"}
    assert chat(URL, None).status_code == 403


def test_replicas_are_given_the_addresses_of_a_peer_and_of_a_dynamo_router(service, user):
    peer = "${{ groups[0].replicas[0].IP_ADDRESS }}"
    groups = [
        {
            "name": "front",
            "replicas": 1,
            "commands": [f"VERSION=front {SERVE}"],
            "router": {"type": "dynamo"},
        },
        {"name": "worker", "replicas": 1, "commands": [f"echo {peer} and $DSTACK_ROUTER_INTERNAL_IP", SERVE]},
    ]
    user.apply(service(groups=groups), "-d", "--wait")
    assert user.run("logs", "web", "--replica", "1").stdout.startswith("127.0.0.1 and 127.0.0.1\n")
    assert {facts(chat(URL, user.store.tokens.own()))["version"] for _ in range(6)} == {"front"}


def test_a_service_at_zero_is_shown_and_then_scales_on_requests_a_second(service, user):
    user.env["GPUFLEET_WATCH"] = "1"
    scaling = {"metric": "rps", "target": 1, "window": 30, "scale_up_delay": 0}
    user.apply(service(replicas="0..2", scaling=scaling), "-d", "--wait")
    for command in (["metrics", "web"], ["cp", "web:x", "."], ["attach", "web"]):
        assert "has had no replica yet" in user.run(*command, code=1).stderr
    assert "web" in user.run("event").stdout
    user.run("cost")

    with Load(URL, user.store.tokens.own()) as load:
        eventually(lambda: sum(run.ready for run in user.store.runs.live.all()) == 2, 240)
    assert set(load.answers) == {"1"}
    assert "requests a second" in user.run("logs", "-d", "web").stdout
    user.run("stop", "-y", "web")
    eventually(lambda: not user.processes())


def test_wait_returns_with_a_tasks_exit_code(user):
    waited = user.apply(user.task("job", "sleep 2", "echo hello", "exit 7"), "-d", "--wait", code=7)
    assert (waited.stdout, user.runs()["job"]["exit_code"]) == ("", 7)


def test_a_service_whose_fleet_was_deleted_is_told_and_moves_when_applied_again(service, user, cloud):
    user.apply(user.fleet("old", nodes="0..1"))
    file = service(
        replicas="0..1", scaling={"metric": "rps", "target": 1}, resources={"gpu": "MI300X:1"}, image="x"
    )
    user.apply(file, "-d")
    assert "web has no fleet left" in user.run("fleet", "delete", "-y", "old").stderr
    user.apply(user.fleet("new", nodes="0..1"))
    assert "the fleets that it may use" in user.apply(file, "-d").stderr
    assert user.store.services.all()[0].version.fleets == ["new"]


def test_a_service_that_has_given_up_on_a_replica_says_so_and_an_unchanged_apply_retries(service, user):
    user.apply(file := service(), "-d", "--wait")
    (record,) = user.store.services.all()
    short = record.version.groups[0].but(wanted=2, least=2, most=2, given_up=True)
    user.store.services.put(record.but(version=record.version.with_group(short)))

    user.run("reconcile")
    (serving,) = user.store.runs.live.all()
    assert "no more are tried" in " ".join(user.run("ps").stdout.split())

    assert "given up" in user.apply(file, "-d", "--wait").stderr
    assert not user.store.services.all()[0].version.groups[0].given_up
    assert [run.id for run in user.store.runs.live.all()] == [serving.id]
