"""Volumes as real block devices, which move between lab hosts that are rented from a fake cloud."""

import subprocess

import pytest

from gpufleet_control.inputs import Overrides, load
from tests.fakes.azure import FakeAzure
from tests.fakes.digitalocean_volumes import FakeDigitalOceanWithVolumes
from tests.fakes.faults import Hang
from tests.server.harness import Server
from tests.user import eventually

WAIT = "until [ -e /host/go ]; do sleep 0.2; done"
SMALL = {"azure": "Standard_D4s_v5", "digitalocean": "s-4vcpu-8gb"}


@pytest.fixture
def azure(user, lab):
    with FakeAzure(lab) as cloud:
        user.configure({**cloud.backend, "settling_time": 3})
        yield cloud


@pytest.fixture
def digitalocean(user, lab):
    with FakeDigitalOceanWithVolumes(lab) as cloud:
        user.configure({**cloud.backend, "settling_time": 3})
        yield cloud


def volume_file(user, cloud, name="data", **keys):
    place = {"backend": cloud.TYPE, "region": cloud.OTHER_REGION}
    return user.write(f"{name}.yml", {"type": "volume", "name": name, **place, **(keys or {"size": "1GB"})})


def volumes(user):
    return {volume["name"]: volume for volume in user.json("volume")["volumes"]}


def assert_sound(disk):
    """It was unmounted, and has nothing to repair."""
    assert (
        b"needs_recovery"
        not in subprocess.run(["dumpe2fs", "-h", disk.image], capture_output=True, check=True).stdout
    )
    subprocess.run(["e2fsck", "-fn", disk.image], capture_output=True, check=True)


@pytest.mark.parametrize("name", [pytest.param("azure", marks=pytest.mark.extended), "digitalocean"])
def test_data_written_on_one_machine_is_read_on_the_next(user, lab, request, name):
    cloud = request.getfixturevalue(name)
    fleet = user.fleet(nodes="0..2", idle_duration=0, instance_types=[SMALL[name]])
    mounts = {"image": lab.TINY_IMAGE, "volumes": ["data:/data", "/srv:/host"]}
    write = user.task("write", "echo weights >/data/model", WAIT, outputs=["/data/model"], **mounts)
    read = user.task("read", "cat /data/model", **mounts)

    plan = user.apply(fleet, "-f", volume_file(user, cloud), "-f", write, "-d").stderr
    assert "/month, attached or not" in plan
    (disk,), (first,) = cloud.disks, cloud.machines
    assert first.region == cloud.OTHER_REGION
    eventually(lambda: first.host.run("cat /mnt/gpufleet/data/model", check=False))
    assert volumes(user)["data"].items() >= {"instance": "pool-0", "used_by": ["write"]}.items()
    assert "volume data is in use by write" in user.run("preview", "-f", read, code=1).stderr
    assert "in use by write" in user.run("volume", "delete", "data", "-y", code=1).stderr

    first.host.run("touch /srv/go")
    user.wait_for_status("write", "done")
    eventually(lambda: user.run("reconcile") and not cloud.machines)
    assert_sound(disk)
    assert [path.read_text() for path in user.home.parent.rglob("model")] == ["weights\n"]

    assert user.apply(read).stdout.strip() == "weights"
    assert disk.visited == cloud.history
    assert (len(disk.visited), disk.mounted) == (2, False)

    assert "Nothing was changed" in user.run("volume", "delete", "data", answer="n\n").stderr
    assert cloud.disks == [disk]
    user.run("delete", "-f", fleet, "-f", "data.yml", answer="y\ny\n")
    assert (cloud.disks, cloud.machines) == ([], [])
    assert not any(stack.startswith("volume.") for stack in user.store.checkpoints.stacks())


@pytest.mark.extended
def test_an_evicted_run_carries_on_from_its_volume(user, lab, azure):
    terms = {"spot_policy": "spot", "instance_types": [SMALL["azure"]]}
    fleet = user.fleet(nodes="0..1", idle_duration=0, **terms)
    script = "if [ -e /data/step ]; then cat /data/step; else echo 41 >/data/step; sync; sleep 999; fi"
    train = user.task(
        "train",
        script,
        image=lab.IMAGE,
        volumes=["data:/data"],
        retry={"on_events": ["interruption"]},
        **terms,
    )
    user.apply(fleet, "-f", volume_file(user, azure), "-f", train, "-d")
    (first,) = azure.machines
    eventually(lambda: first.host.run("cat /mnt/gpufleet/data/step", check=False))

    azure.evict(first)
    eventually(lambda: user.run("reconcile", code=None) and len(azure.disks[0].visited) == 2, 240)

    user.wait_for_status("train", "done")
    assert user.run("logs", "train").stdout.strip() == "41"
    assert {part.vm for part in azure.parts} == {azure.history[-1]}


@pytest.mark.extended
def test_a_machine_that_deletes_itself_leaves_its_volume_sound(user, lab, azure):
    fleet = user.fleet(nodes="0..1", idle_duration=0, teardown="self", instance_types=[SMALL["azure"]])
    write = user.task("write", "echo kept >/data/note", image=lab.IMAGE, volumes=["data:/data"])
    user.apply(fleet, "-f", volume_file(user, azure), "-f", write, "-d")

    eventually(lambda: not azure.machines)

    (disk,) = azure.disks
    assert (azure.history[0].deleted_by, azure.parts) == ("self", [])
    assert_sound(disk)
    assert subprocess.check_output(["debugfs", "-R", "cat note", disk.image]) == b"kept\n"
    user.run("volume", "delete", "data", "-y")
    assert azure.disks == []


@pytest.mark.extended
def test_nodes_mount_their_own_volumes_which_then_move_between_live_machines(user, lab, digitalocean):
    fleet = user.fleet(
        nodes="0..2", placement="cluster", idle_duration="1h", instance_types=[SMALL["digitalocean"]]
    )
    files = [word for rank in (0, 1) for word in ("-f", volume_file(user, digitalocean, f"part-{rank}"))]
    shard = "part-${{ dstack.node_rank }}:/data"
    user.apply(
        fleet,
        *files,
        "-f",
        user.task("write", "echo $DSTACK_NODE_RANK >/data/rank", image=lab.IMAGE, nodes=2, volumes=[shard]),
    )

    mounts = [{"name": ["part-0", "part-1"], "path": "/b"}, "part-0:/a"]
    assert user.apply(
        user.task("read", "cat /a/rank /b/rank", image=lab.IMAGE, volumes=mounts)
    ).stdout.split() == ["0", "1"]

    assert sorted(len(disk.visited) for disk in digitalocean.disks) == [1, 2]
    user.run("reconcile")
    assert ([disk.vm for disk in digitalocean.disks], len(digitalocean.machines)) == ([None, None], 2)
    assert "(volume part-0)" in user.run("cost").stdout
    assert (
        "Volume part-1 (1 GB on digitalocean nyc3, $0.10/month) exists"
        in user.run("doctor", code=None).stdout
    )


@pytest.mark.extended
def test_a_programs_volume_outlives_its_stack_unless_its_deletion_was_confirmed(user, lab, digitalocean):
    def program(command, delete_data=False):
        user.program(f"""
            data = Volume("data", backend="digitalocean", region="nyc3", size=1, delete_data={delete_data})
            fleet = Fleet("pool", nodes="0..1", instance_types=["s-4vcpu-8gb"])
            Task("job", fleet=fleet, image="{lab.IMAGE}", commands=["{command}"], volumes=["data:/data"])
            pulumi.export("id", data.volume_id)
        """)

    program("echo kept >/data/note")
    assert "Creates data (1 GB on digitalocean nyc3, $0.10/month)" in user.run("pulumi", "preview").stdout
    assert digitalocean.disks == []
    assert user.up().count(digitalocean.disks[0].id) == 1
    user.wait_for_status("job", "done")
    user.up("--refresh", "--expect-no-changes")
    assert "belongs to the Pulumi stack" in user.run("volume", "delete", "data", "-y", code=1).stderr

    assert "stays on record, with its data" in user.destroy()
    assert (digitalocean.machines, volumes(user)["data"]["stack"]) == ([], None)

    program("cat /data/note", delete_data=True)
    user.up()
    user.wait_for_status("job", "done")
    assert user.run("logs", "job").stdout.strip() == "kept"
    user.destroy()
    assert (digitalocean.disks, volumes(user)) == ([], {})


@pytest.mark.extended
def test_a_volume_is_not_forgotten_when_its_apply_is_killed(user):
    with FakeAzure() as azure:
        user.configure(azure.backend)
        file = volume_file(user, azure, size="200GB")
        held = azure.fail_next(*azure.CREATE_DISK, Hang(after=True))
        applying = user.spawn("apply", "-y", "-f", file)
        eventually(held.arrived.is_set, 180)
        user.log_off()
        applying.communicate()

        assert (volumes(user)["data"]["status"], volumes(user)["data"]["monthly_price"]) == (
            "provisioning",
            38.01,
        )
        assert "was created, but the answer was lost" in user.run("doctor", code=1).stdout
        user.apply(file)
        assert [disk.id for disk in azure.disks] == [volumes(user)["data"]["volume_id"]]
        user.run("doctor")


@pytest.mark.extended
def test_a_service_keeps_its_volume_through_an_update_and_a_reboot(caddy, user, lab, digitalocean):
    def service(word):
        commands = [f"echo {word} >>/data/starts", "httpd -f -p 8000 -h /data"]
        keys = {"image": lab.IMAGE, "port": 8000, "commands": commands, "volumes": ["data:/data"]}
        return user.write("web.yml", {"type": "service", "name": "web", **keys})

    def starts():
        return vm.host.run("cat /mnt/gpufleet/data/starts", check=False).split()

    user.env["GPUFLEET_WATCH"] = "1"
    fleet = user.fleet(nodes="0..1", instance_types=[SMALL["digitalocean"]])
    user.apply(fleet, "-f", volume_file(user, digitalocean), "-f", service("one"), "-d")
    (vm,), (disk,) = digitalocean.machines, digitalocean.disks
    user.wait_for_status("web", "running")
    assert volumes(user)["data"]["used_by"] == ["web"]

    assert "volume data is in use by web" in user.apply(service("two"), "-d", code=1).stderr
    user.apply("web.yml", "-d", "--allow-downtime")
    eventually(lambda: starts() == ["one", "two"], 240)

    vm.host.reboot()
    disk.show_devices()
    eventually(lambda: starts() == ["one", "two", "two"], 240)
    assert disk.mounted


@pytest.mark.extended
def test_volumes_are_managed_through_a_server(caddy, user, tmp_path):
    with FakeDigitalOceanWithVolumes() as cloud:
        user.configure(cloud.backend)
        user.env["GPUFLEET_PROXY_PORT"] = "0"
        project = Server(user, "--port", 0).project(tmp_path / "client")

        (change,) = project.plan(load([volume_file(user, cloud)], Overrides(use_profile=False)))
        project.volumes.apply(change)
        listed = project.volumes.get("data").volume
        assert (listed.disk_id, listed.spec) == (cloud.disks[0].id, change.spec)
        project.volumes.delete("data", listed.id)
        assert cloud.disks == project.volumes.all() == []
