"""Services on the fake Hot Aisle's machines, with the watcher running."""

import httpx
import pytest
import yaml

from tests.services.callers import SERVER, Load, Stream, chat, facts
from tests.shared import shared_path
from tests.user import eventually

GUIDES = ("qwen3-coder", "vllm", "sglang")


def guide(name):
    return shared_path(f"corpus/guides/service-{name}.yml")


def add_stand_ins(host, lab):
    (host.folder / "server").write_text(SERVER.read_text())
    images = [yaml.safe_load(guide(name).read_text())["image"] for name in GUIDES]
    host.run(
        f"docker run --name base -v /lab/server:/server {lab.IMAGE} sh -c "
        "'for name in vllm sglang; do cp /server /usr/bin/$name; chmod +x /usr/bin/$name; done'\n"
        "id=$(docker commit base); docker rm base\n" + "".join(f"docker tag $id {name}\n" for name in images)
    )


def test_the_guides_services_answer_with_the_token_and_not_without(caddy, user, cloud, lab):
    assert {path.stem for path in guide("vllm").parent.glob("service-*")} == {
        f"service-{name}" for name in GUIDES
    }
    user.apply(user.fleet(nodes=1, blocks="auto", resources={"gpu": "MI300X:4"}))
    add_stand_ins(cloud.machines[0].host, lab)
    token = user.run("token").stdout.strip()

    for name, gpus in zip(GUIDES, (1, 4, 4), strict=True):
        spec = yaml.safe_load(guide(name).read_text())
        url = f"http://localhost:3000/proxy/services/main/{spec['name']}/"
        applied = user.apply(guide(name), "-d", "--wait", env={"HF_TOKEN": "hf_stand_in"})
        assert f"{spec['name']} is ready" in applied.stderr
        assert f"{url}v1" in applied.stderr.replace("127.0.0.1", "localhost")

        answer = facts(chat(url, token, spec["model"]))
        assert (answer["gpus"], answer["authorization"]) == (gpus, None)
        assert chat(url, None).status_code == 403
        assert facts(chat("http://localhost:3000/proxy/models/main/", token, spec["model"])) == answer
        if gpus == 1:
            assert "probes: passing (200)" in user.run("ps", "-v", env={"COLUMNS": "200"}).stdout
        user.run("delete", "-y", "-f", guide(name))

    assert {run["status"] for run in user.runs().values()} == {"terminated"}
    assert user.run("logs", "qwen3-coder-mi300x").stdout.startswith("loading version 1\n")
    assert len(cloud.history) == 1


@pytest.mark.extended
def test_a_request_wakes_a_service_which_grows_its_fleet_and_gives_it_back(service, user, cloud, lab):
    user.env["GPUFLEET_WATCH"] = "1"
    user.apply(user.fleet(nodes="0..3", idle_duration=1))
    scaling = {"metric": "concurrency", "target": 2, "window": 30, "scale_up_delay": 0, "scale_down_delay": 0}
    file = service(image=lab.IMAGE, resources={"gpu": "MI300X:1"}, replicas="0..2", scaling=scaling)
    applied = user.apply(file, "-d", "--wait")
    assert "$2.99/h" in applied.stderr
    assert cloud.history == []
    url, token = user.runs()["web"]["url"], user.run("token").stdout.strip()

    assert facts(chat(url, token))["gpus"] == 1
    with Stream(url, token), Stream(url, token), Stream(url, token), Stream(url, token):
        eventually(lambda: len(ready(user)) == 2, 240)
    assert len(cloud.machines) == 2
    eventually(lambda: not cloud.machines, 240)

    story = user.run("logs", "-d", "web").stdout
    assert all(f"Scaling from {step}" in story for step in ("0 to 1: a request", "1 to 2", "1 to 0"))
    assert user.runs()["web"]["status"] == "pending"


def ready(user):
    return [run for run in user.store.runs.live.all() if run.ready]


def test_updates_under_load_lose_nothing_and_a_lost_hosts_replica_is_replaced(service, user, cloud, lab):
    user.env["GPUFLEET_WATCH"] = "1"
    user.apply(user.fleet(nodes="0..2", idle_duration="1h"))
    gpu = {"image": lab.IMAGE, "resources": {"gpu": "MI300X:1"}, "model": "stand-in", "idle_duration": "1h"}
    user.apply(service("1", **gpu), "-d", "--wait")
    url, token = user.runs()["web"]["url"], user.run("token").stdout.strip()

    with Load(url, token) as load:
        with Stream(url, token) as stream:
            eventually(lambda: stream.lines)
            good = user.spawn("apply", "-y", "-d", "--wait", "-f", service("2", **gpu))
            eventually(lambda: any(run.replica.draining_since for run in ready(user)), 240)
            heard = len(stream.lines)
            eventually(lambda: len(stream.lines) > heard + 20 or not stream.is_alive())
            assert (stream.is_alive(), good.poll()) == (True, None)
        assert stream.lines == [f"1:{number}" for number in range(len(stream.lines))]
        assert good.wait(240) == 0, good.communicate()[1]

        broken = user.apply(service("broken", **gpu), "-d", "--wait", code=3)
        assert "out of memory while loading" in broken.stderr
        assert "Version 3 failed, so version 2 stays" in " ".join(broken.stderr.split())
    assert set(load.answers) == {"1", "2"}
    assert (facts(chat(url, token))["version"], len(cloud.history)) == ("2", 2)

    (serving,) = ready(user)
    cloud.delete_by_hand(user.store.instances.get(serving.job.instance_id).rental.machine_id)
    eventually(lambda: [run for run in ready(user) if run.id != serving.id], 240)
    eventually(lambda: chat(url, token).is_success)
    assert facts(chat(url, token))["version"] == "2"
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"http://{cloud.machines[0].host.address}:8000/")
