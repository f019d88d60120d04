"""The commands that connect standard streams to the SSH server inside a job. Nothing is run here."""

import re

from gpufleet.agent.access.door import ENTRANCE, FOLDER, UNATTENDED
from gpufleet.agent.wire import JOB_ID, OWN_SESSION
from gpufleet.hosts.errors import HostError

# The login shell may be fish or csh, so this has no single quote, `!` or `\`.
FIRST_THAT_EXISTS = (
    'for file do [ -f "$file" ] && exec /bin/sh "$file"; done; '
    "echo gpufleet: The job has ended, or has not been opened to SSH. >&2; exit 1"
)


def local_entrance(folder: str, job_id: str) -> list[str]:
    return ["/bin/sh", "-c", FIRST_THAT_EXISTS, OWN_SESSION, f"{folder}/{_inside_agent_folder(job_id)}"]


def remote_entrance(job_id: str) -> str:
    """A shared home has a folder for each machine, but a job's id is in only one of them."""
    pattern = f"~/.gpufleet-agent/*/{_inside_agent_folder(job_id)}"
    return f"exec sh -c 'set -- {pattern}; {FIRST_THAT_EXISTS}' {OWN_SESSION}"


def unattended(entrance: list[str]) -> list[str]:
    """Return the same command for a connection that nobody is at, and that so keeps no job from being inactive."""
    return [
        word.replace(FIRST_THAT_EXISTS, f"export {UNATTENDED}=1; {FIRST_THAT_EXISTS}") for word in entrance
    ]


def _inside_agent_folder(job_id: str) -> str:
    if not re.fullmatch(JOB_ID, job_id):
        raise HostError(f"{job_id!r} is not a job id. Use letters, digits, dots and dashes.")
    return f"jobs/{job_id}/{FOLDER}/{ENTRANCE}"
