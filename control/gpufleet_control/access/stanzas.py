"""The ssh_config text for a job and for a machine. Every path in it is absolute."""

import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.hosts.elsewhere import with_own_keys
from gpufleet.hosts.ssh_command import check_names, configured_known_hosts, destination, hops, ssh_command
from gpufleet.hosts.target import SshTarget
from gpufleet.planning.launch import image_for
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.project import Home, Store
from gpufleet_control.access.entry import login_settings
from gpufleet_control.access.ssh_syntax import command_value, path_value, quoted
from gpufleet_providers.steps.jobs import spec_of

_CONTAINER_LOGIN = "gpufleet"
# What the user's configuration says about a host does not apply to it under another name, so it is repeated.
_CARRIED_WORDS = ("hostname", "port", "user", "hostkeyalias", "identitiesonly", "identityagent")
_CARRIED_LISTS = ("identityfile", "certificatefile")
_CARRIED_LINES = ("proxycommand", "proxyjump")


class Stanzas:
    def __init__(self) -> None:
        # Many jobs may share a host.
        self._effective_config = cache(_effective_config)

    def for_job(
        self, names: Sequence[str], store: Store, run: RunRecord, rank: int, home: Home, login: str | None
    ) -> str:
        """`login` is given for a job behind a server, and `store` is then its satchel."""
        module = "remote.alias" if login else "access.proxy"
        # A pod is reached by kubectl and by whichever login helper its kubeconfig names.
        folders = os.pathsep.join(filter(os.path.isabs, os.get_exec_path())) if run.pod else _ssh_folder()
        place = [str(home.path), store.project, run.id, str(rank), folders]
        settings = {
            "HostName": names[0],
            "User": quoted(login or self.login_name(store, run, rank)),
            "ProxyCommand": command_value([sys.executable, "-P", "-m", f"gpufleet_control.{module}", *place]),
            **login_settings(store, run, rank),
        }
        return _stanza(names, settings.items())

    def for_host(self, names: Sequence[str], store: Store, instance: InstanceRecord) -> str:
        target, pinned = instance.target, store.known_hosts_file(instance.id)
        assert target is not None
        target = with_own_keys(target) if store.bucket else target
        check_names(target)
        effective = {hop: self._effective_config(hop) for hop in hops(target)}
        known = {hop: [] if hop.rented else configured_known_hosts(text) for hop, text in effective.items()}
        settings = [
            ("UserKnownHostsFile", " ".join(map(path_value, [str(pinned), *known[target]]))),
            ("StrictHostKeyChecking", "yes"),
            ("UpdateHostKeys", "no"),
            ("ControlPath", "none"),
        ]
        if key := store.keys.ssh_key_file if instance.rental else target.identity_file:
            settings.append(("IdentityFile", path_value(key)))
        if target.rented:
            settings += [
                ("IdentitiesOnly", "yes"),
                ("GlobalKnownHostsFile", "/dev/null"),
                ("ProxyCommand", "none"),
            ]
        elif target.proxy_jump:
            jump = command_value(ssh_command(target.proxy_jump, pinned, known)[1:])
            ssh = command_value(["/usr/bin/env", f"PATH={_ssh_folder()}{os.pathsep}{os.defpath}", "ssh"])
            settings.append(("ProxyCommand", f"{ssh} -W '[%h]:%p' {jump}"))
        return _stanza(names, [*settings, *_carried(effective[target], target)])

    def login_name(self, store: Store, run: RunRecord, rank: int) -> str:
        """Every container takes one fixed name. A plain process is entered as its host's login."""
        instance = store.instances.host_of(run.jobs[rank])
        spec = spec_of(store, run) if instance else None
        if instance is None or spec is None or image_for(spec, instance, None):
            return _CONTAINER_LOGIN
        if instance.target is None:
            return _own_name()
        return dict(_settings_in(self._effective_config(instance.target)))["user"]


def _carried(effective_config: str, target: SshTarget) -> list[tuple[str, str]]:
    found = _settings_in(effective_config)
    words = _CARRIED_WORDS if target.rented else _CARRIED_WORDS + _CARRIED_LISTS
    lines = () if target.proxy_jump else _CARRIED_LINES
    return [
        (key, value if key in lines else quoted(value)) for key, value in found if key in (*words, *lines)
    ]


def _settings_in(effective_config: str) -> list[tuple[str, str]]:
    return [line.partition(" ")[::2] for line in effective_config.splitlines()]


def _effective_config(target: SshTarget) -> str:
    command = ["ssh", "-G", *(["-F", "/dev/null"] if target.rented else []), *destination(target)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True)
    return os.fsdecode(done.stdout)


def _own_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        raise GpufleetError("SSH needs this account to have a name.") from None


def _ssh_folder() -> str:
    return str(Path(shutil.which("ssh") or "/usr/bin/ssh").absolute().parent)


def _stanza(names: Sequence[str], settings: Iterable[tuple[str, str]]) -> str:
    return f"Host {' '.join(names)}\n" + "".join(f"    {key} {value}\n" for key, value in settings)
