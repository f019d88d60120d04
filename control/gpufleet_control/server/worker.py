"""`python -m gpufleet_control.server.worker HOME SOCKET` forks a process for each call.

A call then behaves just as a command does: Ctrl-C is a signal, Pulumi has a main thread and gives its memory
back, and no call can stall another. Forking a process that has imported everything makes that cheap.
"""

import json
import os
import shutil
import signal
import socket
import socketserver
import sys
import threading
from contextlib import suppress
from typing import Any

from gpufleet.records.base import Record
from gpufleet.spec.model import Spec
from gpufleet.spec.settings import Settings
from gpufleet.store.project import Home, Store
from gpufleet_control.api import require
from gpufleet_control.project import Project
from gpufleet_control.remote.operations import operations
from gpufleet_control.remote.wire import TUNNEL
from gpufleet_control.server.dispatch import dispatch, errors_sent, run_by_id
from gpufleet_providers.steps.context import Context


class _Call(socketserver.StreamRequestHandler):
    server: "_Forker"

    def handle(self) -> None:
        self.server.socket.close()
        self._sending, self._left = threading.Lock(), threading.Event()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(KeyboardInterrupt, OSError), errors_sent(self._send):
            head = json.loads(self.rfile.readline())
            body = self.rfile.read(head["size"])
            store = Store(self.server.home, head["project"])
            store.user, store.role = head["user"], head["role"]
            context = Context(store, self._say, self._left.is_set)
            if head["path"] == TUNNEL:
                self._become_tunnel(context, **json.loads(body))
            threading.Thread(target=self._interrupt_when_left, daemon=True).start()
            dispatch(context, operations()[head["path"]], body, self._send)

    def finish(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def _become_tunnel(self, context: Context, run_id: str, rank: int) -> None:
        require(context, "member", "Entering a job")
        command = Project.of(context).doors.entrance(run_by_id(context.store, run_id), rank)
        self._send({"result": None})
        for descriptor in (0, 1):
            os.dup2(self.connection.fileno(), descriptor)
        os.execvpe(command[0], command, {**os.environ, "SHELL": "/bin/sh"})

    def _interrupt_when_left(self) -> None:
        with suppress(OSError):
            self.connection.recv(1)
        self._left.set()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _say(self, text: str) -> None:
        with suppress(OSError):
            self._send({"say": text})

    def _send(self, frame: dict[str, Any]) -> None:
        if "result" in frame or "error" in frame:
            self.finish()  # The server hangs up on the last frame, which is then no interruption.
        with self._sending:
            self.connection.sendall(json.dumps(frame).encode() + b"\n")


class _Forker(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children = sys.maxsize  # The server counts them.
    request_queue_size = socket.SOMAXCONN

    def __init__(self, home: Home, path: str) -> None:
        super().__init__(path, _Call)
        self.home, self._path, self._parent = home, path, os.getppid()

    def service_actions(self) -> None:
        super().service_actions()
        if os.getppid() != self._parent:
            # The server was killed, and so has left its folder behind.
            shutil.rmtree(os.path.dirname(self._path), ignore_errors=True)
            sys.exit()


def _warm_up() -> None:
    """Import `Project`'s parts and build the validators once, rather than in every call."""
    operations()
    kinds: list[type[Record] | type[Spec] | type[Settings]] = [Record, Spec, Settings]
    for kind in kinds:
        kinds += kind.__subclasses__()
        kind.model_rebuild()


if __name__ == "__main__":
    forker = _Forker(Home(sys.argv[1] or None), sys.argv[2])
    with suppress(OSError):
        print("listening", flush=True)
    os.dup2(2, 1)
    _warm_up()
    forker.serve_forever()
