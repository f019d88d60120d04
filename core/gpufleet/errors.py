"""The root of every error that is shown to users."""

import errno


class GpufleetError(Exception):
    """A problem the user can fix. The CLI prints it without a traceback."""


def is_full(error: OSError) -> bool:
    """Whether a disk, or the user's quota on it, has no room left."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
