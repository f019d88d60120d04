"""Timers that delete idle machines: in the project's own home, and on an always-on host."""

import shutil
import subprocess
import sys
import sysconfig
from datetime import timedelta
from pathlib import Path

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.store.project import Home, Store
from gpufleet_control.teardown.firing import LOG_BYTES, log_file
from gpufleet_control.teardown.outpost import founding, patrol
from gpufleet_providers.steps.briefing import Identity
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.guards import outlook_for, timer_name, timer_problem
from tests.components.mocked_stack import declare, execute
from tests.journeys.guarded import booted, files_holding, run_job, stand_in_for_cron, use_variable_for_key
from tests.shared import REPOSITORY, require
from tests.user import eventually

INSTALL = ("teardown", "install", "--scheduler", "cron")
A_MINUTE_OR_TWO = 240


@pytest.fixture
def crontab(user, hotaisle):
    use_variable_for_key(user, hotaisle)
    return stand_in_for_cron(user)


def fire(crontab):
    """Run the crontab's line as cron would."""
    command = crontab.read_text().split(" ", 5)[5]
    return subprocess.run(["/bin/sh", "-c", command], env={"PATH": "/usr/bin:/bin"}).returncode


def plan(user):
    fleet = user.fleet(nodes="0..1", idle_duration="5m", resources={"gpu": "MI300X:1"})
    task = user.task("train", "true", image="rocm/pytorch", resources={"gpu": "MI300X:1"})
    return user.run("apply", "-f", fleet, "-f", task, answer="n\n", code=None).stderr


def test_plans_count_on_a_timer_only_while_it_is_installed(user, hotaisle, crontab):
    user.run(*INSTALL)

    assert files_holding(user.home.parent, hotaisle.api_key) == []
    shown = plan(user)
    assert "by a cron timer (every 1m)" in shown
    assert "stops while this computer sleeps" in shown

    crontab.write_text("")
    assert "Nothing is guarding" in plan(user)
    assert "removed from cron" in user.run("teardown").stdout


def test_each_run_renews_or_withdraws_the_proof(user, hotaisle, crontab, monkeypatch):
    monkeypatch.setenv("PATH", user.env["PATH"])
    user.run(*INSTALL)
    store, name = user.store, timer_name(user.store)
    store.notices.post("for the user")
    store.guards.change(name, lambda timer: timer.but(proved_at=utc_now() - timedelta(hours=1)))
    assert "has not run since" in timer_problem(store.guards.get(name))

    log_file(store, name).write_bytes(bytes(LOG_BYTES + 1))
    assert fire(crontab) == 0
    assert timer_problem(store.guards.get(name)) is None
    assert Path(f"{log_file(store, name)}.1").exists()

    hotaisle.account.api_key = "rotated"
    fire(crontab)
    (timer,) = user.json("teardown", "status")["timers"]
    assert (timer["guarding"], timer["proved_accounts"]) == (False, [])
    assert "rejected the API key" in timer["problem"]
    assert "rejected the API key" in log_file(store, name).read_text()
    assert store.notices.take() == ["for the user"]


def test_an_install_that_proves_nothing_changes_nothing(user, crontab):
    assert "CLOUD_KEY is not set" in user.run(*INSTALL, env={"CLOUD_KEY": ""}, code=1).stderr
    assert "cron cannot run" in user.run(*INSTALL, "--every", "7m", code=1).stderr
    assert (crontab.read_text(), user.store.guards.all()) == ("", [])

    user.run(*INSTALL)
    before = crontab.read_text(), user.store.guards.all()
    refused = user.run(*INSTALL, "--every", "5m", env={"CLOUD_KEY": "wrong"}, code=1)
    assert "rejected the API key" in refused.stderr
    assert (crontab.read_text(), user.store.guards.all()) == before

    user.run("teardown", "uninstall")
    assert (crontab.read_text(), user.store.guards.all()) == ("", [])


def test_timer_names_differ_between_homes_projects_and_jobs(tmp_path):
    stores = [Store(Home(tmp_path / home), project) for home in "ab" for project in ("main", "other")]
    assert len({timer_name(store, job) for store in stores for job in (None, "p/dev/guard")}) == 8


def test_an_outpost_never_takes_over_a_home_that_is_in_use(user, hotaisle):
    user.configure(hotaisle.backend)
    before = user.store.home.config_file.read_text()
    with pytest.raises(GpufleetError, match="in use"), founding(user.store, Identity.of(user.store)):
        pass
    assert user.store.home.config_file.read_text() == before


@pytest.fixture
def server(lab):
    """A host with real cron and sshd, and this checkout's gpufleet in ~/.local/bin."""
    host = lab.start_host(gpus=0, docker=False, images=None)
    version = host.run("python3 -c 'import sys; print(sys.version_info[:2])'").strip()
    require(version == str(sys.version_info[:2]), "needs the system's Python to be this one's version")
    layers = [REPOSITORY / layer for layer in ("cli", "control", "components", "providers", "core")]
    for source in (Path(sysconfig.get_path("purelib")), *layers):
        if subprocess.run(["cp", "-al", source, host.folder], capture_output=True).returncode:
            shutil.rmtree(host.folder / source.name, ignore_errors=True)
            shutil.copytree(source, host.folder / source.name)
    paths = " ".join(f"/lab/{name}" for name in ("site-packages", *(layer.name for layer in layers)))
    host.run(f"""
        python3 -m venv --without-pip /opt/gpufleet
        printf '%s\\n' {paths} >$(echo /opt/gpufleet/lib/*/site-packages)/checkout.pth
        mkdir -p /root/.local/bin
        printf '#!/bin/sh\\nexec /opt/gpufleet/bin/python -m gpufleet_cli "$@"\\n' >/root/.local/bin/gpufleet
        chmod +x /root/.local/bin/gpufleet
    """)
    return host


@pytest.mark.extended
def test_cron_deletes_an_idle_machine_with_no_shell_variables(user, cloud, server, monkeypatch):
    user.home = server.folder / "home"
    use_variable_for_key(user, cloud)
    monkeypatch.setenv("CLOUD_KEY", cloud.api_key)
    instance = booted(user.store, idle_seconds=3600)
    gpufleet = "GPUFLEET_HOME=/lab/home GPUFLEET_WATCH=0 /root/.local/bin/gpufleet"

    server.run(f"CLOUD_KEY={cloud.api_key} {gpufleet} teardown install")
    assert cloud.api_key not in server.run("crontab -l")
    assert len(cloud.machines) == 1

    user.store.instances.change(instance, lambda i: i.but(policy=i.policy.but(idle_seconds=1)))
    eventually(lambda: not cloud.machines and not user.store.instances.live.all(), A_MINUTE_OR_TWO)
    assert "guarding" in server.run(f"{gpufleet} teardown")


@pytest.mark.extended
def test_a_job_on_an_always_on_host_saves_logs_and_deletes(user, cloud, server, monkeypatch):
    use_variable_for_key(user, cloud)
    monkeypatch.setenv("CLOUD_KEY", cloud.api_key)
    connection = {"host": server.address, "user": server.user, "host_key": server.host_key}
    program = f"TeardownJob('guard', connection={connection})"

    resources = declare(user, program, ssh=server.ssh_command)["resources"]

    store, instance = user.store, booted(user.store, idle_seconds=20)
    run_job(store, instance, "train", "echo trained")
    outlook = outlook_for(store, instance, 1)
    assert f"a cron timer on {server.address}" in outlook.text
    assert outlook.warning is None

    eventually(lambda: not cloud.machines, A_MINUTE_OR_TWO)
    logs = f"GPUFLEET_HOME=~/.gpufleet-jobs/main-{store.keys.project_id} ~/.local/bin/gpufleet logs train"
    assert server.run(f"export HOME=/root; {logs}") == "trained\n"

    for name in ("guard-proof", "guard-timer"):
        deleted = execute(resources[name], "delete", user.env, server.ssh_command)
        assert deleted.returncode == 0, deleted.stderr
    assert (server.run("crontab -l"), store.guards.all()) == ("", [])
    assert files_holding(server.folder / "volumes/root/.gpufleet-jobs", "PRIVATE KEY") == []
    assert server.run(f"export HOME=/root; {logs}") == "trained\n"


@pytest.mark.extended
def test_an_outpost_touches_only_what_is_provably_due(user, cloud, tmp_path):
    store, outpost = user.store, Store(Home(tmp_path / "outpost"), "main")
    with founding(outpost, Identity.of(store)):
        pass
    first, second = (booted(store, idle_seconds=0, keep=1) for _ in range(2))
    agent = Context(store).agent(second)
    stranger = cloud.add_foreign_vm(boot=False)
    done = run_job(store, first, "first", "echo first")
    busy = run_job(store, second, "second", "sleep 600", wait=False)

    def left_after_a_pass():
        patrol(Context(outpost), utc_now() + timedelta(minutes=1))
        return [machine.name for machine in cloud.machines if machine is not stranger]

    note = agent.note()
    agent.leave_note("")
    assert len(left_after_a_pass()) == 2, "a host with no note does not count towards the minimum"
    assert b"".join(outpost.logs.read(done)) == b"first\n"
    assert b"".join(chunk for _, chunk in Context(store).agent(first).read_log(done)) == b"first\n"

    agent.leave_note(note)
    owners = Context(store).agent(first)
    misleading = InstanceRecord.model_validate_json(owners.note()).with_rental(machine_id=stranger.id)
    owners.leave_note(misleading.model_dump_json())
    assert left_after_a_pass() == [second.rental.machine_name]

    agent.stop(busy, abort=True)
    assert len(left_after_a_pass()) == 1, "the fleet keeps its minimum"

    noted = InstanceRecord.model_validate_json(note)
    agent.leave_note(noted.but(policy=noted.policy.but(keep=0)).model_dump_json())
    busy = run_job(store, second, "third", "sleep 600", wait=False)
    assert len(left_after_a_pass()) == 1, "it is busy"
    agent.stop(busy, abort=True)
    cloud.machines[0].host.power_off()
    assert len(left_after_a_pass()) == 1, "it is silent"
    assert stranger in cloud.machines
