"""Prefill and decode workers behind the real sglang-router."""

import subprocess
import sys

import httpx
import pytest
from filelock import FileLock

from tests.lab.images import CACHE
from tests.services.callers import Load, chat, facts
from tests.user import eventually

ROUTER = "sglang-router==0.3.2"


@pytest.fixture(scope="session")
def router_packages():
    """For Debian's Python, which is that of the lab's hosts."""
    folder = CACHE / ROUTER
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "complete").exists():
            options = ["--quiet", "--compile-bytecode", "--python=/usr/bin/python3", f"--target={folder}"]
            subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, ROUTER], check=True)
            (folder / "complete").touch()
    return folder


@pytest.mark.extended
def test_the_routers_list_follows_the_ready_workers(router_packages, service, user, lab):
    hosts = [lab.start_host(docker=False, cpus=8, shown=[router_packages]) for _ in range(2)]
    ssh = {"user": "root", "identity_file": str(hosts[0].identity_file), "hosts": [h.address for h in hosts]}
    user.apply(user.fleet(placement="cluster", ssh_config=ssh))

    def disaggregated(decode_version):
        launch = f"PYTHONPATH={router_packages} exec /usr/bin/python3 -m sglang_router.launch_router"
        worker = "exec python3 server.py --port $PORT --disaggregation-mode"
        commands = {
            "router": f"{launch} --pd-disaggregation --host 127.0.0.1 --port $PORT",
            "prefill": f"{worker} prefill --disaggregation-bootstrap-port 9001",
            "decode": f"VERSION={decode_version} {worker} decode",
        }
        groups = [{"name": name, "replicas": 1, "commands": [text]} for name, text in commands.items()]
        groups[0]["router"] = {"type": "sglang"}
        return service(groups=groups, model="stand-in")

    user.apply(disaggregated("1"), "-d", "--wait")
    url, token = user.runs()["web"]["url"], user.run("token").stdout.strip()
    answer = facts(chat(url, token))
    assert (answer["role"], answer["prefill"][1]) == ("decode", 9001)
    assert answer["prefill"][0] in ssh["hosts"]
    assert httpx.get(f"{url}workers", headers={"Authorization": f"Bearer {token}"}).status_code == 403

    with Load(url, token) as load:
        user.apply(disaggregated("2"), "-d", "--wait")
        eventually(lambda: load.answers["2"])
    assert set(load.answers) == {"1", "2"}
    jobs = {job["group"]: job for job in user.runs()["web"]["jobs"]}
    assert {group: job["version"] for group, job in jobs.items()} == {"router": 1, "prefill": 1, "decode": 2}

    # A router that restarts has forgotten its workers, and nobody is connected to tell it.
    hosts[int(jobs["router"]["instance"][-1])].run(
        "kill -9 $(grep -l '^sglang::' /proc/*/cmdline | cut -d/ -f3)"
    )
    eventually(lambda: any(job["restarts"] for job in user.runs()["web"]["jobs"]))
    eventually(lambda: chat(url, token).is_success)
