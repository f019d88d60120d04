"""Images built by a real Docker, through the agent."""

import uuid

from gpufleet.agent.protocol import ImageBuild, RegistryLogin
from gpufleet.bundles.keeping import keep, kept
from gpufleet.bundles.packing import pack
from gpufleet.hosts.transfer import send
from tests.bundles.desk import Desk
from tests.bundles.trees import task, write
from tests.hosts.jobs import agent_of, diagnostics, eventually, finish, launch

WITHOUT_BUILDKIT = '#!/bin/sh\n[ "$DOCKER_BUILDKIT" = 0 ] && exec /usr/bin/docker "$@"'
IGNORED = """\
# A comment
*.bin
/data
!data/deep/keep*
**/cache
docs/?.md
./logs/
!logs/[a-c].log
"""
FILES = [
    *(
        "a.bin",
        "sub/b.bin",
        "data/x",
        "data/deep/keep.txt",
        "data/deep/y",
        "data/none/z",
        "cache/a",
        "sub/cache",
    ),
    *("docs/a.md", "docs/ab.md", "logs/a.log", "logs/d.log", "sub/data/x", ".git/HEAD", ".gitignore"),
]


def test_an_image_is_built_once_and_a_build_can_fail_or_be_stopped(lab, tmp_path, monkeypatch):
    host, desk, registry = lab.start_host(gpus=0), Desk(tmp_path, monkeypatch), lab.registry()
    agent, base = agent_of(host, tmp_path), registry.push("team/base:1")

    def submit(dockerfile, script="true", args=None, target=None, **fields):
        bundle = pack(task(build="."), write(desk.folder, {"Dockerfile": dockerfile}))
        keep(desk.store, bundle)
        job_id, parcel = uuid.uuid4().hex, kept(desk.store, bundle.id, with_build=True)
        send(agent, job_id, parcel)
        build = ImageBuild(args or {}, target)
        agent.submit(launch(script, job_id, image="built", bundle=parcel.manifest, build=build, **fields))
        return job_id

    # Without BuildKit, as with a new Docker that lacks its plugin. It also cannot reach the lab's plain registry.
    host.run(f"cd /usr/local/bin; rm -f docker; echo '{WITHOUT_BUILDKIT}' > docker; chmod +x docker")
    login = RegistryLogin(registry.username, registry.password)
    private = finish(agent, submit(f"ARG BASE={base}\nFROM ${{BASE}}\n", registry=login))
    assert private.ending == ("done", "done_by_runner", 0), private.status.message
    host.run("rm /usr/local/bin/docker")

    write(desk.folder, {**dict.fromkeys(FILES, "*"), ".dockerignore": IGNORED})
    staged = f"FROM {lab.IMAGE} AS app\nCOPY . /app\nARG A\nRUN echo $A $(cat /proc/sys/kernel/random/uuid) > /made\n"
    staged += "FROM app\nRUN false\n"
    jobs = []
    for word in ("one", "one", "two"):
        jobs.append(submit(staged, "cat /made; find /app | sort", {"A": word}, "app"))
        finish(agent, jobs[-1])
    first, again, changed = (finish(agent, job_id) for job_id in jobs)

    assert first.ending == ("done", "done_by_runner", 0), first.status.message
    assert (again.lines, changed.lines[0].split()[0]) == (first.lines, "two")
    assert ["COPY . /app" in diagnostics(agent, job_id) for job_id in jobs] == [True, False, True]
    assert "Step 1/" not in diagnostics(agent, jobs[0]), "BuildKit was not used"
    assert host.run("find ~ -name config.json") == ""
    # Docker itself, given the whole folder, agrees on what is ignored.
    host.run("mkdir /whole")
    for name in (*FILES, "Dockerfile"):
        host.run(f"cd /whole; mkdir -p $(dirname {name}); touch {name}")
    host.run(f"cat > /whole/.dockerignore <<'END'\n{IGNORED}END")
    host.run(
        f"printf 'FROM {lab.IMAGE}\\nCOPY . /app' > /whole/Dockerfile; DOCKER_BUILDKIT=1 docker build -qt whole /whole"
    )
    assert first.lines[1:] == host.run("docker run --rm whole sh -c 'find /app | sort'").splitlines()

    failed = finish(agent, submit(f"FROM {lab.IMAGE}\nRUN echo no such $((6 * 7)); exit 9\n"))
    assert failed.ending == ("failed", "creating_container_error", None)
    assert "no such 42" in failed.status.message

    slow = submit(f"FROM {lab.IMAGE}\nRUN while :; do echo tick$((1 + 1)); sleep 0.317; done\n")
    eventually(lambda: "tick2" in (agent.job(slow).message or ""), 120)
    assert agent.status().idle_seconds is None
    assert agent.stop(slow).state == "terminated"
    eventually(
        lambda: "tick" not in host.run("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '; true"), 60
    )
