"""A job that prints as fast as it can."""

import os
import subprocess
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.speed.measuring import MB, Figure, alternating, peaks_mb
from benchmarks.speed.site import Site, agent_peaks_mb
from tests.lab.lab import Lab

FLOOD = "/lab/flood"
FLAT_MB = 150


def output(site: Site):
    yield _compare(site, "A process")
    yield _compare(site, "A container", image=Lab.IMAGE, volumes=[f"{FLOOD}:{FLOOD}"])


def _compare(site: Site, runtime: str, **fields) -> Figure:
    flood = _Flood(site, fields)
    floor, speed = alternating(site.rounds, flood.over_ssh, flood.attached)
    flood.read_saved_log()
    flood.host.stop()
    peaks = ", ".join(f"{name} {peak:.0f} MB" for name, peak in flood.peaks.items())
    return Figure(
        f"{runtime} that prints {site.megabytes:,} MB",
        "flat memory; at least half the speed of `ssh host cat`",
        f"{speed:.0f} MB/s against {floor:.0f}, {'whole' if flood.whole else 'not whole'}; {peaks}",
        speed >= floor / 2 and flood.whole and max(flood.peaks.values()) < FLAT_MB,
    )


class _Flood:
    """A file on a host, and the ways to print it."""

    def __init__(self, site: Site, fields: dict) -> None:
        self.host = site.lab.start_host(gpus=0, docker=bool(fields))
        self.peaks: dict[str, float] = {}
        self.whole = True
        self._megabytes = site.megabytes
        self._checksum = _write_lines(self.host.folder / Path(FLOOD).name, site.megabytes)
        self._user = site.user(self.host)
        self._task = self._user.task("flood", f"cat {FLOOD}", **fields)

    def over_ssh(self) -> float:
        command = [*self.host.ssh_command, f"cat {FLOOD}"]
        return self._speed(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))

    def attached(self) -> float:
        cli = self._user.spawn("apply", "-y", "--force", "-f", self._task, stderr=subprocess.DEVNULL)
        with peaks_mb(lambda: [psutil.Process(cli.pid)]) as peaks:
            speed = self._speed(cli, near_end=lambda: self._note("agent", agent_peaks_mb(self.host)))
        self._note("`apply`", peaks.values())
        return speed

    def read_saved_log(self) -> None:
        cli = self._user.spawn("logs", "flood")
        with peaks_mb(lambda: [psutil.Process(cli.pid)]) as peaks:
            assert sum(map(len, _chunks(cli)))
        self._note("`logs`", peaks.values())

    def _speed(self, process: subprocess.Popen, near_end=lambda: None) -> float:
        """Return the MB a second from the first byte to the last."""
        size, checksum, first, last = 0, 0, 0.0, 0.0
        for chunk in _chunks(process):
            last = time.monotonic()
            first = first or last
            if size <= 0.75 * self._megabytes * MB < size + len(chunk):
                near_end()
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
        self.whole &= checksum == self._checksum
        return size / MB / (last - first)

    def _note(self, name: str, peaks) -> None:
        self.peaks[name] = max([self.peaks.get(name, 0), *peaks])


def _write_lines(path: Path, megabytes: int) -> int:
    """Write lines of 100 bytes that tell which megabyte they are in, and return their checksum."""
    checksum = 0
    with path.open("wb") as file:
        for number in range(megabytes):
            block = (b"%099d\n" % number * (MB // 100 + 1))[:MB]
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        os.fsync(file)  # Or the disk would be busy during the first round.
    return checksum


def _chunks(process: subprocess.Popen) -> Iterator[bytes]:
    yield from iter(lambda: os.read(process.stdout.fileno(), 64 * 1024), b"")
    assert process.wait() == 0
