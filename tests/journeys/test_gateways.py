"""Gateways on real hosts, with certificates from Caddy's own ACME server and from its internal authority."""

import json
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.publishing import traffic_of
from tests.fakes import model_server
from tests.user import eventually

DOMAIN = "ml.example"
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}


def ssh_config(host):
    return {"user": host.user, "identity_file": str(host.identity_file), "hosts": [host.address]}


def service(user, name="v1", **fields):
    user.write("server.py", Path(model_server.__file__).read_text())
    spec = {
        "type": "service",
        "name": "chat",
        "port": 8000,
        "model": "tiny",
        "files": ["server.py:/server.py"],
    }
    return user.write("chat.yml", {**spec, "commands": [f"python3 /server.py 8000 {name}"], **fields})


def start_authority(host, caddy, gateway_address):
    """Return the directory and the root of an ACME server, which looks for every name at the gateway."""
    server = {
        "listen": [":9443"],
        "routes": [{"handle": [{"handler": "acme_server"}]}],
        "tls_connection_policies": [{"default_sni": host.address}],
        "automatic_https": {"disable": True},
    }
    tls = {
        "certificates": {"automate": [host.address]},
        "automation": {"policies": [{"issuers": [{"module": "internal"}]}]},
    }
    apps = {
        "http": {"servers": {"acme": server}},
        "tls": tls,
        "pki": {"certificate_authorities": {"local": {"install_trust": False}}},
    }
    (host.folder / "acme.json").write_text(json.dumps({"admin": {"disabled": True}, "apps": apps}))
    host.run(f"""echo {gateway_address} chat.{DOMAIN} gateway.{DOMAIN} >> /etc/hosts
        export XDG_DATA_HOME=/lab XDG_CONFIG_HOME=/lab
        setsid {caddy} run --config /lab/acme.json &> /lab/log/acme < /dev/null &""")
    eventually(lambda: list(host.folder.glob("caddy/certificates/**/*.crt")))
    return (
        f"https://{host.address}:9443/acme/local/directory",
        host.folder / "caddy/pki/authorities/local/root.crt",
    )


class Caller:
    """Someone whose DNS has the gateway's record."""

    def __init__(self, address, root, token):
        self.address, self.token = address, token
        self.trust = ssl.create_default_context(cadata=root)

    @contextmanager
    def stream(self, url, body=None, *, token=True, method=None, headers=()):
        url = httpx.URL(url)
        headers = {
            "Host": url.host,
            **dict(headers),
            **({"Authorization": f"Bearer {self.token}"} if token else {}),
        }
        options = {"json": body, "headers": headers, "extensions": {"sni_hostname": url.host}}
        method = method or ("POST" if body else "GET")
        with (
            httpx.Client(verify=self.trust, trust_env=False, timeout=60) as client,
            client.stream(method, url.copy_with(host=self.address), **options) as response,
        ):
            yield response

    def call(self, url, body=None, **options):
        with self.stream(url, body, **options) as response:
            response.read()
            return response

    def answer(self, url):
        """Return the model's words, or None while there is no certificate or replica."""
        try:
            response = self.call(url, CHAT)
        except httpx.TransportError:
            return None
        return response.json()["choices"][0]["message"]["content"] if response.is_success else None


def logins_seen_by_the_agent(host):
    code = "from gpufleet_agent.logins import current_logins as now; import json; print(json.dumps(now()))"
    return json.loads(host.run(f"PYTHONPATH=$(echo ~ada/.gpufleet-agent/*/*.pyz) python3 -c '{code}'"))


def check_the_key_only_opens_its_tunnel(edge, worker):
    key = "~ubuntu/.gpufleet-agent/gateway-*/tunnels/*.key"
    ssh = f"timeout 60 ssh -F /dev/null -o StrictHostKeyChecking=no -o BatchMode=yes -i {key} ada@{worker.address}"
    read = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('/tmp/s'); print(s.recv(9))"

    edge.run(f"{ssh} 'touch ~/shell' < /dev/null; echo 'touch ~/shell' | {ssh} -tt")
    assert worker.run("ls ~ada") == ""
    assert "administratively prohibited" in edge.run(f"{ssh} -W 127.0.0.1:9443 2>&1 < /dev/null || :")
    assert "forwarding failed" in edge.run(
        f"{ssh} -N -o ExitOnForwardFailure=yes -R 9999:localhost:9 2>&1 || :"
    )
    with socket.create_server(str(worker.folder / "other"), family=socket.AF_UNIX):
        (worker.folder / "other").chmod(0o777)
        edge.run(f"{ssh} -f -N -L /tmp/s:/lab/other < /dev/null &> /dev/null")
        assert edge.run(f'python3 -c "{read}"') == "b''\n"


def test_a_service_is_published_over_https_and_outlives_the_laptop_and_a_reboot(caddy, user, lab):
    edge = lab.start_host(gpus=0, docker=False, user="ubuntu", sudo=True)
    worker = lab.start_host(gpus=0, user="ada", groups=["docker"], shown=[caddy.path.parent])
    worker.run("install -d -o ada ~ada/.ssh; printf '# mine' > ~ada/.ssh/authorized_keys")
    directory, root = start_authority(worker, caddy.path, edge.address)
    certificate = {"type": "acme", "directory": directory, "root": str(root)}
    spec = {"type": "gateway", "name": "public", "domain": DOMAIN, "ssh_config": ssh_config(edge)}
    gateway = user.write("gateway.yml", {**spec, "certificate": certificate})
    files = ["-f", user.fleet(ssh_config=ssh_config(worker)), "-f", service(user, image=lab.IMAGE)]

    told = user.apply(gateway, *files, "-d", "--wait", timeout=400).stderr

    url = f"https://chat.{DOMAIN}/"
    assert f"DNS record to set: *.{DOMAIN}  A  {edge.address}" in told
    assert url in told
    caller, chat = (
        Caller(edge.address, root.read_text(), user.store.tokens.own()),
        f"{url}v1/chat/completions",
    )
    assert eventually(lambda: caller.answer(chat)) == "v1"
    assert eventually(lambda: caller.answer(f"https://gateway.{DOMAIN}/chat/completions")) == "v1"
    assert caller.call(chat, CHAT, token=False).status_code == 403
    moved = caller.call(f"http://chat.{DOMAIN}/a?b", token=False)
    assert (moved.status_code, moved.headers["Location"]) == (301, f"{url}a?b")
    asking = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    allowed = caller.call(chat, method="OPTIONS", headers=asking, token=False)
    assert allowed.headers["Access-Control-Allow-Origin"] == "*"
    with caller.stream(f"{url}stream"):
        traffic = traffic_of(Context(user.store), user.store.services.all()[0])
    assert traffic.in_flight == dict.fromkeys(traffic.routed_to, 1) != {}
    check_the_key_only_opens_its_tunnel(edge, worker)

    user.log_off()
    edge.reboot()
    assert eventually(lambda: caller.answer(chat)) == "v1"
    assert logins_seen_by_the_agent(worker) == []

    (listed,) = user.json("gateway")["gateways"]
    assert (listed["status"], listed["default"], listed["services"], listed["problems"]) == (
        "running",
        True,
        ["chat"],
        [],
    )
    assert "serves chat" in user.run("gateway", "delete", "public", code=1).stderr
    user.run("delete", "-y", "-f", gateway, "-f", "chat.yml")
    assert worker.run("cat ~ada/.ssh/authorized_keys") == "# mine"
    assert (
        edge.run(
            "ls -d ~ubuntu/.gpufleet-agent/gateway-* 2>&-; pgrep caddy; crontab -u ubuntu -l", check=False
        )
        == ""
    )
    assert user.store.gateways.all() == []


@pytest.mark.extended
def test_a_rented_gateway_is_priced_rolls_out_under_load_and_is_given_back(caddy, user, lab, cloud):
    worker = lab.start_host(gpus=0, user="ada", groups=["docker"])
    region = user.json("offer")["offers"][0]["region"]
    spec = {
        "type": "gateway",
        "name": "public",
        "backend": "hotaisle",
        "region": region,
        "domain": "old.example",
    }
    gateway = user.write("gateway.yml", {**spec, "certificate": {"type": "internal"}})
    told = user.apply(gateway, "-f", user.fleet(ssh_config=ssh_config(worker), blocks=2), timeout=400).stderr
    assert "has GPUs, which a gateway never uses" in told
    assert "is unchanged" in user.apply(gateway).stderr
    small = {"image": lab.IMAGE, "resources": {"cpu": "0..", "memory": "0GB.."}}
    user.apply(service(user, **small), "-d", "--wait", timeout=400)

    user.run("gateway", "update", "public", "--domain", DOMAIN)
    listed, root = (
        user.json("gateway", "get", "public"),
        user.run("gateway", "get", "public", "--root-certificate"),
    )
    caller, chat = (
        Caller(listed["hostname"], root.stdout, user.store.tokens.own()),
        f"https://chat.{DOMAIN}/v1/chat/completions",
    )
    assert eventually(lambda: caller.answer(chat)) == "v1"
    answers, over = [], threading.Event()

    def load():
        while not over.wait(0.05):
            answers.append(caller.answer(chat))

    thread = threading.Thread(target=load)
    thread.start()
    try:
        user.apply(service(user, "v2", **small), "-d", "--wait", timeout=400)
        eventually(lambda: answers[-1] == "v2")
    finally:
        over.set()
        thread.join()

    assert set(answers) == {"v1", "v2"}
    assert [fleet["name"] for fleet in user.json("fleet")["fleets"]] == ["pool"]
    assert listed["price"] == 2.99
    assert "gateway.public" in user.run("cost", "--json").stdout
    local = user.apply(service(user, "v2", **small, gateway=False), "-d", "--wait").stderr
    assert "/proxy/services/main/chat/" in local
    assert worker.run("cat ~ada/.ssh/authorized_keys") == ""
    user.run("gateway", "delete", "public", "-y")
    assert cloud.machines == []
    assert user.store.checkpoints.read("gateway.public") is None


@pytest.mark.extended
def test_a_program_declares_a_gateway_and_a_login_that_cannot_take_the_ports_is_told(caddy, user, lab):
    host = lab.start_host(gpus=0, docker=False, user="ada")
    user.write("server.py", Path(model_server.__file__).read_text())
    user.program(f"""
        edge = Gateway("edge", ssh_config={ssh_config(host)}, domain="{DOMAIN}", certificate=None)
        pool = Fleet("pool", ssh_config={ssh_config(host)})
        commands = ["python3 server.py 8000 v1"]
        chat = Service("chat", fleet=pool, port=8000, commands=commands, files=["server.py"], auth=False)
        pulumi.export("told", {{"url": chat.url, "dns": edge.dns_record}})
    """)

    assert "Ports 80 and 443 need root" in user.up(code=255, timeout=400)
    host.run("echo 80 > /proc/sys/net/ipv4/ip_unprivileged_port_start")
    user.up(timeout=400)

    told = json.loads(user.run("pulumi", "stack", "output", "told", "--json").stdout)
    assert told == {
        "url": f"http://chat.{DOMAIN}/",
        "dns": {"name": f"*.{DOMAIN}", "type": "A", "value": host.address},
    }
    assert Caller(host.address, None, "").call(told["url"], token=False).json()["name"] == "v1"
    user.destroy()
    assert user.store.gateways.all() == []
    with pytest.raises(subprocess.CalledProcessError):
        subprocess.run([*host.ssh_command, "pgrep caddy"], check=True)
