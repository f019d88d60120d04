"""`python -m gpufleet.conda_installer SPEC... PREFIX` unpacks packages of conda-forge there.

It is a process of its own, so that it can be given a time limit and py-rattler stays out of the caller.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gpufleet.tools import PLATFORM_VARIABLE


async def _install_packages(specs: list[str], prefix: Path) -> None:
    import rattler

    # The caches go with the scratch folder. They would never be read again.
    gateway = rattler.Gateway(cache_dir=prefix.with_name("index"))
    foreign = os.environ.get(PLATFORM_VARIABLE)
    platforms = [
        rattler.Platform(foreign) if foreign else rattler.Platform.current(),
        rattler.Platform("noarch"),
    ]
    virtual_packages: Sequence[rattler.VirtualPackage | rattler.GenericVirtualPackage] = (
        [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in (("__unix", "0"), ("__linux", "4.18"), ("__glibc", "2.28"))
        ]
        if foreign
        else rattler.VirtualPackage.detect()
    )
    records = await rattler.solve(
        ["conda-forge"], specs, gateway=gateway, platforms=platforms, virtual_packages=virtual_packages
    )
    # The binaries are static and can be moved. Their declared dependencies would add a whole Python.
    names = {spec.split()[0] for spec in specs}
    await rattler.install(
        [record for record in records if record.name.normalized in names],
        target_prefix=prefix,
        platform=platforms[0],
        cache_dir=prefix.with_name("packages"),
        show_progress=os.isatty(2),
    )


def main() -> None:
    *specs, prefix = sys.argv[1:]
    try:
        asyncio.run(_install_packages(specs, Path(prefix)))
    except Exception as error:
        print(" ".join(f"{type(error).__name__}: {error}".split()), flush=True)
        os._exit(1)
    # py-rattler's native threads outlive the event loop, and must not meet the interpreter's shutdown.
    os._exit(0)


if __name__ == "__main__":
    main()
