"""Calls to one namespace of one cluster. kubectl makes them, so every kind of login in a kubeconfig works."""

import json
import re
import subprocess
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import IO
from urllib.parse import urlencode

from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import HostError, LoginRejected, Unreachable
from gpufleet.planning.kubernetes.objects import CONTAINER, Object
from gpufleet.records.kubernetes import Namespace
from gpufleet.store.project import Store
from gpufleet.tools import Program, conda_forge, find
from gpufleet_providers.kubernetes.kubeconfig import read_kubeconfig

KUBECTL = Program(
    command="kubectl",
    title="kubectl",
    minimum_version="1.29",
    companions=(),
    installers=(conda_forge("kubernetes-client >=1.30,<2"),),
    version_arguments=("version", "--client"),
)
TIMEOUT_SECONDS = 30.0

_GROUPS = {
    "jobs": "/apis/batch/v1",
    "deployments": "/apis/apps/v1",
    "storageclasses": "/apis/storage.k8s.io/v1",
}
# Only the API names what is missing or invalid. A 404 of a proxy before it, or a login plugin's words, are silence.
_REFUSAL = re.compile(
    r'Error from server \((NotFound)\).*" not found|'
    r"Error from server \((?:Forbidden|BadRequest|Invalid|AlreadyExists|Conflict)\)|"
    r'^The \S+ "[^"]*" is invalid'
)


class Denied(HostError):
    """The cluster said no, and changed nothing."""


class NotFound(Denied):
    pass


class CommandFailed(HostError):
    """A command in a pod failed. The message is its last word."""


class Kubectl:
    """Making one calls nothing. Any call raises Unreachable when it gets no answer."""

    def __init__(self, store: Store, namespace: Namespace) -> None:
        self._store = store
        self.namespace = namespace

    def command(self, *arguments: str) -> list[str]:
        return [*self._start, *arguments]

    def in_pod(self, pod: str, words: Sequence[str], *, terminal: bool = False) -> list[str]:
        flags = ["--stdin", *(["--tty"] if terminal else []), "--quiet", f"--container={CONTAINER}"]
        return self.command("exec", *flags, pod, "--", *words)

    def path(self, kind: str, name: str = "", *, everywhere: bool = False, **query: object) -> str:
        scope = [] if everywhere else ["namespaces", self.namespace.name]
        parts = [_GROUPS.get(kind, "/api/v1"), *scope, kind, name]
        return "/".join(filter(None, parts)) + (f"?{urlencode(query)}" if query else "")

    def get(self, path: str, timeout: float = TIMEOUT_SECONDS) -> Object:
        return dict(json.loads(self.run("get", "--raw", path, timeout=timeout)))

    def items(self, kind: str, timeout: float = TIMEOUT_SECONDS, **query: str) -> list[Object]:
        return list(self.get(self.path(kind, "", everywhere=False, **query), timeout)["items"])

    def patch(self, kind: str, name: str, changes: Object) -> None:
        self.run("patch", kind, name, "--type=merge", f"--patch={json.dumps(changes)}")

    def run(self, *arguments: str, stdin: bytes = b"", timeout: float = TIMEOUT_SECONDS) -> bytes:
        try:
            done = subprocess.run(self.command(*arguments), input=stdin, capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise Unreachable(
                f"The cluster {self.namespace.context} did not answer in {timeout:g} s."
            ) from None
        if done.returncode:
            raise self._failure(done.stderr)
        return done.stdout

    @contextmanager
    def reading(self, command: Sequence[str], supply: Iterable[bytes] = ()) -> Iterator[IO[bytes]]:
        """Give a command all its input, then yield its output, which must be read to its end."""
        with tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
            assert process.stdin and process.stdout  # noqa: PT018
            try:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.writelines(supply)
                yield process.stdout
                if process.wait():
                    errors.seek(0)
                    raise self._failure(errors.read())
            finally:
                process.kill()
                process.wait()
                process.stdout.close()

    def first_line(self, command: Sequence[str]) -> bytes:
        with closing(self._lines(command)) as lines:
            return next(lines, b"")

    def _lines(self, command: Sequence[str]) -> Generator[bytes, None, None]:
        with self.reading(command) as output:
            yield from iter(output.readline, b"")

    def script(self, pod: str, text: str, *arguments: str, supply: Iterable[bytes] = ()) -> str:
        """Run shell text in a pod, and return what it printed. Secrets belong in `supply`, its input."""
        with self.reading(self.in_pod(pod, ["/bin/sh", "-c", text, "sh", *arguments]), supply) as output:
            return output.read().decode(errors="replace")

    @cached_property
    def _start(self) -> list[str]:
        context = self.namespace.context
        try:
            kubeconfig, kubectl = read_kubeconfig(self._store), find(KUBECTL)
        except GpufleetError as error:
            raise LoginRejected(str(error)) from None
        if context not in kubeconfig.servers:
            raise LoginRejected(f"{kubeconfig.file} no longer has the context {context}. Restore it.")
        return [
            str(kubectl.path),
            f"--kubeconfig={kubeconfig.file}",
            f"--context={context}",
            f"--namespace={self.namespace.name}",
            f"--cache-dir={self._store.folder / 'kubectl'}",
        ]

    def _failure(self, errors: bytes) -> HostError:
        lines = [line.strip() for line in errors.decode(errors="replace").splitlines() if line.strip()] or [
            "?"
        ]
        if lines[-1].startswith("command terminated with exit code"):
            return CommandFailed(lines[-2:][0])
        refusal = next(filter(None, map(_REFUSAL.search, lines)), None)
        said = (refusal.string if refusal else lines[-1]).removeprefix("error: ").rstrip(".")[:1000]
        text = f"The cluster {self.namespace.context}: {said}."
        if refusal:
            return NotFound(text) if refusal[1] == "NotFound" else Denied(text)
        if re.search("logged in|Unauthorized|getting credentials|x509", said):
            return LoginRejected(f"{text} Check the kubeconfig.")
        return Unreachable(text)
