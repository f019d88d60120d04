"""Logins to registries. The engine keeps none, so the host's `docker login` is read here."""

from __future__ import annotations

import base64
import json
import subprocess
from contextlib import suppress
from typing import Any

from .engine import SUDO, client_config

HUB = "docker.io"
HUB_LOGIN_KEY = "https://index.docker.io/v1/"
HELPER_SECONDS = 15


def registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    return _normalized(first) if is_host else HUB


def login_key(registry: str) -> str:
    """Return the name under which Docker's settings keep a registry's login."""
    return HUB_LOGIN_KEY if registry == HUB else registry


def auth_header(login: dict[str, str]) -> dict[str, str]:
    return {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(login).encode()).decode()}


def host_login(registry: str, through_sudo: bool) -> dict[str, str]:
    login = login_from(client_config(), registry)
    if not login and through_sudo:
        # Whoever needs sudo for Docker has also logged in with it.
        config = _json_output([*SUDO, "-H", "sh", "-c", 'cat "$HOME/.docker/config.json"'], "")
        login = login_from(config, registry)
    return login


def login_from(config: dict[str, Any], registry: str) -> dict[str, str]:
    key = login_key(registry)
    helper = (config.get("credHelpers") or {}).get(key) or config.get("credsStore")
    found = _json_output([f"docker-credential-{helper}", "get"], key) if helper else {}
    if found.get("Secret"):
        if found.get("Username") == "<token>":
            return {"identitytoken": found["Secret"]}
        return {"username": found.get("Username", ""), "password": found["Secret"]}
    for address, entry in (config.get("auths") or {}).items():
        if _normalized(address) == registry:
            if entry.get("identitytoken"):
                return {"identitytoken": entry["identitytoken"]}
            with suppress(KeyError, ValueError):
                username, password = base64.b64decode(entry["auth"]).decode().split(":", 1)
                return {"username": username, "password": password}
    return {}


def _normalized(address: str) -> str:
    host = address.rpartition("://")[2].partition("/")[0]
    return HUB if host in (f"index.{HUB}", f"registry-1.{HUB}") else host


def _json_output(command: list[str], text: str) -> dict[str, Any]:
    try:
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=HELPER_SECONDS)
        return dict(json.loads(done.stdout))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return {}
