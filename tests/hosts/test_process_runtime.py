"""Jobs without an image."""

import os
import random
import shutil
import subprocess
import sys

import pytest

from gpufleet.agent.processes import find_process
from gpufleet.agent.protocol import Claim, Mount
from tests.hosts.access import Visitor
from tests.hosts.jobs import (
    SAVES_ON_INTERRUPT,
    SECRET,
    agent_of,
    diagnostics,
    ending,
    eventually,
    log_of,
    run,
    start,
)
from tests.shared import require

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_the_log_is_exactly_the_jobs_bytes(agent, shell):
    script = r"echo a; echo b >&2; echo c > /dev/stderr; cat; printf 'd\r\n\377'; exit 3"

    result = run(agent, script, shell=shell)

    assert result.log == b"a\nb\nc\nd\r\n\xff"
    assert result.ending == ("failed", "container_exited_with_error", 3)
    assert result.status.log_bytes == len(result.log)


def test_a_flood_arrives_whole_and_its_unfinished_line_shows_while_the_job_runs(agent, tmp_path):
    flood = random.Random(0).randbytes(3 * 2**20) + b"\r50%"
    (tmp_path / "flood").write_bytes(flood)
    job_id = start(agent, f"cat {tmp_path}/flood; exec sleep 600")

    eventually(lambda: agent.job(job_id).log_bytes >= len(flood))
    agent.stop(job_id, abort=True)

    assert log_of(agent, job_id) == flood


def test_a_signal_is_its_number_plus_128(agent):
    status = run(agent, "kill -TERM $$").status

    assert status.exit_code == 143
    assert "SIGTERM" in status.message


def test_a_job_has_a_clean_environment_of_its_own(agent, folder, monkeypatch):
    monkeypatch.setenv("CLOUD_KEY", SECRET)
    monkeypatch.setenv("PIP_INDEX_URL", f"https://me:{SECRET}@index.test")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/rocm/lib")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    result = run(agent, 'cat "$DSTACK_MPI_HOSTFILE"; pwd; env', env={"MINE": "a b"}, working_dir="~/code")

    hostfile, working_dir, *rest = result.lines
    seen = dict(line.split("=", 1) for line in rest)
    assert SECRET not in str(seen)
    assert (seen["MINE"], seen["LD_LIBRARY_PATH"], seen["CUDA_VISIBLE_DEVICES"]) == (
        "a b",
        "/opt/rocm/lib",
        "",
    )
    assert working_dir == seen["DSTACK_WORKING_DIR"] == seen["HOME"] + "/code"
    assert seen["HOME"].startswith(str(folder))
    assert hostfile == "localhost"


def test_secrets_stay_out_of_arguments_and_leave_the_disk(agent, folder):
    job_id = start(agent, f": {SECRET}; echo up; sleep 60", env={"TOKEN": SECRET})
    arguments = subprocess.run(["ps", "-Aww", "-o", "args="], capture_output=True, text=True).stdout
    agent.stop(job_id, abort=True)

    assert SECRET not in arguments
    assert [
        path
        for path in folder.rglob("*")
        if path.is_file() and not path.is_symlink()
        if SECRET.encode() in path.read_bytes()
    ] == []


def test_python_resolves_where_only_python3_exists(agent, tmp_path, monkeypatch):
    (tmp_path / "python3").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(tmp_path))

    assert run(agent, "python -c 'print(42)'").log == b"42\n"


def test_a_stop_lets_the_command_save_its_work(agent):
    job_id = start(agent, f'{sys.executable} -c "{SAVES_ON_INTERRUPT}" && echo next')

    assert ending(agent.stop(job_id))[:2] == ("terminated", "terminated_by_user")
    assert log_of(agent, job_id) == b"up\nsaved\n"


def test_an_abort_does_not_wait(agent):
    job_id = start(agent, "trap '' INT; echo up; sleep 60", stop_seconds=60)

    assert ending(agent.stop(job_id, abort=True)) == ("aborted", "aborted_by_user", 137)


def test_a_job_that_ignores_its_time_limit_is_killed_after_its_grace(agent):
    result = run(agent, "trap '' INT; sleep 60", max_seconds=1, stop_seconds=1)

    assert result.ending == ("terminated", "max_duration_exceeded", 137)
    assert 2 <= result.status.finished_at - result.status.started_at < 6


def test_a_daemon_ends_with_its_job(agent):
    code = "from subprocess import *; print(Popen(['sleep', '60'], start_new_session=True).pid)"

    result = run(agent, argv=[sys.executable, "-c", code])

    assert result.status.state == "done"
    assert not find_process(int(result.log))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"argv": ["no-such-program"]}, "no-such-program"),
        ({}, "nothing to run"),
        ({"script": "true", "user": "no-such-user"}, "no-such-user"),
        ({"script": "true", "claim": Claim(["no-such-gpu"])}, "no-such-gpu"),
    ],
)
def test_a_job_that_cannot_start_says_why(agent, fields, words):
    result = run(agent, **fields)

    assert (result.ending, result.log) == (("failed", "executor_error", None), b"")
    assert words in result.status.message


def test_forgetting_a_job_spares_what_it_mounted(agent, folder, tmp_path):
    mounts = [
        Mount(str(tmp_path / "cache"), "~/.cache/x"),
        Mount(str(tmp_path / "same"), str(tmp_path / "same")),
    ]
    script = f"touch ~/.cache/x/a {tmp_path}/same/b && mkdir -p locked/in && chmod -R a-w locked"
    job_id = run(agent, script, mounts=mounts).status.job_id

    agent.forget(job_id)

    assert (os.listdir(tmp_path / "cache"), os.listdir(tmp_path / "same")) == (["a"], ["b"])
    assert os.listdir(folder / "jobs") == []


def test_a_python_version_gets_an_environment_with_pip(agent):
    version = "{}.{}".format(*sys.version_info)

    result = run(agent, "python -V; echo $DSTACK_VENV_DIR; command -v pip; uv -V", python=version)

    assert result.lines[0].startswith(f"Python {version}.")
    assert result.lines[2] == result.lines[1] + "/bin/pip"
    assert (len(result.lines), result.status.state) == (4, "done")


def test_a_login_without_root_gets_gpus_mounts_and_clear_refusals(lab, tmp_path):
    host = lab.start_host(gpus=2, docker=False, user="ubuntu")
    agent = agent_of(host, tmp_path)
    claim = Claim([agent.inventory().gpus[1].id])
    mounts = [Mount("~/v", "/data/v"), Mount("~/w", "/root/.cache/w"), Mount("/srv/no", "/no", optional=True)]
    script = "touch here /data/v/a /root/.cache/w/b; pwd; id -un; echo $HIP_VISIBLE_DEVICES"

    result = run(agent, script, claim=claim, mounts=mounts, working_dir="/workspace", user="ubuntu")

    assert result.lines == ["/workspace", "ubuntu", "0"], result.status
    assert "optional" in diagnostics(agent, result.status.job_id)
    assert host.run("cd /home/ubuntu; echo v/* w/* /data* /workspac* /root/.cache/w*").split() == [
        *("v/a", "w/b", "/data*", "/workspac*", "/root/.cache/w*")
    ]
    assert run(agent, "true", mounts=[Mount("/srv/no", "/no")]).status.reason == "volume_error"
    assert run(agent, "true", mounts=[Mount("~/v", "/home")]).status.reason == "volume_error"
    assert "runs as the login" in run(agent, "true", user="root").status.message
    assert "not installed" in run(agent, "true", image=lab.IMAGE).status.message


def test_root_runs_a_job_as_another_user(lab, tmp_path):
    host = lab.start_host(gpus=0, docker=False)
    agent = agent_of(host, tmp_path)

    result = run(agent, "touch a ~/b && id -un > /dev/stderr", user="nobody")
    agent.forget(result.status.job_id)

    assert result.lines == ["nobody"]
    assert host.run("echo /var/tmp/gpufleet-????????????????").count("?") == 16


def test_a_host_without_that_python_says_what_is_missing(lab, tmp_path):
    host = lab.start_host(gpus=0, docker=False, user="ubuntu")
    host.run("rm -rf /usr/local/bin/uv /usr/bin/uv /usr/lib/python3/dist-packages/pip")

    status = run(agent_of(host, tmp_path), "true", python="3.5").status

    assert "Install uv, or python3.5" in status.message


def test_a_local_job_is_entered_over_ssh(agent, tmp_path):
    require(shutil.which("sshd", path="/usr/sbin:/usr/bin"), "needs the package openssh-server")
    visitor = Visitor(agent, start(agent, "echo mine > file; echo up; sleep 600", env={"A": "b"}), tmp_path)

    visitor.call("scp", "job:file", tmp_path)
    said = visitor.call("ssh", "job", "echo $A ${PAGER-none}; yes | head -1")

    assert (said.stdout, said.stderr) == ("b none\ny\n", "")
    assert (tmp_path / "file").read_text() == "mine\n"
