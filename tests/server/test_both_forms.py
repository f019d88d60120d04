"""One suite for both forms of `Project`."""

import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.spec.runs import TaskSpec
from gpufleet.store.links import ServerLink
from gpufleet.store.project import Home
from gpufleet_control.inputs import Overrides, load
from gpufleet_control.project import Project
from gpufleet_control.runs.copying import copy
from tests.user import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(params=["local", "http"])
def opened(request, user, market, monkeypatch):
    """Returns a way to open a project, given its name on the shared server."""
    for name in ("GPUFLEET_HOME", "GPUFLEET_WATCH", "PULUMI_HOME"):
        monkeypatch.setenv(name, user.env[name])

    def open_project(name, **options):
        if request.param == "local":
            user.configure(market.backend)
            return Project(**options)
        server = request.getfixturevalue("server")
        Home().save_link(name, ServerLink(url=server.url, token=server.token))
        project = Project(name, **options)
        assert project.url == server.url
        return project

    return open_project


def requests(*files):
    return load(files, Overrides(use_profile=False))


def test_a_run_from_plan_to_outputs(opened, user):
    progress = []
    project = opened("runs", say=progress.append)
    project.secrets.set("word", "s3cret")
    user.write("data.txt", "data\n")
    commands = [
        "cat data.txt",
        "printf '\\377%s\\n' $WORD",
        "until [ -e go ]; do sleep 0.1; done",
        "cp go result",
        "exit 3",
    ]
    fields = {"files": ["data.txt"], "env": {"WORD": "${{ secrets.word }}"}, "outputs": ["result"]}
    task = user.task("job", *commands, **fields)

    (change,) = project.plan(requests(task))
    assert (change.action, change.instances[0].name, change.bundle.files) == ("create", "local", 1)
    assert project.runs() == []
    (run,) = project.start_all([project.submit(change)])
    assert any("sent" in line for line in progress)
    eventually(lambda: b"".join(project.logs(run)).endswith(b"s3cret\n"))
    assert [(each.run.name, each.run.status) for each in project.runs()] == [("job", "running")]
    assert project.plan(requests(task))[0].action == "none"

    ssh = project.doors.login(run).command(["cat", "data.txt"], terminal=False)
    assert subprocess.run(ssh, capture_output=True, text=True, input="").stdout == "data\n"
    copy(project, "job:data.txt", str(user.folder / "back.txt"))
    assert (user.folder / "back.txt").read_text() == "data\n"
    with pytest.raises(GpufleetError, match="has nothing at"):
        copy(project, "job:absent", str(user.folder))
    copy(project, str(user.write("go", "onward")), "job:")

    assert b"".join(project.logs(run, follow=True)) == b"data\n\xffs3cret\n"
    run = project.refresh(run).run
    assert (run.status, run.outcome.exit_code, run.user) == ("failed", 3, project.users.me().name)
    assert project.stop(run).status == "failed"
    assert any("Placed on local" in note.text for note in project.story(run))
    copy(project, "job:", str(user.folder / "saved"))
    assert (user.folder / "saved/result").read_text() == "onward"
    assert project.metrics("job")
    assert {event.actor for event in project.events() if event.kind == "run.submitted"} == {run.user}
    with pytest.raises(GpufleetError, match="has no run named absent"):
        project.run("absent")


def test_fleets_offers_and_costs(opened, user):
    project = opened("fleets")
    offers, problems = project.offers(
        TaskSpec.from_stored({"commands": [":"], "resources": {"gpu": "MI300X:1"}})
    )
    assert problems == []
    assert {offer.shape.gpu_count for offer in offers} == {1}

    fleet = user.fleet(nodes="0..2", resources={"gpu": "MI300X:1"})
    task = user.task("train", "true", image="rocm/pytorch", resources={"gpu": 1})
    planned, run = project.plan(requests(fleet, task))
    assert (planned.action, planned.offers[0], run.price_change) == ("create", offers[0], offers[0].price)
    project.apply_fleet(planned)
    assert [(each.name, each.spec) for each in project.fleets()] == [("pool", planned.spec)]
    assert project.instances_of("pool") == project.billing() == project.volumes.all() == []
    assert project.costs("day").total == 0
    assert project.reconcile().problems == project.catch_up() == []

    project.delete_fleet("pool")
    with pytest.raises(GpufleetError, match="no fleet named pool"):
        project.delete_fleet("pool", {1})


def test_secrets_and_users(opened):
    project = opened("users")
    project.secrets.set("key", "é\n$(x)")
    assert (project.secrets.names(), project.secrets.get("key")) == (["key"], "é\n$(x)")
    project.secrets.delete("key")
    assert project.secrets.values() == {}

    tomorrow = datetime.now(UTC) + timedelta(days=1)
    first, second = project.users.add("ci", "viewer"), project.users.new_token("ci", tomorrow)
    project.users.set_role("ci", "member")
    project.users.revoke("ci", first.id)
    (listed,) = project.users.all()
    assert (listed.role, [(t.id, t.expires_at) for t in listed.tokens]) == ("member", [(second.id, tomorrow)])
    for name, problem in [("ci", "a user already"), ("../x", "A user's name"), ("admin", "server's own")]:
        with pytest.raises(GpufleetError, match=problem):
            project.users.add(name)
    project.users.delete("ci")
    assert project.users.all() == []
