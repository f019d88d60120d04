"""A copy of gpufleet's code, which processes that the test starts run from, and which it can upgrade."""

import shutil
from pathlib import Path

import gpufleet

_HASTE = """
Upgrade.__init__.__defaults__ = ((), lambda: 300 * time.monotonic())
LOOK_SECONDS *= 30
"""
_NEW_CODE = """
import os
open(f"{os.path.dirname(__file__)}/../ran-{os.getpid()}", "w").close()
"""


class Installation:
    def __init__(self, folder: Path, monkeypatch):
        self._folder = folder
        shutil.copytree(Path(gpufleet.__file__).parent, folder / "gpufleet")
        with (folder / "gpufleet/upgrades.py").open("a") as file:
            file.write(_HASTE)
        monkeypatch.setenv("PYTHONPATH", str(folder))

    def upgrade(self, code=_NEW_CODE):
        (self._folder / "gpufleet/__init__.py").write_text(code)

    def is_new(self, process) -> bool:
        return (self._folder / f"ran-{process.pid}").exists()
