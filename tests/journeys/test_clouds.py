"""Renting from several clouds, whose machines are lab hosts."""

import json
import socket
import subprocess
import sys

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.offers import Wishes
from gpufleet_providers.steps.machines.booting import prepare
from gpufleet_providers.steps.machines.renting import rent
from tests.clouds.accounts import Account
from tests.fakes.digitalocean import FakeDigitalOcean
from tests.fakes.digitalocean_volumes import FakeDigitalOceanWithVolumes
from tests.fakes.lambda_cloud import FakeLambda
from tests.fakes.vultr import FakeVultr
from tests.shared import REPOSITORY
from tests.user import User, eventually

# The lab has no archive to install from, and no init system. So these stand-ins bring back what was hidden.
HIDE_DOCKER = r"""
    kill $(cat /run/docker.pid)
    while [ -e /run/docker.pid ]; do sleep 0.1; done
    rm -f /usr/local/bin/docker
    mount --bind /dev/null /usr/bin/docker
    printf '%s\n' '#!/bin/sh' 'echo "$@" >>/lab/apt' \
        'case "$*" in *docker.io) umount /usr/bin/docker;; *install*) echo "E: Unable to locate"; exit 100;; esac' \
        >/usr/local/sbin/apt-get
    printf '%s\n' '#!/bin/sh' 'setsid dockerd --bip 10.214.64.1/24 >/lab/log/again.log 2>&1 &' \
        'until docker version >/dev/null 2>&1; do sleep 0.2; done' >/usr/local/sbin/service
    chmod +x /usr/local/sbin/apt-get /usr/local/sbin/service
"""
NODE = """
    python3 -m http.server 8000 >/dev/null 2>&1 &
    python3 -c "
    import socket, sys, time
    for peer in sys.argv[1:]:
        while socket.socket().connect_ex((peer, 8000)):
            time.sleep(0.2)
    " $DSTACK_NODES_IPS
    echo reached $DSTACK_NODES_IPS over $NCCL_SOCKET_IFNAME
    until [ -e /signals/go ]; do sleep 0.2; done
""".replace("\n    ", "\n")


def admits(address, port):
    """Whether packets get in. Where nothing listens, the refusal proves that they did."""
    try:
        socket.create_connection((address, port), timeout=1.5).close()
    except TimeoutError:
        return False
    except ConnectionRefusedError:
        pass
    return True


@pytest.mark.extended
def test_a_cluster_job_falls_over_to_another_cloud_and_its_machines_go_by_themselves(user, lab):
    with FakeDigitalOceanWithVolumes(lab) as sold_out, FakeLambda(lab) as other, FakeVultr(lab) as down:
        sold_out.sell_out()
        down.revoke_key()
        sold_out.size("gpu-mi300x1-192gb").price = 0.99
        other.on_boot = lambda vm: vm.host.run(HIDE_DOCKER)
        user.configure(sold_out.backend, other.backend, {**down.backend, "creds": {"api_key": "stale"}})
        listing = user.run("offer", "--gpu", "1", "--json")
        prices = [offer["price"] for offer in json.loads(listing.stdout)["offers"]]
        assert prices == [0.99, 0.99, 1.29, 1.29, 1.49]
        assert "Vultr rejected the API key" in listing.stderr

        fleet = user.fleet(nodes="0..2", placement="cluster", teardown="self", tags={"team": "vision"})
        task = user.task(
            "train", NODE, nodes=2, image=lab.IMAGE, resources={"gpu": 1}, volumes=["/signals:/signals"],
            idle_duration="1s",
        )  # fmt: skip
        applied = user.apply(fleet, "-f", task, "-d")
        story = " ".join(applied.stderr.split())
        assert "DigitalOcean is sold out" in story
        assert "installing Docker" in story
        private = [vm.private_address for vm in other.machines]
        for rank, vm in enumerate(other.machines):
            log = eventually(lambda rank=rank: user.run("logs", "train", "--job", rank).stdout)
            assert sorted(log.split()) == sorted(["reached", *private, "over", "eth0"])
            assert {"key": "team", "value": "vision"} in vm.tags
            assert "docker.io" in (vm.host.folder / "apt").read_text()
            assert (admits(vm.address, 22), admits(vm.address, 8000)) == (True, False)

        assert "lambda: listed the machines" in " ".join(user.run("doctor", code=1).stdout.split())
        for vm in other.machines:
            vm.host.run("touch /signals/go")
        assert all(vm.deleted.wait(120) for vm in other.history)
        assert [vm.deleted_by for vm in other.history] == ["self", "self"]
        user.configure(sold_out.backend, other.backend)
        user.run("reconcile")
        assert user.instances() == []
        assert sold_out.history == []


@pytest.mark.extended
def test_set_up_opens_what_was_asked_for_and_outlasts_a_reboot(lab, tmp_path):
    with FakeVultr(lab) as vultr:
        # As on bare metal, which joins its network only after its first boot.
        vultr.on_boot = lambda vm: vm.host.run(f"ip address del {vm.private_address}/24 dev eth0")
        account = Account(tmp_path, vultr.backend)
        lease = account.lease(wishes=Wishes(cluster="gpufleet-test", open_ports=[443]))

        ready = prepare(account.context, rent(account.context, lease, None))

        (vm,) = vultr.machines
        assert ready.rental.private_ip == vm.private_address
        assert vm.private_address in ready.inventory.internal_ips
        vm.host.run(f"docker run -d -p 8001:8000 -p 443:8000 {lab.IMAGE} python3 -m http.server 8000")
        assert [admits(vm.address, port) for port in (443, 8001, 9000)] == [True, False, False]
        vm.host.reboot()
        eventually(lambda: vm.private_address in vm.host.run("ip -o address"))
        assert [admits(vm.address, port) for port in (443, 9000)] == [True, False]


@pytest.mark.extended
def test_a_failed_set_up_gives_the_machine_back(lab, tmp_path):
    with FakeLambda(lab) as cloud:
        account = Account(tmp_path, {**cloud.backend, "settling_time": 0})
        stand_ins = "ln -s /bin/true /usr/local/bin/nvidia-smi; ln -s /bin/true /usr/local/bin/apt-cache"
        cloud.on_boot = lambda vm: vm.host.run(f"{HIDE_DOCKER}\n{stand_ins}")
        with pytest.raises(GpufleetError, match=r"given back.*Unable to locate"):
            prepare(account.context, rent(account.context, account.lease(), None))
        assert cloud.machines == []
        assert any("installing NVIDIA's container toolkit" in text for text in account.said)


@pytest.mark.extended
def test_the_command_for_a_real_account_rents_one_machine_and_gives_it_back(lab, tmp_path):
    with FakeDigitalOcean(lab) as cloud:
        owner, theirs = User(tmp_path), cloud.add_foreign_vm()
        owner.configure(cloud.backend)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "tests/clouds/test_contract.py",
            "--real-cloud",
            cloud.TYPE,
        ]

        done = subprocess.run(command, cwd=REPOSITORY, env=owner.env, capture_output=True, text=True)

        assert done.returncode == 0, done.stdout
        assert (len(cloud.history), cloud.machines) == (2, [theirs])


@pytest.mark.extended
def test_an_evicted_spot_machine_that_would_delete_itself_has_its_job_retried(user, lab):
    with FakeDigitalOcean(lab) as cloud:
        user.configure({**cloud.backend, "settling_time": 3})
        terms = {"spot_policy": "spot", "idle_duration": "1h"}
        fleet = user.fleet(nodes="0..1", teardown="self", **terms)
        retry = {"on_events": ["interruption"]}
        task = user.task("train", "sleep 999", image=lab.IMAGE, resources={"gpu": 1}, retry=retry, **terms)
        user.apply(fleet, "-f", task, "-d")
        user.run("reconcile")

        cloud.delete(cloud.machines[0])
        eventually(lambda: user.run("reconcile", code=None) and len(cloud.history) == 2, 240)

        user.wait_for_status("train", "running")
        assert user.store.runs.named("train").earlier_jobs[0].reason == "interrupted_by_no_capacity"
