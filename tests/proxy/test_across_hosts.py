"""Through real tunnels: from this machine to a replica, and from a job on another host."""

import json
import time
from contextlib import suppress
from pathlib import Path

import pytest

from gpufleet.agent.protocol import Serving
from gpufleet.hosts.target import SshTarget
from tests.fakes import model_server
from tests.proxy.site import Site
from tests.user import eventually

URL = "http://127.0.0.1:3000/proxy/services/main/chat/"
# The variables of the guides' agent, and the token that such a job is given.
CALLER = """
import json, os, urllib.request as web
def call(token):
    url = os.environ["MODEL_BASE_URL"] + "/chat/completions"
    request = web.Request(url, b"{}", {"Authorization": "Bearer " + token})
    try:
        return json.load(web.urlopen(request))["choices"][0]["message"]["content"]
    except web.HTTPError as error:
        return error.code
print(call(os.environ["DSTACK_MODEL_TOKEN"]), call(os.environ["GPUFLEET_SERVICE_TOKEN"]), call("none"))
print(os.environ["GPUFLEET_SERVICE_TOKEN"])
"""


@pytest.fixture
def site(caddy, user):
    site = Site(user.home)
    yield site
    site.close()


@pytest.mark.parametrize("docker", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_job_on_another_host_calls_a_service_at_its_printed_url(caddy, user, lab, site, docker):
    hosts = {"serving": lab.start_host(gpus=0), "calling": lab.start_host(gpus=0, user="ada", docker=docker)}
    files = []
    for name, host in hosts.items():
        login = {"user": host.user, "identity_file": str(host.identity_file), "hosts": [host.address]}
        files += ["-f", user.fleet(name, ssh_config=login)]
    user.write("server.py", Path(model_server.__file__).read_text())
    service = {"type": "service", "name": "chat", "image": lab.IMAGE, "port": 8000, "fleets": ["serving"]}
    service |= {"files": ["server.py:/server.py"], "commands": ["python3 /server.py 8000 hello"]}
    applied = user.run("apply", "-y", "-d", "--wait", *files, "-f", user.write("chat.yml", service))
    assert URL in applied.stdout + applied.stderr

    token = user.run("token").stdout.strip()
    user.env |= {"MODEL_BASE_URL": f"{URL}v1", "DSTACK_MODEL_TOKEN": token}
    user.write("caller.py", CALLER)
    fields = {"env": ["MODEL_BASE_URL", "DSTACK_MODEL_TOKEN"], "files": ["caller.py:caller.py"]}
    fields |= {"image": lab.IMAGE} if docker else {}
    commands = ["python3 caller.py", "sleep 600"]
    planned = user.apply(user.task("agent", *commands, fleets=["calling"], **fields), "-d")
    with user.spawn("logs", "-f", "agent") as log:
        first_line, job_token = log.stdout.readline(), log.stdout.readline().strip()
        log.kill()

    assert first_line == "hello hello 403\n"
    assert token not in planned.stdout + planned.stderr
    assert not any(token in " ".join(process.info["cmdline"] or ()) for process in user.processes())
    # Its tunnel is no visit, which would keep a dev environment from ever being inactive.
    assert (
        hosts["calling"].run("ls /home/ada/.gpufleet-agent/*/jobs/*/ | grep -x -e access -e visitors")
        == "access\n"
    )
    for host in hosts.values():
        addresses = {line.split()[3] for line in host.run("ss -Hltn").splitlines()}
        assert {each.rpartition(":")[2] for each in addresses if not each.startswith("127.")} == {"22"}

    # The job's token ends with it. Reconcile brings back a proxy that has gone.
    assert site.status("chat/", headers={"Authorization": f"Bearer {job_token}"}) == 200
    for process in site.processes("python"):
        process.terminate()
    eventually(lambda: not site.processes())
    user.run("reconcile")
    assert site.json("chat/")["name"] == "hello"
    user.run("stop", "-y", "-x", "agent")
    eventually(lambda: site.status("chat/", headers={"Authorization": f"Bearer {job_token}"}) == 403)


def test_a_dropped_tunnel_comes_back_and_a_post_that_a_replica_did_not_take_goes_to_another(caddy, lab, site):
    host = lab.start_host(gpus=0, docker=False)
    (host.folder / "server.py").write_text(Path(model_server.__file__).read_text())
    host.run("setsid python3 /lab/server.py 8000 up >/dev/null 2>&1 </dev/null &")
    target = SshTarget(hostname=host.address, user="root", identity_file=str(host.identity_file), rented=True)
    service = site.service("chat")
    site.record(service, Serving(endpoint="127.0.0.1:8000"), target)
    site.publish()
    eventually(lambda: site.status("chat/") == 200)

    for tunnel in site.processes("ssh"):
        tunnel.kill()
    eventually(lambda: tunnel not in site.processes("ssh"))
    assert site.json("chat/", "held meanwhile")["body"] == "held meanwhile"

    site.record(service, Serving(endpoint="127.0.0.1:8001"), target)
    site.publish()
    assert len(site.traffic(service).routed_to) == 2
    with site.open("chat/stream") as stream:  # Makes the dead one the least busy.
        assert stream.readline() == b"data: up\n"
        body = json.dumps({"prompt": "x" * 100_000})
        echoed = 0
        for _ in range(8):
            time.sleep(0.6)  # Until Caddy has forgotten that it is dead.
            # Now and then ssh just closes, as a server does that has read the request, which is then not repeated.
            with suppress(AssertionError):
                echoed += site.json("chat/", body)["body"] == body
        assert echoed >= 3
