"""The Docker runtime against a real engine. The tests share one host."""

import json
import socket
import time

import pytest

from gpufleet.agent.protocol import Claim, Mount, RegistryLogin, Utilization
from tests.hosts.jobs import (
    SAVES_ON_INTERRUPT,
    SECRET,
    agent_of,
    derive,
    diagnostics,
    ending,
    eventually,
    finish,
    inspect,
    launch,
    run,
    start,
)
from tests.lab.lab import Lab

pytestmark = pytest.mark.lab
IMAGE, TINY = Lab.IMAGE, Lab.TINY_IMAGE
FAILED_TO_CREATE = ("failed", "creating_container_error")
STATE = "/home/ubuntu/.gpufleet-agent"


@pytest.fixture(scope="module")
def host(shared_lab):
    return shared_lab.start_host(gpus=2, memory_gb=8, user="ubuntu", groups=["docker"])


@pytest.fixture
def agent(shared_lab, host):
    with shared_lab.entered():
        yield agent_of(host, shared_lab.work)
    assert host.run("docker ps -aq; docker network ls -q -f name=gpufleet") == ""


def test_the_log_is_exactly_the_jobs_bytes_though_rc_files_apply(agent, host):
    rc = r'printf "%s\n" "case \$- in *i*) greet() { echo hello; };; esac" "echo banner" > /root/.bashrc'
    image = derive(host, "lab.test/rc:1", 'ENTRYPOINT ["false"]', script=rc)
    script = r"""greet; echo err >&2; echo again > /dev/stderr; cat; sleep 0 & wait
        printf 'a\r\nb\r\377\0'; echo "!x"; printf 'end\r'; exit 3"""

    result = run(agent, script, image=image, shell="/bin/bash")

    assert result.log == b"hello\nerr\nagain\na\r\nb\r\xff\0!x\nend\r"
    assert result.ending == ("failed", "container_exited_with_error", 3)
    assert "banner" in diagnostics(agent, result.status.job_id)


def test_the_greeting_of_busyboxs_shell_is_in_neither_log_nor_story(agent):
    result = run(agent, "echo mine", image=TINY)

    assert result.log == b"mine\n"
    assert diagnostics(agent, result.status.job_id).endswith("The job started.\nThe job exited with code 0.")


def test_an_argument_list_gets_one_ordered_stream_and_no_input(agent):
    code = "import sys\nfor i in range(500): print(i, file=[sys.stdout, sys.stderr][i % 2])\nsys.stdin.read()"

    result = run(agent, image=IMAGE, argv=["python3", "-c", code])

    assert result.log.decode() == "".join(f"{i}\n" for i in range(500))
    assert result.ending == ("done", "done_by_runner", 0)


def test_an_images_own_interactive_command_ends(agent):
    assert run(agent, image=IMAGE).status.finished


def test_a_user_gets_a_home_a_working_folder_and_mounts(agent, host):
    host.run("mkdir /srv/kept; echo old > /srv/kept/file")
    mounts = [Mount("/srv/kept", "/kept"), Mount("/srv/new", "~/.cache/new")]
    script = "id -u; echo $HOME $DSTACK_WORKING_DIR; touch a ../b ~/.cache/c ~/.cache/new/d; cat /kept/file"

    result = run(agent, script + "; cat $DSTACK_MPI_HOSTFILE", image=TINY, working_dir="~/x/y", mounts=mounts)

    assert result.lines == ["1234", "/tmp /tmp/x/y", "old", "localhost"]
    assert host.run("stat -c %u /srv/kept; ls /srv/new").split() == ["0", "d"]


def test_a_user_that_the_image_lacks_works_by_number_only(agent):
    numbered = run(
        agent, "id -u; id -g; touch ~/a b; echo $HOME", image=IMAGE, user="77:video", working_dir="/w"
    )
    named = run(agent, "true", image=IMAGE, user="nobody-here")

    assert numbered.lines == ["77", "44", "/home/77"]
    assert named.ending[:2] == FAILED_TO_CREATE
    assert "no user 'nobody-here'" in named.status.message


def test_a_missing_shell_is_named(agent):
    result = run(agent, "true", image=TINY, shell="/bin/bash")

    assert (result.ending[:2], result.log) == (FAILED_TO_CREATE, b"")
    assert "/bin/bash" in result.status.message


def test_a_job_gets_exactly_its_gpu_and_its_share(agent, host):
    inventory = agent.inventory()
    claim = Claim([inventory.gpus[1].id], share=0.5)
    script = "echo $(ls /dev/dri); : <>/dev/kfd <>/dev/dri/renderD136 && echo opened; sleep 60"

    job_id = start(agent, script, image=TINY, claim=claim)
    config = inspect(host)["HostConfig"]
    agent.stop(job_id)

    assert finish(agent, job_id).lines == ["renderD136", "opened"]
    assert config["NanoCpus"] == inventory.cpus * 0.5e9
    assert config["Memory"] == pytest.approx(inventory.memory_gb * 2**29, rel=0.01)
    assert config["ShmSize"] == config["Memory"] // 2
    assert (config["Init"], config["PortBindings"]) == (True, None)


def test_a_cpu_job_gets_no_gpu_whatever_its_image_says(agent, host):
    image = derive(host, "lab.test/cuda:1", "ENV NVIDIA_VISIBLE_DEVICES=all HOME=/elsewhere")

    result = run(agent, "echo $NVIDIA_VISIBLE_DEVICES $HOME /dev/kf* /dev/dr*", image=image)

    assert result.lines == ["void /root /dev/kf* /dev/dr*"]


def test_running_out_of_memory_is_named(agent):
    result = run(agent, image=IMAGE, argv=["python3", "-c", "b'x' * 2**33"], claim=Claim(share=1 / 64))

    assert result.status.exit_code == 137
    assert "out of memory" in result.status.message


def test_jobs_cannot_reach_each_other_and_keep_their_secrets(agent, host):
    server = start(agent, f": {SECRET}; echo up; httpd -f -p 8000", image=IMAGE, env={"TOKEN": SECRET})
    (network,) = inspect(host)["NetworkSettings"]["Networks"].values()
    connect = f"import socket; socket.create_connection(('{network['IPAddress']}', 8000), 0.5)"

    host.run(f'python3 -c "{connect}"')
    client = run(agent, image=IMAGE, argv=["python3", "-c", connect])
    arguments = host.run("ps -Aww -o args")
    agent.stop(server, abort=True)

    assert "timed out" in client.lines[-1]
    assert SECRET not in arguments
    assert host.run(f"grep -rl {SECRET} {STATE} /var/lib/docker/containers || :") == ""


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_a_stop_lets_the_command_save_its_work(agent, shell):
    job_id = start(agent, f'python3 -c "{SAVES_ON_INTERRUPT}"', image=IMAGE, shell=shell)

    status = agent.stop(job_id)

    assert ending(status)[:2] == ("terminated", "terminated_by_user")
    assert finish(agent, job_id).log == b"up\nsaved\n"


def test_a_job_that_ignores_its_time_limit_is_killed(agent):
    result = run(agent, "trap '' INT; sleep 60", image=IMAGE, max_seconds=1, stop_seconds=0)

    assert result.ending == ("terminated", "max_duration_exceeded", 137)


def test_a_container_that_outlives_its_supervisor_is_picked_up(agent, host):
    script = (
        "echo one; until [ -e /go ]; do sleep 0.05; done; echo two; until [ -e /end ]; do sleep 0.05; done"
    )
    job_id = start(agent, script + "; printf three; exit 4", image=IMAGE, claim=Claim(share=1))
    host.run("kill -9 $(pgrep -u ubuntu -f 'pyz supervisor'); docker exec $(docker ps -q) touch /go")

    assert agent.status().claims == {job_id: Claim(share=1)}
    host.run("docker exec -d $(docker ps -q) touch /end")
    result = finish(agent, job_id)

    assert (result.log, result.status.exit_code) == (b"one\ntwo\nthree", 4)


def test_a_private_image_needs_the_right_login(agent, host, shared_lab):
    registry = shared_lab.registry()
    image = registry.push("team/private:1")
    right, wrong = (
        RegistryLogin(registry.username, registry.password),
        RegistryLogin(registry.username, SECRET),
    )

    anonymous = run(agent, "echo ran", image=image)
    allowed = run(agent, "echo ran", image=image, registry=right)
    refused = run(agent, "echo ran", image=image, registry=wrong)

    assert "no basic auth credentials" in anonymous.status.message
    assert allowed.log == b"ran\n"
    assert refused.ending[:2] == FAILED_TO_CREATE
    assert "unauthorized" in refused.status.message
    assert host.run(f"grep -rl -e {SECRET} -e {registry.password} {STATE} || :") == ""


def test_a_moved_tag_is_pulled_with_the_hosts_own_login(agent, host, shared_lab):
    registry = shared_lab.registry()
    image = registry.push("team/moving")
    login = f"docker login -u {registry.username} --password-stdin {registry.address}"
    host.run(f"docker tag {IMAGE} {image}; echo {registry.password} | su ubuntu -c '{login}'")

    result = run(agent, "id -u", image=image)
    host.run("rm -r /home/ubuntu/.docker")

    assert result.lines == ["1234"]


def test_a_run_can_be_stopped_mid_pull_or_do_without_a_silent_registry(agent, host, shared_lab):
    with socket.create_server((shared_lab.address, 0)) as silent:
        name = f"{shared_lab.address}:{silent.getsockname()[1]}/app"
        host.run(f"docker tag {IMAGE} {name}:here")
        began = time.monotonic()
        present = agent.submit(launch("echo ran", image=f"{name}:here")).job_id
        absent = agent.submit(launch("echo ran", image=f"{name}:absent")).job_id
        eventually(lambda: agent.job(absent).state == "pulling")

        assert agent.job(absent).message == f"Pulling {name}:absent"
        assert ending(agent.stop(absent)) == ("terminated", "terminated_by_user", None)
        assert finish(agent, present).log == b"ran\n"
        assert time.monotonic() - began < 15


def test_a_login_outside_the_docker_group_needs_sudo(lab, tmp_path):
    host = lab.start_host(gpus=0, user="ubuntu", groups=[], sudo=True)
    agent = agent_of(host, tmp_path)

    assert run(agent, image=IMAGE, argv=["sh", "-c", "cat; echo ran"]).log == b"ran\n"

    host.run("rm /etc/sudoers.d/lab")
    inventory = agent.inventory()
    assert not inventory.docker
    assert "`docker` group" in inventory.docker_problem
    assert "`docker` group" in run(agent, "true", image=IMAGE).status.message


def test_a_reboot_fails_the_job_and_frees_its_gpu_even_with_no_address_pool_left(lab, tmp_path):
    host = lab.new_host(gpus=1)
    (host.folder / "disk/etc/docker").mkdir(parents=True)
    pools = {"default-address-pools": [{"base": "172.30.0.0/24", "size": 24}]}
    (host.folder / "disk/etc/docker/daemon.json").write_text(json.dumps(pools))
    host.start()
    host.run("docker network create last; rm /etc/docker/daemon.json")
    agent = agent_of(host, tmp_path)
    job_id = start(agent, "echo up; sleep 600", image=IMAGE, claim=Claim([agent.inventory().gpus[0].id], 1))

    host.reboot()
    status = agent.status()

    assert status.claims == {}
    assert ending(status.jobs[0]) == ("failed", "instance_unreachable", None)
    assert "rebooted" in status.jobs[0].message
    assert finish(agent, job_id).log == b"up\n"
    eventually(lambda: host.run("docker ps -aq; docker network ls -q -f name=gpufleet") == "")


def test_a_job_is_stopped_for_one_idle_gpu_but_never_for_an_unknown_reading(agent, host):
    gpus = [gpu.id for gpu in agent.inventory().gpus]
    busy, other = (f"/sys/bus/pci/devices/{gpu}/gpu_busy_percent" for gpu in gpus)
    host.run(f"echo 90 > {busy}; echo unknown > {other}")
    job_id = start(
        agent, "echo up; sleep 600", image=TINY, claim=Claim(gpus, 1), utilization=Utilization(10, 1)
    )

    assert run(agent, "sleep 3").status.finished
    assert agent.job(job_id).state == "running"
    host.run(f"echo 9 > {other}")
    result = finish(agent, job_id)

    assert result.ending[:2] == ("terminated", "terminated_due_to_utilization_policy")
    assert result.status.message == f"GPU {gpus[1]} stayed under 10% utilization for 1 s."
    assert "cannot be read" in diagnostics(agent, job_id)


def test_the_fallback_working_folder_yields_to_the_images_own(agent, host):
    images = [TINY, derive(host, "lab.test/own:1", "WORKDIR /tmp")]

    results = [
        run(agent, "touch file && pwd", image=each, fallback_working_dir="/workspace") for each in images
    ]

    assert [result.lines for result in results] == [["/workspace"], ["/tmp"]]
    assert [result.status.working_dir for result in results] == ["/workspace", "/tmp"]


def test_a_daemons_folder_is_a_volume_that_goes_with_the_job(agent, host):
    result = run(agent, "grep -c ' /var/lib/docker ' /proc/mounts", image=IMAGE, docker_daemon=True)

    assert (result.lines, host.run("docker volume ls -q")) == (["1"], "")


def test_a_privileged_job_runs_or_fails_with_the_engines_words(agent, host):
    refusal = host.run(f"docker run --rm --privileged {TINY} true 2>&1 || :")

    result = run(agent, "true", image=TINY, privileged=True)

    if refusal:
        assert result.ending[:2] == FAILED_TO_CREATE
        assert "operation not permitted" in result.status.message
        assert "`privileged` needs a host that permits" in result.status.message
    else:
        assert result.status.state == "done"
