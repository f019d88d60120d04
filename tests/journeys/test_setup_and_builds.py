"""Fleet `setup` and `build` through the real engine, with stand-ins for the plugins of command and docker."""

import shutil
import subprocess

import pytest

from tests.fakes import plugins
from tests.journeys.guarded import files_holding
from tests.user import eventually


@pytest.fixture
def ssh_agent(user, tmp_path):
    user.env["SSH_AUTH_SOCK"] = str(tmp_path / "s")
    with subprocess.Popen(["ssh-agent", "-D", "-a", tmp_path / "s"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield
        process.kill()


def test_a_new_host_is_set_up_before_it_builds_and_runs_a_job(user, cloud, lab):
    plugins.install(user)
    setup = ['echo "${{ secrets.site }}" | tee -a /tmp/set-up', "cat; echo preparing", "sleep 600 &"]
    user.write("app/Dockerfile", f"FROM {lab.IMAGE}\nCOPY . /app\nARG WORD\nRUN echo $WORD > /word\n")
    user.write("app/.dockerignore", "*.bin\nDockerfile\n")
    user.write("app/train.py", "")
    user.write("app/weights.bin", "")
    build = {"context": "app", "args": ["WORD"]}
    task = user.task(
        "train", "cat /word; wc -l < /host/set-up", "ls /app", build=build, volumes=["/tmp:/host"]
    )
    fleet = user.fleet(nodes="0..1", setup=setup)
    user.run("secret", "set", "site", answer="secret-site `id`")

    done = user.apply(fleet, "-f", task, env={"WORD": "it's ${{ built }}"})

    assert done.stdout.splitlines() == ["it's ${{ built }}", "1", "train.py"]
    assert "built from app/Dockerfile on its host" in done.stderr
    assert done.stderr.index("pool-0: preparing") < done.stderr.index("pool-0: ready")
    assert (files_holding(user.home, "secret-site"), "secret-site" in done.stderr) == ([], False)

    failed = user.apply(user.fleet(nodes=2, setup=["echo no such driver; exit 3", "echo later"]), code=1)

    assert "exited with code 3.\nno such driver" in failed.stderr
    assert "pool-1: later" not in failed.stderr
    (kept,) = cloud.machines
    assert len(cloud.history) == 2
    assert kept.host.run("cat /tmp/set-up").strip() == "secret-site `id`"


@pytest.mark.extended
def test_setup_works_with_a_jump_host_and_an_agent_and_an_image_is_pushed_once(user, lab, ssh_agent):
    host, jump, registry = lab.start_host(gpus=0), lab.start_host(docker=False), lab.registry()
    plugins.install(user, docker_host=lab.start_host(gpus=0))
    subprocess.run(["ssh-add", "-q", host.identity_file], env=user.env, check=True)
    login = {"user": "root"}
    ssh = {**login, "hosts": [host.address], "proxy_jump": {**login, "hostname": jump.address}}
    assert "could not join" in user.apply(user.fleet(ssh_config=ssh, setup=["if"]), code=1).stderr
    assert user.instances() == []
    user.apply(user.fleet(ssh_config=ssh, setup=["echo $SSH_CLIENT >> /tmp/from"]))
    assert [line.split()[0] for line in host.run("cat /tmp/from").splitlines()] == [jump.address]

    user.write("app/Dockerfile", f"FROM {lab.TINY_IMAGE}\nCOPY word /word\n")
    user.write("app/word", "pushed")
    fields = {
        "build": {"context": "app", "push": f"{registry.address}/team/app"},
        "registry_auth": {"username": registry.username, "password": registry.password},
    }
    first, second = (user.apply(user.task(name, "cat /word", **fields)) for name in ("one", "two"))

    assert (first.stdout, second.stdout) == ("pushed", "pushed")
    assert ["building and pushing" in each.stderr for each in (first, second)] == [True, False]
    user.write("app/Dockerfile", f"FROM {lab.TINY_IMAGE}\nCOPY missing /\n")
    assert "was not built and pushed" in user.apply(user.task("three", "true", **fields), code=1).stderr
    assert files_holding(user.home, registry.password) == []


@pytest.mark.extended
def test_a_service_and_a_dev_environment_share_one_build(user, lab):
    host = lab.start_host(gpus=0)
    user.write("app/Dockerfile", f"FROM {lab.IMAGE}\nRUN cat /proc/sys/kernel/random/uuid > /made\n")
    ssh = {"user": "root", "identity_file": str(host.identity_file), "hosts": [host.address]}
    serving = {"port": 8000, "commands": ["cat /made", "python3 -m http.server 8000"]}
    user.apply(user.fleet(ssh_config=ssh, blocks="auto"))

    for name, fields in (("web", {"type": "service", **serving}), ("box", {"type": "dev-environment"})):
        user.apply(user.write(f"{name}.yml", {"name": name, "build": "app", **fields}), "-d")
        user.wait_for_status(name, "running")

    made = eventually(lambda: user.run("logs", "web").stdout.split())[0]
    assert user.run("exec", "box", "--", "cat", "/made").stdout.strip() == made
    assert "built here from the same files" in user.run("logs", "-d", "box").stdout


@pytest.mark.extended
def test_nothing_is_rented_if_the_plugin_for_setup_cannot_be_had(user, hotaisle):
    assert shutil.which("pulumi-resource-command") is None
    user.configure(hotaisle.backend)

    assert "command" in user.apply(user.fleet(nodes=1, setup=["true"]), code=1).stderr
    assert not hotaisle.history
