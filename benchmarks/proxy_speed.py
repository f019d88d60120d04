"""The proxy beside a hand-configured Caddy and SSH tunnel, in alternating rounds. Needs root and `wrk`.

python -m benchmarks.proxy_speed --rounds 5 --seconds 5
"""

import argparse
import asyncio
import http.client
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from gpufleet.agent.protocol import Serving
from gpufleet.hosts.target import SshTarget
from gpufleet.spec.traffic import ServedModel
from gpufleet.tools import CADDY, find
from tests.fakes import model_server
from tests.lab.lab import Lab
from tests.proxy.site import Site
from tests.user import eventually

FAST_PORT, STREAMING_PORT, BY_HAND_PORT, TUNNEL_PORT = 8000, 8001, 4000, 4001
CONNECTIONS = 16
BODY = json.dumps({"model": "fast", "messages": [{"role": "user", "content": "x" * 1000}]})
TARGETS = {"get_ratio": 0.9, "post_ratio": 0.9, "added_first_byte_ms": 2.0}
UPSTREAM = f'{{\n admin off\n}}\n:{FAST_PORT} {{\n respond "hello!"\n}}\n'
BY_HAND = f"""{{
 admin off
}}
:{BY_HAND_PORT} {{
 @allowed header Authorization "Bearer {{$TOKEN}}"
 handle @allowed {{
  reverse_proxy 127.0.0.1:{TUNNEL_PORT}
 }}
 respond 403
}}
"""


@dataclass(frozen=True)
class Way:
    host: str
    port: int
    path: str
    token: str

    def requests_per_second(self, seconds: int, script: Path | None = None) -> float:
        options = [
            f"-d{seconds}",
            f"-c{CONNECTIONS}",
            "-t1",
            "--timeout=30",
            *(["-s", script] if script else []),
        ]
        url, header = f"http://{self.host}:{self.port}{self.path}", f"Authorization: Bearer {self.token}"
        said = subprocess.run(["wrk", *options, "-H", header, url], capture_output=True, text=True).stdout
        if "Non-2xx" in said or "Socket errors" in said:
            sys.exit(f"Requests to {url} failed:\n{said}")
        return float(re.search(r"Requests/sec:\s*([\d.]+)", said)[1])

    def first_byte_ms(self, requests: int = 200) -> float:
        """Return the median, on one connection with a pause between requests."""
        times = []
        with closing(http.client.HTTPConnection(self.host, self.port)) as connection:
            for _ in range(requests):
                began = time.perf_counter()
                connection.request(
                    "POST", self.path, BODY.encode(), {"Authorization": f"Bearer {self.token}"}
                )
                response = connection.getresponse()
                times.append(1000 * (time.perf_counter() - began))
                if (response.status, response.read()) != (200, b"hello!"):
                    raise OSError(f"{self.path} gave {response.status}")
                time.sleep(0.002)
        return statistics.median(times)

    def answers(self) -> bool:
        with suppress(OSError):
            return bool(self.first_byte_ms(1))
        return False


async def stream_outcomes(way: Way, count: int) -> Counter:
    """Open them all at once, and let none end until every one has had its first event."""

    async def call(last: str):
        reader, writer = await asyncio.open_connection(way.host, way.port)
        head = f"POST {way.path}{last} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {way.token}\r\n"
        writer.write(f"{head}Connection: close\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY}".encode())
        return reader, writer

    async def one(begun: asyncio.Event) -> str:
        try:
            reader, writer = await call("stream")
            with closing(writer):
                await asyncio.wait_for(reader.readuntil(b"data: "), 120)
                begun.set()
                return "whole" if b"[DONE]" in await reader.read() else "cut"
        except asyncio.IncompleteReadError as error:
            return error.partial.partition(b"\r\n")[0].decode() or "closed with no answer"
        except OSError as error:
            return type(error).__name__
        finally:
            begun.set()

    begun = [asyncio.Event() for _ in range(count)]
    streams = asyncio.gather(*map(one, begun))
    await asyncio.gather(*(each.wait() for each in begun))
    with closing((await call("release"))[1]):
        return Counter(await streams)


def start_upstreams(lab: Lab, caddy: Path):
    host = lab.start_host(gpus=0, docker=False, shown=[caddy.parent])
    (host.folder / "Caddyfile").write_text(UPSTREAM)
    shutil.copy(model_server.__file__, host.folder / "server.py")
    for command in (f"{caddy} run --config /lab/Caddyfile", f"python3 /lab/server.py {STREAMING_PORT} slow"):
        host.run(f"HOME=/tmp setsid {command} >/dev/null 2>&1 </dev/null &")
    return host


def start_by_hand(stack: ExitStack, host, caddy: Path, folder: Path, token: str) -> None:
    (folder / "Caddyfile").write_text(BY_HAND)
    tunnel = ["ssh", "-N", "-L", f"{TUNNEL_PORT}:127.0.0.1:{FAST_PORT}", *host.ssh_command[1:]]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TOKEN": token}
    for command in (tunnel, [caddy, "run", "--config", folder / "Caddyfile"]):
        process = stack.enter_context(subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL))
        stack.callback(process.kill)


def start_proxy(site: Site, host) -> None:
    target = SshTarget(hostname=host.address, user="root", identity_file=str(host.identity_file), rented=True)
    for name, port in (("fast", FAST_PORT), ("slow", STREAMING_PORT)):
        service = site.service(name, model=ServedModel.model_validate(name))
        site.record(service, Serving(endpoint=f"127.0.0.1:{port}"), target)
    site.publish()


def compare(
    ways: dict[str, Way], rounds: int, seconds: int, post: Path, only_rates=False
) -> dict[str, float]:
    measures = {
        "get": lambda way: way.requests_per_second(seconds),
        "post": lambda way: way.requests_per_second(seconds, post),
        "first_byte_ms": Way.first_byte_ms,
    }
    names = {
        "get": ["by_hand", "proxy"],
        "post": ["by_hand", "proxy", "by_model"],
        "first_byte_ms": list(ways),
    }
    if only_rates:
        names = dict.fromkeys(("get", "post"), names["get"])
    samples: dict[str, list[float]] = {}
    for number in range(rounds):
        for kind, chosen in names.items():
            found = {name: measures[kind](ways[name]) for name in chosen[:: -1 if number % 2 else 1]}
            row = {f"{kind}_{name}": value for name, value in found.items()}
            if kind == "first_byte_ms":
                row["added_first_byte_ms"] = found["proxy"] - found["upstream"]
            else:
                row[f"{kind}_ratio"] = found["proxy"] / found["by_hand"]
            for name, value in row.items():
                samples.setdefault(name, []).append(value)
    return {name: round(statistics.median(values), 2) for name, values in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--streams", type=int, default=1000)
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This needs `wrk`, which is a Debian package.")
    caddy = find(CADDY).path.resolve()  # A lab has no way out.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as scratch, Lab() as lab, lab.entered(), ExitStack() as stack:
        folder, host = Path(scratch), start_upstreams(lab, caddy)
        site = stack.enter_context(closing(Site(folder / "home")))
        token = site.store.tokens.own()
        start_proxy(site, host)
        start_by_hand(stack, host, caddy, folder, token)
        port = site.folder.own().port
        ways = {
            "upstream": Way(host.address, FAST_PORT, "/", token),
            "by_hand": Way("127.0.0.1", BY_HAND_PORT, "/", token),
            "proxy": Way("127.0.0.1", port, "/proxy/services/main/fast/", token),
            "by_model": Way("127.0.0.1", port, "/proxy/models/main/chat/completions", token),
        }
        eventually(lambda: all(way.answers() for way in ways.values()))
        (folder / "post.lua").write_text(f'wrk.method = "POST"\nwrk.body = [[{BODY}]]\n')
        figures = compare(ways, options.rounds, options.seconds, folder / "post.lua")
        site.let_scale(next(each for each in site.store.services.all() if each.name == "fast"))
        site.publish()
        counted = compare(ways, options.rounds, options.seconds, folder / "post.lua", only_rates=True)
        figures |= {f"scaling_{name}": counted[name] for name in ("get_ratio", "post_ratio")}
        slow = Way("127.0.0.1", port, "/proxy/services/main/slow/", token)
        streams = asyncio.run(stream_outcomes(slow, options.streams))
    print(json.dumps({**figures, "streams": streams, "load_average": round(os.getloadavg()[0], 1)}, indent=1))
    met = [figures[n] <= t if n.endswith("_ms") else figures[n] >= t for n, t in TARGETS.items()]
    sys.exit(not all(met) or streams["whole"] != options.streams)


if __name__ == "__main__":
    main()
