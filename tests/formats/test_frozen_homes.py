"""A home that an earlier version wrote opens whole, is updated in place, and can be destroyed."""

import json
import shutil

import pytest
import yaml

from tests.fakes.block_storage import BlockDisk
from tests.formats import scene
from tests.user import eventually

# Containers cannot be kept. This holds a job's lock as its supervisor did, and ends on the signal to stop.
SUPERVISOR = "import fcntl, os, sys, time; file = open(sys.argv[1], 'w'); fcntl.flock(file, fcntl.LOCK_EX)"
SUPERVISOR += "; print(os.getpid(), flush=True); os.close(1); time.sleep(9999)"


@pytest.fixture(params=sorted(scene.HOMES.iterdir()), ids=lambda home: home.name)
def frozen(request):
    return request.param


@pytest.fixture
def clouds(caddy, user, lab, frozen):
    """The clouds as they were, with `user` at the home."""
    shutil.copytree(frozen / "home", user.home)
    shutil.copytree(frozen / "work", user.folder, dirs_exist_ok=True)
    user.home.chmod(0o700)
    scene.write_key(user.home / "projects/main/keys/ssh_key", "project")
    held = json.loads((frozen / "clouds.json").read_text())
    with scene.clouds(lab) as (hotaisle, ocean):
        hotaisle.account.ssh_keys = held["ssh_keys"]
        ocean.disks += [BlockDisk(**disk) for disk in held["disks"]]
        for each in held["machines"]:
            shape = next(shape for shape in hotaisle.shapes if shape.name == each["shape"])
            hotaisle.create(hotaisle.account, shape, each["description"], by="api").id = each["id"]
        for machine in hotaisle.machines:
            assert machine.booted.wait(300)
            restore_agent(machine.host, frozen / "agents" / machine.name)
        yield hotaisle, ocean


def restore_agent(host, kept):
    folder, copy = scene.agent_folder(host), shutil.copytree(kept, host.folder / "agent")
    host.run(f"runuser -u {scene.LOGIN} -- mkdir -p {folder}/supervisors")
    start = f'setsid --fork runuser -u {scene.LOGIN} -- sh -c \'exec python3 -c "$0" "$1"\' "{SUPERVISOR}"'
    pids = {
        lock.name: int(host.run(f"{start} {folder}/supervisors/{lock.name} </dev/null 2>&- | head -1"))
        for lock in copy.glob("supervisors/*")
    }

    def here(ledger):
        for job in ledger["jobs"].values():
            job["supervisor_pid"] = pids.get(job["token"])
        return json.loads(json.dumps(ledger).replace(scene.AGENT_FOLDER, folder))

    scene.edit_ledger(copy, here)
    host.run(f"cp -r /lab/agent/. {folder}; chown -R {scene.LOGIN}: {folder}")


def cut_to(now, then):
    """Leave out the keys that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: cut_to(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(cut_to, now, then))
    return now


def lasting(name, listing):
    """Leave out what moves with the clock."""
    if name == "cost":
        ended = {line["name"]: line for line in listing["lines"] if line["name"] in ("done", "once")}
        return {"per_hour_now": listing["per_hour_now"], "ended": ended}
    return json.loads(json.dumps(listing), object_hook=lambda each: {**each, "idle_since": None})


def declared(user):
    """Return the id of every resource in every stack."""
    stacks = (user.home / "projects/main/state/.pulumi/stacks").glob("*/*.json")
    states = [json.loads(file.read_text())["checkpoint"].get("latest", {}) for file in stacks]
    return {each["urn"]: each.get("id") for state in states for each in state.get("resources", ())}


@pytest.mark.slow
def test_it_opens_updates_and_is_destroyed(user, clouds, frozen):
    hotaisle, ocean = clouds
    told, before = json.loads((frozen / "told.json").read_text()), declared(user)

    for name, words in scene.LISTINGS.items():
        then = lasting(name, told[name])
        assert cut_to(lasting(name, user.json(*words)), then) == then
    # From the store, and from the hosts of a live and of a finished job.
    assert [user.run("logs", name).stdout for name in ("done", "live", "once")] == [
        "19\n",
        "started\n",
        "once\n",
    ]
    assert user.store.secrets.values() == {"word": scene.THROWAWAY}

    user.write(
        "pool.yml", {**yaml.safe_load((user.folder / "pool.yml").read_text()), "idle_duration": "9999w"}
    )
    assert user.apply("pool.yml", "-f", "web.yml", "-d").stderr.count("no change") == 1
    user.up("--stack", "dev", "--refresh", "--expect-no-changes")
    assert declared(user) == before
    assert user.store.checkpoints.read("fleet.pool").instances()[0].policy.idle_seconds == 9999 * 7 * 86400
    assert cut_to(user.json("ps", "-a"), told["ps"]) == told["ps"]
    assert (hotaisle.history, len(hotaisle.machines), len(ocean.disks)) == (hotaisle.machines, 2, 1)

    user.run("pulumi", "destroy", "--stack", "dev", "--yes", "--skip-preview")
    user.run("stop", "-y", "live")
    user.run("stop", "-y", "web")
    user.run("fleet", "delete", "-y", "pool")
    eventually(lambda: user.run("reconcile") and not declared(user))
    assert (hotaisle.machines, ocean.disks, len(hotaisle.history)) == ([], [], 2)
    assert user.run("logs", "live").stdout == "started\n"
