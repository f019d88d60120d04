"""Services as plain processes on the local fleet, with no watcher."""

import signal

import pytest

from tests.services.callers import Load, Stream, chat, facts
from tests.user import eventually

URL = "http://localhost:3000/proxy/services/main/web/"


def test_a_first_start_that_crashes_fails_and_an_update_with_no_room_needs_consent(service, user):
    crashed = user.apply(service("broken", port=8000), code=3)
    assert crashed.stdout.count("out of memory while loading") == 3
    assert [user.runs()["web"][key] for key in ("status", "exit_code", "url")] == ["failed", 3, None]

    attached = user.spawn("apply", "-y", "-f", service("1", port=8000))
    assert attached.stdout.readline() == "loading version 1\n"
    assert any("web is ready" in line for line in attached.stderr)
    attached.send_signal(signal.SIGINT)
    assert attached.wait(60) == 0
    token = user.run("token").stdout.strip()
    assert "no change" in user.apply(service("1", port=8000), "-d").stderr

    refused = user.apply(service("2", port=8000), "-d", "--wait", code=1)
    assert "--allow-downtime" in refused.stderr
    assert facts(chat(URL, token))["version"] == "1"
    asked = user.run("apply", "--wait", "-f", "web.yml", answer="y\n")
    assert "accept downtime of web?" in asked.stderr
    assert facts(chat(URL, token))["version"] == "2"
    assert user.run("logs", "web", "--replica", "0").stdout.startswith("loading version 1\n")

    user.run("stop", "-y", "web")
    assert [run["status"] for run in user.json("ps", "-a")["runs"]] == ["terminated", "failed"]
    eventually(lambda: not user.processes())


PROGRAM = """
web = Service("web", commands=["exec python3 server.py --host 127.0.0.1 --port $PORT"], port=8000, replicas=2,
              files=["server.py"], env={{"VERSION": pulumi.Output.from_input("{}")}})
pulumi.export("url", web.url)
"""


@pytest.mark.slow
def test_one_up_adds_then_removes_and_a_broken_one_removes_nothing(service, user):
    user.program(PROGRAM.format("1"))
    assert "/proxy/services/main/web/" in user.up()
    token = user.run("token").stdout.strip()

    with Load(URL, token) as load:
        user.program(PROGRAM.format("broken"))
        assert "out of memory while loading" in user.up("--continue-on-error", code=255)
        assert set(load.answers) == {"1"}

        user.program(PROGRAM.format("2"))
        with Stream(URL, token) as stream:
            eventually(lambda: stream.lines)
            update = user.spawn("pulumi", "up", "--yes", "--skip-preview")
            eventually(lambda: load.answers["2"] > 20, 240)
            assert (stream.is_alive(), update.poll()) == (True, None)
        assert update.wait(240) == 0, update.communicate()[0]
    assert set(load.answers) == {"1", "2"}
    assert user.runs()["web"]["replicas"] == {"wanted": 2, "ready": 2}
    user.run("pulumi", "preview", "--expect-no-changes")

    user.destroy()
    assert user.runs()["web"]["status"] == "terminated"
    assert user.store.runs.live.all() == []
