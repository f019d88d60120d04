"""The SSH server of a job that runs in a container. It is copied in when it is first asked for."""

from __future__ import annotations

import os
from typing import Any

from ..cluster import require_port
from ..docker.delivery import Delivery
from ..docker.engine import Engine
from ..docker.execution import Execution
from ..docker.image_files import ImageFiles
from ..docker.layout import find_user, user_name
from ..paths import is_within
from ..protocol import Cluster
from ..wire import AgentError
from . import settings
from .door import Door
from .kit import LIBRARIES, LOADER, PROGRAMS, ROOT, VARIABLES, build_kit
from .login import ALIAS, SHELL, Login, account_files, login_script
from .openssh import HELPER_OPTIONS, find_program, helpers_of, last_line, make_key

COMMANDS = f"{ROOT}/bin"
"""First on the PATH of a job that has peers."""
CLIENT = f"env LD_PRELOAD= OPENSSL_CONF=/dev/null {LOADER} --library-path {LIBRARIES} {PROGRAMS}/ssh"
WORKING_DIR = f"{ROOT}/work"
"""A link, as the SFTP server takes no path with a space."""
CLIENT_DROP_IN = "/etc/ssh/ssh_config.d/gpufleet.conf"
"""For the image's own ssh, which scp and others start by its full path."""


class ContainerServer:
    def __init__(self, door: Door, engine: Engine, container: str) -> None:
        self._door = door
        self._engine = engine
        self._container = container

    def install(self) -> tuple[str, str]:
        details = self._inspect()
        login, delivery = self._login(details), Delivery()
        common = self._add_server(delivery, login, details)
        delivery.add(f"{ROOT}/host_key", self._door.read("host_key"), 0o600, login.uid)
        delivery.add(f"{ROOT}/server", settings.user_server(ROOT, common))
        delivery.send(self._engine, self._container)
        self._check("server")
        return login.name, login.working_dir

    def allow(self, keys: str) -> None:
        delivery = Delivery()
        delivery.add(f"{ROOT}/allowed", keys)
        delivery.send(self._engine, self._container)

    def serve(self) -> None:
        self._sshd("server", "-i", "-e").relay()

    def install_for_peers(self, cluster: Cluster) -> None:
        """Call this before the container starts, as its first command may be `ssh`."""
        details = self._inspect()
        login, delivery = self._login(details), Delivery()
        common = self._add_server(delivery, login, details)
        files = settings.peer_files(ROOT, common, cluster, ALIAS)
        for name, text in files.items():
            delivery.add(f"{ROOT}/{name}", text, 0o600, login.uid)
        delivery.add(
            f"{COMMANDS}/ssh", settings.ssh_wrapper(cluster.ips, f"{ROOT}/peer_client", CLIENT), 0o755
        )
        if not any(is_within(CLIENT_DROP_IN, mount["Destination"]) for mount in details["Mounts"]):
            delivery.add(CLIENT_DROP_IN, files["peer_client"])
        delivery.send(self._engine, self._container)
        require_port(cluster.ips[cluster.rank], settings.PEER_PORT)

    def listen_for_peers(self) -> None:
        self._sshd("peer_server", "-D").detach()

    def bridge(self, outer_address: str, inner_address: str, port: int) -> None:
        """Carry connections from the container's own address to a port of its loopback."""
        door, details = self._door, self._inspect()
        with door.locked():
            if not door.read("bridge_key"):
                os.makedirs(door.folder, 0o700, exist_ok=True)
                make_key(door.path("bridge_key"))
            login, delivery = self._login(details), Delivery()
            common = self._add_server(delivery, login, details)
            keys = door.read("bridge_key"), door.read("bridge_key.pub")
            for name, text in settings.bridge_files(ROOT, common, *keys, ALIAS).items():
                delivery.add(f"{ROOT}/{name}", text, 0o600, login.uid)
            delivery.send(self._engine, self._container)
        self._check("bridge_server")
        self._sshd("bridge_server", "-D").detach()
        forward = f"{outer_address}:{port}:[{inner_address}]:{port}"
        client = [f"{PROGRAMS}/ssh", "-F", f"{ROOT}/bridge_client", "-N", "-L", forward, "127.0.0.1"]
        Execution(self._engine, self._container, client, VARIABLES).detach()

    def _add_server(self, delivery: Delivery, login: Login, details: dict[str, Any]) -> list[str]:
        """Add what both servers need, and return the settings that they share."""
        sshd = find_program("sshd")
        helpers = helpers_of(sshd)
        # Replacing the programs under a running server would break the logins of that moment.
        if not self._files(details).exists(SHELL):
            kit = build_kit({"sshd": sshd, "ssh": find_program("ssh"), **helpers})
            for path, content in [*dict.fromkeys(kit.folders).items(), *kit.files.items()]:
                delivery.add(path, content, 0o755)
            for name, text in account_files(login).items():
                delivery.add(f"{ROOT}/{name}", text)
            delivery.add(SHELL, login_script(login), 0o700, login.uid)
            delivery.link(WORKING_DIR, login.working_dir)
        return [
            *(f"{HELPER_OPTIONS[name]} {PROGRAMS}/{name}" for name in helpers),
            f"Subsystem sftp internal-sftp -d {WORKING_DIR}",
            "PrintLastLog no",
        ]

    def _login(self, details: dict[str, Any]) -> Login:
        config, files = details["Config"], self._files(details)
        user, passwd = config["User"] or "0", files.read("/etc/passwd")
        found = find_user(user, passwd, files.read("/etc/group") if ":" in user else "")
        variables = {"HOME": found.home or "/", "PATH": os.defpath, "HOSTNAME": config["Hostname"]}
        variables.update(each.split("=", 1) for each in config["Env"] if "=" in each)
        home = variables["HOME"] if files.exists(variables["HOME"]) else "/"
        groups = details["HostConfig"]["GroupAdd"] or []
        name = user_name(user, passwd) or ALIAS
        return Login(name, found.uid, found.gid, groups, home, config["WorkingDir"] or "/", variables)

    def _files(self, details: dict[str, Any]) -> ImageFiles:
        files = ImageFiles(self._engine, details["Image"], self._container)
        files.opened = True
        return files

    def _inspect(self) -> dict[str, Any]:
        return dict(self._engine.call("GET", f"/containers/{self._container}/json"))

    def _check(self, config: str) -> None:
        code, said = self._sshd(config, "-t").run()
        if code:
            raise AgentError(f"The host's sshd does not start in the job's container: {last_line(said)}.")

    def _sshd(self, config: str, *flags: str) -> Execution:
        command = [f"{PROGRAMS}/sshd", "-f", f"{ROOT}/{config}", *flags]
        return Execution(self._engine, self._container, command, VARIABLES)
