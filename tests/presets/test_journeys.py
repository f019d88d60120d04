import json
import signal
import sys
from pathlib import Path

import pytest
import yaml

from tests.lab import llama
from tests.presets.samples import FIELDS
from tests.server.harness import Server
from tests.user import User, eventually

SECRET = "hf_very_secret"
STAND_IN = {
    **FIELDS,
    "repo": "org/model",
    "input_tokens": 40,
    "output_tokens": 8,
    "framework": "vllm",
    "launcher": "python3 engine.py",
    "files": ["engine.py"],
    "env": ["HF_TOKEN"],
}
# It answers with the first of its file's proposals, and uses that up.
AGENT = """
import json, pathlib, sys
pathlib.Path("briefing.json").write_text(sys.stdin.read())
first, *rest = json.loads(pathlib.Path("proposals.json").read_text())
pathlib.Path("proposals.json").write_text(json.dumps(rest))
print("Try this:", json.dumps(first))
"""


def with_agent(user, *proposals, **fields):
    user.write("engine.py", Path(__file__).with_name("engine.py").read_text())
    user.write("agent.py", AGENT)
    serve = "exec python3 engine.py --port $PORT "
    listed = [{"commands": [serve + each]} if isinstance(each, str) else each for each in proposals]
    user.write("proposals.json", json.dumps(listed))
    return user.write("tiny.yml", {**STAND_IN, "agent": {"command": f"{sys.executable} agent.py"}, **fields})


def read_until(process, text):
    seen = []
    for line in process.stderr:
        seen.append(line)
        if text in line:
            return "".join(seen)
    raise AssertionError("".join(seen))


@pytest.mark.extended
def test_a_search_on_a_rented_machine_outlives_bad_candidates_and_a_kill(caddy, user, cloud, lab):
    proposals = (
        {"commands": ["id"], "privileged": True},
        "--quirk crashes",
        "--quirk hangs",
        "--token-seconds 0",
    )
    file = with_agent(user, *proposals, image=lab.IMAGE, trials=3, baseline=False, prompt="Be bold.")
    user.apply(user.fleet(nodes="0..2", resources={"gpu": "MI300X:1"}))

    search = user.spawn(
        "preset", "create", "-y", "-f", file, "--max-duration", "20m", env={"HF_TOKEN": SECRET}
    )
    told = read_until(search, "Measuring")
    search.kill()
    search.wait()
    (machine,) = cloud.machines
    price = user.store.instances.live.all()[0].price
    assert "gpu=MI300X:192GB:1" in told
    assert f"costs at most ${price * (3 * (10 + 30 + 20) + 15) / 60:.2f}" in told
    assert len(user.store.services.all()) == 1
    user.run("reconcile")
    assert user.store.services.all() == []

    resumed = user.run("preset", "resume", "tiny", answer="y\n")
    found = user.json("preset", "get", "tiny")
    refused, crashed, killed, best = found["trials"]
    assert [each["status"] for each in found["trials"]] == ["failed", "failed", "interrupted", "passed"]
    assert "not privileged" in refused["problem"]
    assert "HIP out of memory, with the token **********" in crashed["log_tail"]
    assert (found["status"], found["best"], best["holds_context"]) == ("done", best, True)
    speed = best["measurement"]["tokens_per_second"]
    assert best["dollars_per_million_tokens"] == pytest.approx(price / 3600 / speed * 1e6)
    briefing = json.loads((user.folder / "briefing.json").read_text())
    assert (briefing["prompt"], briefing["trials"]) == ("Be bold.", [refused, crashed])
    assert (list(cloud.machines), len(cloud.history), user.store.services.all()) == ([machine], 1, [])

    user.run("preset", "export", "tiny", "-f", "best.yml")
    text = (user.folder / "best.yml").read_text()
    assert "--token-seconds 0" in text
    assert "/var/cache/gpufleet/models" in text
    assert SECRET not in told + resumed.stderr + text + json.dumps([found, briefing, killed])


@pytest.mark.extended
def test_a_member_of_a_server_interrupts_stops_resumes_and_keeps_the_best(caddy, user, tmp_path, lab):
    owner = User(tmp_path / "server")
    try:
        server = Server(owner, "--port", 0)
        host = lab.start_host(gpus=1)
        login = {"user": host.user, "identity_file": str(host.identity_file), "hosts": [host.address]}
        owner.apply(owner.fleet(ssh_config=login))
        token = owner.run("user", "add", "ann").stdout.strip()
        user.env |= {"GPUFLEET_SERVER_URL": server.url, "GPUFLEET_TOKEN": token, "HF_TOKEN": SECRET}
        hangs = "--quirk hangs"
        file = with_agent(user, hangs, hangs, "--token-seconds 0", trials=2, image=lab.IMAGE)

        search = user.spawn("apply", "-y", "-f", file)
        assert "downloads the model again" in read_until(search, "Trial 2:")
        read_until(search, "Measuring")
        search.send_signal(signal.SIGINT)
        assert (search.wait(120), owner.store.services.all()) == (0, [])

        search = user.spawn("preset", "resume", "-y", "tiny")
        read_until(search, "Measuring")
        assert "is running" in user.run("preset", "resume", "-y", "tiny", code=1).stderr
        user.run("preset", "stop", "-y", "tiny")
        assert (search.wait(120), owner.store.services.all()) == (0, [])

        user.run("preset", "resume", "-y", "tiny", "--keep-service", timeout=300)
        (found,) = user.json("preset", "list")["presets"]
        assert [t["status"] for t in found["trials"]] == ["passed", "interrupted", "interrupted", "passed"]
        assert [service.name for service in owner.store.services.all()] == [f"tiny-{found['id']}"]
        assert hangs in user.run("preset", "logs", "tiny").stdout
        user.run("preset", "delete", "-y", "--repo", "org/model")
        assert owner.store.presets.all() == []
    finally:
        owner.log_off()


@pytest.mark.extended
def test_sigterm_the_watcher_and_the_host_each_end_a_trial(caddy, user, lab):
    user.env |= {"HF_TOKEN": SECRET, "GPUFLEET_WATCH": "1"}
    file = with_agent(user, *["--quirk hangs"] * 3, baseline=False, trials=1, resources={"gpu": 0})
    search = user.spawn("preset", "create", "-y", "-f", file)
    read_until(search, "Measuring")
    search.terminate()
    assert (search.wait(120), user.store.services.all()) == (0, [])

    search = user.spawn("preset", "resume", "-y", "tiny")
    read_until(search, "Measuring")
    search.kill()
    eventually(lambda: not user.store.services.all(), 180)

    failed = user.run("preset", "create", "-y", "-f", file, "--max-duration", "10s", code=1)
    assert "No trial met the limits" in failed.stderr
    assert "time limit of 10 s" in user.json("preset", "get", "tiny")["trials"][0]["problem"]


@pytest.mark.extended
def test_a_search_of_a_dataset_is_followed_and_the_next_builds_on_it(caddy, user, lab):
    user.env |= {"HF_TOKEN": SECRET}
    lines = [json.dumps({"prompt": f"question number {n}", "max_tokens": 40}) for n in range(6)]
    (user.folder / "prompts.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    file = with_agent(user, "--token-seconds 0.05", "--token-seconds 0", baseline=False, trials=1)
    fields = {k: v for k, v in yaml.safe_load(file.read_text()).items() if not k.endswith("put_tokens")}
    user.write(file.name, {**fields, "dataset": "prompts.jsonl", "resources": {"gpu": 0}})

    search = user.spawn("preset", "create", "-y", "-f", file)
    assert "from prompts.jsonl" in read_until(search, "Trial 1:")
    followed = user.run("preset", "logs", "-f", "tiny")
    search.communicate(timeout=120)
    first = user.json("preset", "get", "tiny")
    assert (search.returncode, followed.stdout.count("Trial 1 passed")) == (0, 1)
    assert f"{first['id']}: done" in followed.stderr
    measured = first["best"]["measurement"]
    assert (measured["requests"], measured["input_tokens"], measured["output_tokens"]) == (4, 8, 40)

    user.run("preset", "create", "-y", "-f", file, "--previous", "tiny")
    briefing = (user.folder / "briefing.json").read_text()
    assert [(each["id"], each["trials"]) for each in json.loads(briefing)["previous"]] == [
        (first["id"], first["trials"])
    ]
    assert SECRET not in briefing
    assert user.store.services.all() == []


@pytest.fixture(scope="session")
def llama_cpp():
    return llama.installed()


@pytest.mark.extended
def test_llama_cpp_is_tuned_and_its_export_serves(llama_cpp, caddy, user, lab):
    fields = {
        "model": {"repo": str(llama_cpp.model), "name": "smol"},
        "framework": "llama.cpp",
        "launcher": f"{llama_cpp.prefix}/bin/llama-server --threads 1",
    }
    shape = {"input_tokens": 64, "output_tokens": 6, "shared_prefix_tokens": 8, "min_context_length": 256}
    file = user.write("tiny.yml", {**FIELDS, **fields, **shape, "trials": 2})

    user.run("preset", "create", "-y", "-f", file, timeout=400)

    trials = user.json("preset", "get", "tiny")["trials"]
    assert [(t["status"], t["candidate"]["settings"]) for t in trials] == [
        ("passed", {}),
        ("passed", {"ubatch-size": "1024"}),
    ]
    for trial in trials:
        assert trial["measurement"]["input_tokens"] == pytest.approx(64, abs=2)
        assert trial["measurement"]["output_tokens"] == 6
    user.run("preset", "export", "tiny", "-f", "best.yml")
    assert "tiny is ready" in user.apply("best.yml", "--wait", timeout=400).stderr
