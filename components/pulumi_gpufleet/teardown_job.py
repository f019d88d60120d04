import os
import shlex
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from pulumi import Input, Output, ResourceOptions, get_project, get_stack

from gpufleet.errors import GpufleetError
from gpufleet.planning.kubernetes.cron import HOME as CRON_HOME
from gpufleet.spec.values import parse_duration
from gpufleet.store.project import Store
from gpufleet_providers.steps.briefing import Briefing, Identity, renting_backends
from pulumi_gpufleet.component import Component
from pulumi_gpufleet.kubernetes_cron import declare_cron_job
from pulumi_gpufleet.scope import plain_errors

if TYPE_CHECKING:
    from pulumi_command.remote import ConnectionArgs, ConnectionArgsDict

TOKEN = "gpufleet:index:TeardownJob"

_THIS_GPUFLEET = shlex.join([sys.executable, "-P", "-m", "gpufleet_cli"])
_UNBORN = Identity(project_id="preview", ssh_key="", backends=[])
_MISSING = (
    "`{command}` does not start gpufleet on this host. Install gpufleet there from a checkout or a wheel, "
    "and give the TeardownJob the `command` that starts it."
)


class TeardownJob(Component):
    """A timer that deletes the project's idle machines, here or on the always-on host of `connection`.

    `command` is the shell text that starts gpufleet there, and `home` the folder that the job gets there.
    `env` gives it its own values for the variables that config.yml names, instead of this shell's.
    With `scheduler="kubernetes"` it is a CronJob in the cluster `context`, whose `image` has gpufleet and ssh.
    """

    def __init__(
        self,
        name: str,
        opts: ResourceOptions | None = None,
        *,
        every: str | int = "1m",
        scheduler: Literal["systemd", "launchd", "cron", "kubernetes"] | None = None,
        connection: "ConnectionArgs | ConnectionArgsDict | None" = None,
        command: str | None = None,
        home: str | None = None,
        env: Mapping[str, Input[str]] | None = None,
        image: str | None = None,
        context: str | None = None,
    ) -> None:
        super().__init__(TOKEN, name, opts, kind="teardown job")
        with plain_errors():
            store = self._scope.context.store
            self._store, self._env = store, env or {}
            self._job = f"{get_project()}/{get_stack()}/{name}"
            self._selection = [f"--project={store.project}", f"--job={self._job}"]
            install = ["install", f"--every={parse_duration(every)}s"]
            install += [f"--scheduler={scheduler}"] if scheduler else []
            if scheduler == "kubernetes":
                if connection or home or not image:
                    raise GpufleetError(
                        "A CronJob needs an `image` with gpufleet, and no `connection` or `home`."
                    )
                self.home = CRON_HOME
                self._in_cluster(image, command or "gpufleet", parse_duration(every), context)
            elif image or context:
                raise GpufleetError('`image` and `context` are for `scheduler="kubernetes"`.')
            elif connection is not None:
                identity = self._identity()
                self.home = home or f"~/.gpufleet-jobs/{store.project}-{identity.project_id}"
                self._on_host(install, connection, command or "gpufleet", identity)
            elif home:
                raise GpufleetError(
                    "`home` is for a job with a `connection`. Here, it uses the project's own."
                )
            else:
                self.home = str(store.home.path)
                self._here("timer", command or _THIS_GPUFLEET, install, self._briefing(None))
        self.register_outputs({"home": self.home})

    def _identity(self) -> Identity:
        # A preview changes nothing, so it does not give a new project its keys.
        unborn = self._scope.preview and not self._store.keys.has_id
        return _UNBORN if unborn else Identity.of(self._store)

    def _require_backends(self, identity: Identity) -> None:
        if not identity.backends and identity is not _UNBORN:
            raise GpufleetError(
                f"There is nothing to guard. Add a backend to {self._store.home.config_file}."
            )

    def _in_cluster(self, image: str, command: str, every_seconds: int, context: str | None) -> None:
        self._require_backends(identity := self._identity())
        declare_cron_job(
            self, self._store, self._job, identity.project_id, self._briefing(identity),
            image=image, command=command, every_seconds=every_seconds, context=context,
        )  # fmt: skip

    def _here(self, child: str, start: str, create: Input[list[str]], stdin: Input[str]) -> None:
        _pulumi_command().local.Command(
            f"{self.name}-{child}",
            create=Output.from_input(create).apply(lambda words: self._script(start, words)),
            delete=self._script(start, ["uninstall"]),
            environment=self._store.home.environment,
            stdin=stdin,
            add_previous_output_in_env=False,
            triggers=[str(self._store.home.path), self._store.project],
            opts=self._child_options(),
        )

    def _on_host(self, install: list[str], connection: Any, start: str, identity: Identity) -> None:
        host = _field(connection, "host")
        if not _field(connection, "host_key"):
            raise GpufleetError(
                f"TeardownJob {self.name} sends cloud credentials, so its `connection` needs `host_key`: "
                "the text of /etc/ssh/ssh_host_ecdsa_key.pub on that host."
            )
        self._require_backends(identity)
        # SSH servers refuse variables, leave ~/.local/bin off PATH, and may have a shell that is not POSIX.
        setup = f'export GPUFLEET_HOME={shlex.quote(self.home)} PATH="$PATH:$HOME/.local/bin"; '
        create, delete = (
            shlex.join(["sh", "-c", setup + self._script(start, words)]) for words in (install, ["uninstall"])
        )
        timer = _pulumi_command().remote.Command(
            f"{self.name}-timer",
            connection=connection,
            create=create,
            delete=delete,
            stdin=self._briefing(identity),
            add_previous_output_in_env=False,
            triggers=[host, _field(connection, "port") or 22, _field(connection, "user") or "", self.home],
            opts=self._child_options(),
        )
        # It takes the timer's output, so plans count on the timer only between its proof and its removal.
        counting = Output.from_input(host).apply(lambda address: ["count-on", f"--host={address}"])
        self._here("proof", _THIS_GPUFLEET, counting, timer.stdout)

    def _script(self, start: str, words: list[str]) -> str:
        complaint = shlex.quote(_MISSING.format(command=start))
        return (
            f"{start} --version </dev/null >/dev/null || {{ echo {complaint} >&2; exit 127; }}; "
            f"{start} {shlex.join(['teardown', *words, *self._selection])}"
        )

    def _briefing(self, identity: Identity | None) -> Output[str]:
        named = {name for backend in renting_backends(self._store) for name in backend.variables()}
        if unused := set(self._env) - named:
            raise GpufleetError(f"`env` sets {min(unused)}, which no backend in config.yml names.")
        from_shell = _from_shell(self._store, named - set(self._env))
        return Output.secret(
            Output.from_input(dict(self._env)).apply(
                lambda own: Briefing(variables=from_shell | own, identity=identity).model_dump_json()
            )
        )

    def _child_options(self) -> ResourceOptions:
        # A timer that moves must leave its old place, and do so first, as the two may share a name.
        return ResourceOptions(parent=self, replace_on_changes=["triggers"], delete_before_replace=True)


def _from_shell(store: Store, names: set[str]) -> dict[str, str]:
    if missing := [name for name in sorted(names) if not os.environ.get(name)]:
        raise GpufleetError(
            f"{store.home.config_file} names the variable {missing[0]}, which is not set. "
            "Export it, or give it to the TeardownJob in `env`."
        )
    return {name: os.environ[name] for name in sorted(names)}


def _field(connection: Any, name: str) -> Any:
    return connection.get(name) if isinstance(connection, Mapping) else getattr(connection, name, None)


def _pulumi_command() -> ModuleType:
    try:
        import pulumi_command
    except ImportError:
        raise GpufleetError(
            "TeardownJob needs gpufleet's `command` extra: run `pip install 'pulumi-command>=1,<2'`. "
            "`gpufleet teardown install` sets up a timer on this machine without it."
        ) from None
    return pulumi_command
