"""Running a command at intervals, with whichever scheduler the machine has."""

import contextlib
from collections.abc import Iterator
from typing import Literal, Protocol

from gpufleet.errors import GpufleetError
from gpufleet_control.timers import cron, launchd, systemd
from gpufleet_control.timers.timer import Account, Timer, check_name

__all__ = [
    "Account",
    "Scheduler",
    "Timer",
    "detect_scheduler",
    "install",
    "is_installed",
    "obstacle",
    "render",
    "uninstall",
]

Scheduler = Literal["systemd", "launchd", "cron"]


class _SchedulerModule(Protocol):
    def render(self, timer: Timer) -> dict[str, str]: ...
    def is_running(self, account: Account) -> bool: ...
    def install(self, timer: Timer, account: Account) -> list[str]: ...
    def uninstall(self, name: str, account: Account) -> None: ...
    def is_installed(self, name: str, account: Account) -> bool: ...


# In order of preference.
_SCHEDULERS: dict[Scheduler, _SchedulerModule] = {"systemd": systemd, "launchd": launchd, "cron": cron}


def detect_scheduler(account: Account | None = None) -> Scheduler:
    """Return a scheduler that is running, not merely installed."""
    for scheduler, module in _SCHEDULERS.items():
        if module.is_running(account or Account.current()):
            return scheduler
    raise GpufleetError(
        "Neither systemd, launchd nor cron is running for this user, so a timer would never fire. "
        "Start cron (sudo service cron start), or on WSL set systemd=true under [boot] in /etc/wsl.conf."
    )


def render(timer: Timer, scheduler: Scheduler) -> dict[str, str]:
    """Return the text of each file by its name. For cron that is one line, under `crontab`."""
    return _SCHEDULERS[scheduler].render(timer)


def install(timer: Timer, scheduler: Scheduler, account: Account | None = None) -> list[str]:
    """Start the timer, in place of any of the same name. Return what the user should know about it."""
    with _file_errors(f"install the timer {timer.name}"):
        timer.log_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not timer.log_file.exists():
            timer.log_file.touch(mode=0o600)
        return _SCHEDULERS[scheduler].install(timer, account or Account.current())


def uninstall(name: str, scheduler: Scheduler, account: Account | None = None) -> None:
    """Remove the timer, but not its log. One that is already gone is a success."""
    check_name(name)
    with _file_errors(f"remove the timer {name}"):
        _SCHEDULERS[scheduler].uninstall(name, account or Account.current())


def is_installed(name: str, scheduler: Scheduler, account: Account | None = None) -> bool:
    """Return whether the scheduler has the timer, and has it switched on."""
    check_name(name)
    return _SCHEDULERS[scheduler].is_installed(name, account or Account.current())


def obstacle(name: str, scheduler: Scheduler) -> str | None:
    """Say why the scheduler will not fire the timer."""
    if not is_installed(name, scheduler):
        return f"It has been removed from {scheduler}, or switched off there."
    if not _SCHEDULERS[scheduler].is_running(Account.current()):
        return f"It cannot fire, as {scheduler} is not running."
    return None


@contextlib.contextmanager
def _file_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GpufleetError(f"Could not {action}: {error}. Make that path writable and try again.") from error
