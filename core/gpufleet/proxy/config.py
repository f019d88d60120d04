"""Caddy's configuration for a table. It names no replica, so a rollout leaves it as it is.

A request goes straight to its service's lane if Caddy can tell that it may, and otherwise by way of the gate.
No text of a caller's or a user's is ever put where Caddy would expand its placeholders.
"""

from __future__ import annotations

import re
from typing import Any, Callable, Collection, Dict, Mapping

from .admission import INFERENCE_PATHS, LOCAL_HOSTS, MODEL_BODY_BYTES, is_local
from .directory import REFRESH_SECONDS, pool_name
from .gate import GO_ON
from .messages import HEAD_BYTES
from .sockets import Places
from .table import ModelRoute, ProxyError, Service, Table
from .tokens import SHORTEST_TOKEN

Json = Dict[str, Any]

_SAFE = re.compile(r"[\w./-]*", re.ASCII)
_YEAR = "8760h"
_DROP_TOKEN = {"handler": "headers", "request": {"delete": ["Authorization"]}}
_KEEP_BODY = {"handler": "vars", "content": "{http.request.body}", "body": "kept"}
_RESTORE_BODY = {"handler": "request_body", "set": "{http.vars.content}"}
_SANDBOX = "sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads"
_OUR_COOKIE = r"[\s=]*(?:__\w+-)?gpufleet"
_NO_SERVER = '{"detail": "Only /proxy/ is served here. `gpufleet server` serves the rest."}\n'


def caddy_config(
    table: Table,
    places: Places,
    listeners: Mapping[str, str],
    tokens: Callable[[str], list[str]],
    uses_tcp: Collection[str],
) -> Json:
    """`tokens` gives those of a project that have been seen, and `uses_tcp` holds keys of services."""
    _check_names(table)
    lanes: Json = {}
    for service in table.services:
        lanes[f"lane {service.key}"] = _route(*_lane(service, places, service.key in uses_tcp))
        lanes[f"recover {service.key}"] = _route(_recovery(service, places))
    straight = [route for s in table.services for route in _straight(s, tokens(s.project), is_local(table))]
    server = {
        "routes": [*straight, *_fallback(table), *_by_the_gate(table, places)],
        "named_routes": lanes,
        "automatic_https": {"disable": True},
        "max_header_bytes": HEAD_BYTES,
        "read_header_timeout": "60s",
        "protocols": ["h1"],
        **({"logs": {}} if any(service.counted for service in table.services) else {}),
    }
    servers = {"http": {**server, "listen": [listeners[each] for each in (places.front, *table.listen)]}}
    if table.listen_tls:
        secure = {"tls_connection_policies": [{}], "protocols": ["h1", "h2"]}
        servers["https"] = {**server, **secure, "listen": [listeners[each] for each in table.listen_tls]}
    return {**bare_config(places), "apps": {**table.caddy_apps, "http": {"servers": servers}}}


def bare_config(places: Places) -> Json:
    """Nothing is saved, as the configuration holds tokens. Standard output gets a line for each counted request."""
    unwanted = ("request", "resp_headers", "bytes_read", "user_id", "duration", "size", "status")
    terse = {"format": "json", **dict.fromkeys(("message_key", "level_key", "time_key", "name_key"), "")}
    counting = {
        "include": ["http.log.access"],
        "writer": {"output": "stdout"},
        "encoder": {"format": "filter", "wrap": terse, "fields": {f: {"filter": "delete"} for f in unwanted}},
    }
    # These would quote requests.
    quiet = ["http.log", "http.handlers", "http.reverse_proxy"]
    return {
        "admin": {"listen": f"unix/{places.admin}", "config": {"persist": False}},
        "logging": {"logs": {"default": {"level": "ERROR", "exclude": quiet}, "counting": counting}},
    }


def _check_names(table: Table) -> None:
    places: list[Service | ModelRoute] = [*table.services, *table.model_routes]
    for text in [*(s.key for s in table.services), *(t for p in places for t in (p.host or "", p.prefix))]:
        if not _SAFE.fullmatch(text):
            raise ProxyError(f"{text!r} cannot be part of a URL. Use letters, digits, dots and dashes.")


def _route(*handlers: Json, when: Json | None = None, last: bool = False) -> Json:
    return {"match": [when] if when else [], "handle": list(handlers), "terminal": last}


def _variable_is(name: str, value: str) -> Json:
    return {"vars": {name: [value]}}


def _invoke(name: str) -> Json:
    return {"handler": "invoke", "name": name}


def _subroute(*routes: Json, on_error: Json | None = None) -> Json:
    errors = {"errors": {"routes": [_route(on_error)]}} if on_error else {}
    return {"handler": "subroute", "routes": list(routes), **errors}


def _at(place: Service | ModelRoute, rest: str = "/") -> Json:
    when: Json = {"path_regexp": {"pattern": f"^{re.escape(place.prefix)}{rest}"}}
    return {
        **when,
        **({"host": [place.host]} if place.host else {}),
        **({"protocol": "https"} if place.https else {}),
    }


def _enter(service: Service) -> list[Json]:
    strips = service.prefix and service.strip_prefix
    strip = [{"handler": "rewrite", "strip_path_prefix": service.prefix}] if strips else []
    return [*strip, _invoke(f"lane {service.key}")]


def _straight(service: Service, tokens: list[str], local: bool) -> list[Json]:
    if service.rate_limits:
        return []
    when = _at(service, f"{INFERENCE_PATHS}$" if service.routed else "/")
    doubts: list[Json] = [{"vars_regexp": {"{http.request.uri.path}": {"pattern": r"\.\.|//"}}}]
    doubts = doubts if service.routed else []
    routes = []
    if tokens:
        known = {**when, "header": {"Authorization": [f"Bearer {token}" for token in tokens]}, "not": doubts}
        routes.append(_route(_DROP_TOKEN, *_enter(service), when=known, last=True))
    if not service.auth:
        # The service's own key is passed on, but only the gate can tell a long one from a token of ours.
        long_key = {"header_regexp": {"Authorization": {"pattern": rf"\S{{{SHORTEST_TOKEN},}}"}}}
        named = {"header_regexp": {"Host": {"pattern": LOCAL_HOSTS}}} if local and not service.host else {}
        routes.append(_route(*_enter(service), when={**when, **named, "not": [*doubts, long_key]}, last=True))
    return routes


def _fallback(table: Table) -> list[Json]:
    if not table.fallback:
        return []
    server = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": f"unix/{table.fallback}"}],
        "transport": _transport(),
        "flush_interval": -1,
        "stream_close_delay": _YEAR,
    }
    json_type = {"Content-Type": ["application/json"]}
    absent = {"handler": "static_response", "status_code": 502, "headers": json_type, "body": _NO_SERVER}
    outside = {"not": [{"path_regexp": {"pattern": "^/proxy/"}}]}
    return [_route(_subroute(_route(server), on_error=absent), when=outside, last=True)]


def _by_the_gate(table: Table, places: Places) -> list[Json]:
    bounded = {"handler": "request_body", "max_size": MODEL_BODY_BYTES + 1}
    verdict = {"handler": "vars", "service": _said("Service"), "token": _said("Token"), "path": _said("Path")}
    by_model = [_KEEP_BODY, _RESTORE_BODY, _ask(places, "model", verdict), _RESTORE_BODY]
    by_model.append({"handler": "rewrite", "uri": "{http.vars.path}"})
    routes = [
        *(_route(bounded, when=_at(route)) for route in table.model_routes),
        _route(_ask(places, "admit", verdict)),
        _route(*by_model, when=_variable_is("service", "")),
        _route(_DROP_TOKEN, when=_variable_is("token", "drop")),
    ]
    for service in table.services:
        chosen = _variable_is("service", service.key)
        as_given = {**chosen, "not": [_variable_is("body", "kept")]}
        routes.append(_route(*_enter(service), when=as_given, last=True))
        routes.append(_route(_invoke(f"lane {service.key}"), when=chosen, last=True))
    # The gate knows of a service a moment before Caddy does.
    return [*routes, _route({"handler": "static_response", "status_code": 503})]


def _said(name: str) -> str:
    return f"{{http.reverse_proxy.header.Gpufleet-{name}}}"


def _ask(places: Places, step: str, *then: Json, **facts: str) -> Json:
    """Put a request to the gate. Any answer but GO_ON is the caller's."""
    facts.update(Step=step, Method="{http.request.orig_method}", Uri="{http.request.orig_uri}")
    facts.update(Client="{http.request.remote.host}", Scheme="{http.request.scheme}")
    return {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": f"unix/{places.gate}"}],
        "transport": _transport(),
        "load_balancing": {"try_duration": "5s", "try_interval": "20ms"},
        # Caddy leaves the body unread only if this changes the request into a GET.
        "rewrite": {"method": "POST" if step == "model" else "GET", "uri": "/.gpufleet-gate?"},
        "headers": {"request": {"set": {f"Gpufleet-{name}": [value] for name, value in facts.items()}}},
        "handle_response": [{"match": {"status_code": [GO_ON]}, "routes": [_route(*then)]}],
    }


def _transport(**more: Any) -> Json:
    return {
        "protocol": "http",
        "versions": ["1.1"],
        "compression": False,
        "network_proxy": {"from": "none"},
        # Uvicorn and llama.cpp close an idle connection after 5 s, and a request that crosses that is lost.
        "keep_alive": {"idle_timeout": "4s", "max_idle_conns_per_host": 1024},
        **more,
    }


def _lane(service: Service, places: Places, uses_tcp: bool) -> list[Json]:
    def source(network: str, dial_network: str) -> Json:
        return {
            "source": "srv",
            "name": pool_name(service.key, network),
            "refresh": f"{REFRESH_SECONDS}s",
            "resolver": _directory(places),
            "dial_network": dial_network,
        }

    sources = [source("unix", f"unix/{places.folder}"), *([source("tcp", "tcp4")] if uses_tcp else [])]
    pool = {
        **_to_replica(service, places),
        "dynamic_upstreams": {"source": "multi", "sources": sources},
        "health_checks": {"passive": {"fail_duration": "500ms"}},
    }
    # A body of under 10 MB is kept, so that it can be sent again.
    small = {"header_regexp": {"Content-Length": {"pattern": r"^[1-9]\d{0,6}$"}}}
    new = [_variable_is("body", "kept")]
    streamed = {"not": [*new, _variable_is("{http.request.header.Content-Length}", "0")]}
    has_body = [{"header": {name: ["*"]}, **streamed} for name in ("Content-Length", "Transfer-Encoding")]
    count = {"handler": "log_append", "key": "service", "value": "service", "early": True}
    return [
        {"handler": "vars", "service": service.key, "log_skip": not service.counted},
        *([count] if service.counted else []),
        _subroute(
            _route(_KEEP_BODY, _RESTORE_BODY, when={**small, "not": new}),
            {"match": has_body, "handle": [{"handler": "vars", "body": "streamed"}]},
            _route(pool),
            on_error=_invoke(f"recover {service.key}"),
        ),
    ]


def _recovery(service: Service, places: Places) -> Json:
    """The gate names another replica, when there is one, or else answers for the service."""
    chosen = {**_to_replica(service, places), "upstreams": [{"dial": "{http.vars.upstream}"}]}
    return _ask(
        places,
        "recover",
        {"handler": "vars", "upstream": _said("Upstream"), "attempt": _said("Attempt")},
        _subroute(
            _route(_RESTORE_BODY, when=_variable_is("body", "kept")),
            _route(chosen),
            on_error=_invoke(f"recover {service.key}"),
        ),
        Service=service.key,
        Error="{http.error.message}",
        Failed="{http.reverse_proxy.upstream.hostport}",
        Attempt="{http.vars.attempt}",
        Body="{http.vars.body}",
    )


def _directory(places: Places) -> Json:
    return {"addresses": [f"unix/{places.directory}"]}


def _to_replica(service: Service, places: Places) -> Json:
    # A service may share its origin with the dashboard, whose cookies and paths are not its own.
    ours = {"search_regexp": rf"(?i)(?:^|;){_OUR_COOKIE}[^;]*", "replace": ""}
    request = {
        "set": {"X-Real-Ip": ["{http.request.remote.host}"]},
        "replace": {"Cookie": [ours, {"search_regexp": r"^;\s*", "replace": ""}]},
    }
    response: Json = {"delete": ["Service-Worker-Allowed"]} if service.prefix else {}
    if service.sandboxed:
        # A browser obeys each policy that it is sent, so the service's own cannot loosen this one.
        response["add"] = {"Content-Security-Policy": [_SANDBOX]}
        response["replace"] = {"Set-Cookie": [{"search_regexp": rf"(?i)^{_OUR_COOKIE}.*", "replace": ""}]}
    if service.cors:
        response["set"] = {"Access-Control-Allow-Origin": ["*"]}
    timeout = f"{service.read_timeout_seconds}s"
    return {
        "handler": "reverse_proxy",
        "transport": _transport(response_header_timeout=timeout, resolver=_directory(places)),
        # Only a failure to connect is tried again here. The gate judges the others.
        "load_balancing": {
            "selection_policy": {"policy": "least_conn"},
            "retries": 3,
            "retry_match": [{"method": ["NONE"]}],
        },
        "headers": {"request": request, "response": response},
        # For answers of a known length. Streams are passed on at once.
        "flush_interval": "10ms",
        "stream_close_delay": _YEAR,
    }
