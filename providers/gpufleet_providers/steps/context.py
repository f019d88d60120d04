import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError
from gpufleet.records.instance import InstanceRecord
from gpufleet.store.files import private_folder, write_file
from gpufleet.store.locks import PATIENCE_SECONDS
from gpufleet.store.project import Store

if TYPE_CHECKING:
    from gpufleet.hosts.client import Agent


class Cancelled(GpufleetError):
    pass


def ignore(_text: str) -> None:
    pass


@dataclass(frozen=True)
class Context:
    """The project that a step acts on, and its line to whoever is waiting."""

    store: Store
    say: Callable[[str], None] = ignore
    cancelled: Callable[[], bool] = bool
    uninterrupted: Callable[[], AbstractContextManager[None]] = nullcontext
    """Surrounds the few calls that a process should finish even if it has been orphaned."""

    def tell(self, instance: InstanceRecord, text: str) -> None:
        """Say something about an instance, and add it to the story of the runs that wait for it."""
        self.say(f"{instance.name}: {text}")
        for job in instance.expected:
            # No story is worth breaking off a rental for.
            with suppress(GpufleetError, OSError):
                self.store.runs.note(job.run_id, f"{instance.name}: {text}")

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not self.cancelled():
            self.store.locks.check()
            left = end - time.monotonic()
            if left <= 0:
                return
            time.sleep(min(left, 0.1))
        raise Cancelled("Interrupted.")

    def hold(self, lock: str, *, wait: bool = True) -> AbstractContextManager[None]:
        """Hold a lock. A wait for it names the holder, and ends on Ctrl-C."""
        seconds = PATIENCE_SECONDS if wait else 0
        return self.store.locks.hold(lock, wait_seconds=seconds, say=self.say, check=lambda: self.pause(0))

    @contextmanager
    def working_on(self, instance: InstanceRecord, *, wait: bool = True) -> Iterator[InstanceRecord]:
        """Be the only one to rent, boot or delete an instance. Yields its record as it is now."""
        with self.hold(instance_lock(instance), wait=wait):
            yield self.store.instances.latest(instance)

    @property
    def local_agent_folder(self) -> Path:
        return self.store.home.path / "agent"

    def agent(self, instance: InstanceRecord) -> "Agent":
        from gpufleet.hosts.client import Agent, local_agent, ssh_agent
        from gpufleet.hosts.elsewhere import NoTransport, with_own_keys

        self.store.locks.check()
        if instance.home:
            return Agent(NoTransport(_only_for_its_owner(instance)))
        if namespace := instance.kubernetes:
            from gpufleet_providers.kubernetes.agent import KubernetesAgent

            return KubernetesAgent(self, namespace)
        if instance.target is None:
            assert instance.rental is None
            private_folder(self.store.home.path)
            return local_agent(self.local_agent_folder)
        known_hosts = self.store.known_hosts_file(instance.id)
        private_folder(known_hosts.parent)
        if instance.host_keys and not known_hosts.exists():
            write_file(known_hosts, instance.host_keys.encode(), replace=False)
        target = instance.target
        if instance.rental:
            target = target.model_copy(update={"identity_file": str(self.store.keys.ssh_key_file)})
        elif self.store.bucket:
            target = with_own_keys(target)
        return ssh_agent(target, known_hosts)


def _only_for_its_owner(instance: InstanceRecord) -> str:
    if instance.target:
        return f"Only the member who added {instance.name} can reach it, as its fleet names no `user`."
    return "It is a teammate's own machine, which only their gpufleet can reach."


def instance_lock(instance: InstanceRecord) -> str:
    return f"instance {instance.name} {instance.id[:8]}"
