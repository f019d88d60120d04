"""When a process takes the files under it for an upgrade."""

from gpufleet.upgrades import LOOK_SECONDS, Upgrade
from gpufleet_providers.proxy import succession


class Installer:
    def __init__(self, folder):
        self.now, self.folder = 0.0, folder
        self.upgrade = Upgrade([str(folder)], lambda: self.now)

    def look(self, *written, by=Upgrade.take_try):
        for name in written:
            (self.folder / name).write_text("")
        self.now += LOOK_SECONDS
        return by(self.upgrade)


def test_new_code_is_tried_once_it_has_stopped_changing_and_then_ever_more_rarely(tmp_path):
    installer = Installer(tmp_path)
    assert not any(installer.look("a.pyc") for _ in range(3))
    assert not any(installer.look(f"{name}.py") for name in "abc")

    assert [number for number in range(40) if installer.look()] == [0, 2, 6, 14, 30]
    assert [installer.look("mended.py"), installer.look()] == [False, True]


def test_a_proxy_that_is_never_quiet_makes_way_in_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(succession, "_COMMAND", ["echo", "caddy"])
    installer = Installer(tmp_path)
    proxy = succession.Succession(installer.upgrade)
    (tmp_path / "a.py").touch()

    due = [installer.look(by=lambda _: proxy.is_due(busy=True)) for _ in range(200)]
    assert due.index(True) * LOOK_SECONDS == succession.PATIENCE_SECONDS + LOOK_SECONDS
