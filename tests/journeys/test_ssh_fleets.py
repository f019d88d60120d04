"""Hosts of the user's own."""

import subprocess

import pytest


def ssh_config(host, **fields):
    return {"user": host.user, "identity_file": str(host.identity_file), "hosts": [host.address], **fields}


@pytest.fixture
def agent_socket(lab, tmp_path):
    """An ssh-agent that holds the lab's key, whose only file has a passphrase."""
    socket = lab.work / "agent.sock"
    agent = subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE)
    agent.stdout.readline()
    subprocess.run(["ssh-add", "-q", lab.work / "id"], env={"SSH_AUTH_SOCK": str(socket)}, check=True)
    locked = tmp_path / "locked_key"
    locked.touch(0o600)
    locked.write_bytes((lab.work / "id").read_bytes())
    subprocess.run(["ssh-keygen", "-q", "-p", "-P", "", "-N", "long phrase", "-f", locked], check=True)
    yield str(socket), str(locked)
    agent.terminate()


@pytest.mark.extended
def test_port_2222_behind_a_jump_host_with_a_key_in_the_agent_no_sudo_and_no_docker(user, lab, agent_socket):
    socket, key = agent_socket
    jump = lab.start_host(gpus=0, docker=False, user="guard")
    host = lab.start_host(gpus=2, docker=False, user="ada", port=2222)
    proxy = {"hostname": jump.address, "user": "guard", "identity_file": key}
    fleet = user.fleet(
        ssh_config=ssh_config(host, port=2222, identity_file=key, proxy_jump=proxy), env={"SITE": "lab"}
    )

    assert "could not join" in user.apply(fleet, code=1).stderr
    user.env["SSH_AUTH_SOCK"] = socket
    user.apply(fleet)
    task = user.task(
        "plain", "echo $(id -un) $SITE $DSTACK_GPUS_NUM $HIP_VISIBLE_DEVICES", resources={"gpu": 1}
    )

    assert user.apply(task).stdout == "ada lab 1 0\n"
    assert "no usable Docker" in user.apply(user.task("boxed", "true", image=lab.IMAGE), code=1).stderr


def test_blocks_give_jobs_disjoint_devices_and_a_busy_fleet_is_not_deleted(user, lab, gpu_task):
    host = lab.start_host(gpus=2, user="ada")
    fleet = user.fleet(blocks="auto", ssh_config=ssh_config(host))
    tasks = [gpu_task(name, "ls /dev/dri", "sleep 600") for name in ("one", "two")]

    user.run("apply", "-y", "-f", fleet, "-f", tasks[0], "-f", tasks[1])

    assert "0 of its 2 suitable GPUs are free" in user.apply(gpu_task("three", "true"), code=1).stderr
    assert "is running" in user.run("delete", "-y", "-f", fleet, code=1).stderr
    for name in ("one", "two"):
        user.wait_for_status(name, "running")
    user.run("delete", "-y", "-f", fleet, "-f", tasks[0], "-f", tasks[1])
    assert {user.run("logs", name).stdout.split()[0] for name in ("one", "two")} == {
        "renderD128",
        "renderD136",
    }
    assert user.json("fleet") == {"fleets": []}
    assert host.run("docker ps -aq") == ""


@pytest.mark.extended
def test_container_fields_take_effect(user, lab):
    host, registry = lab.start_host(gpus=0), lab.registry()
    registry.push("team/app:1", lab.IMAGE)
    host.run("mkdir -m 777 /srv/data")
    user.apply(user.fleet(ssh_config=ssh_config(host)))
    fields = {
        "image": f"{registry.address}/team/app:1",
        "registry_auth": {"username": registry.username, "password": "${{ env.PASSWORD }}"},
        "env": ["PASSWORD"],
        "user": "1234:99",
        "working_dir": "/work/here",
        "volumes": ["/srv/data:/data"],
    }
    shell = user.task(
        "shell", "echo $(id -u):$(id -g) $PWD ${BASH_VERSION:+bash} | tee /data/out", shell="bash", **fields
    )

    assert user.apply(shell, "-e", "PASSWORD=wrong", code=1).stdout == ""
    assert "creating_container_error" in user.run("ps", "-v").stdout
    result = user.apply(shell, "-e", f"PASSWORD={registry.password}")
    assert result.stdout == host.run("cat /srv/data/out") == "1234:99 /work/here bash\n"
    direct = user.task("direct", "a b", "$HOME", entrypoint="printf '<%s>'", image=lab.IMAGE)
    assert user.apply(direct).stdout == "<a b><$HOME>"


@pytest.mark.extended
def test_a_driver_installed_after_the_host_joined_is_found_by_applying_again(user, lab):
    host = lab.start_host(gpus=0, docker=False)
    fleet = user.fleet(ssh_config=ssh_config(host))
    user.apply(fleet)

    def install(script):
        tool = "/usr/bin/nvidia-smi"
        host.run(f"touch /dev/nvidiactl; printf '#!/bin/sh\\n{script}\\n' > {tool}; chmod +x {tool}")

    install("echo Driver/library version mismatch; exit 18")
    assert "version mismatch" in user.apply(fleet, code=1).stderr
    assert "version mismatch" in user.apply(user.task("job", "true"), code=1).stderr

    install("echo GPU-1, NVIDIA H100 80GB HBM3, 81559, Disabled, 9.0")
    user.apply(fleet)
    assert user.instances()[0]["gpus"] == [{"name": "H100", "memory": 80}]
