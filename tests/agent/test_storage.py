import pytest

from gpufleet.agent import job_log
from gpufleet.agent.document import Document
from gpufleet.agent.retention import MAX_FINISHED_JOBS, tidy
from gpufleet.agent.state import MAX_TOMBSTONES, RECENT_JOBS, State
from gpufleet.agent.wire import AgentError


def tear(path):
    path.write_bytes(path.read_bytes()[:49])


def test_a_torn_write_leaves_the_content_before_it(tmp_path):
    document = Document(str(tmp_path / "it"))
    document.write(b"first")
    document.write(b"second")
    assert document.read() == b"second"

    tear(tmp_path / "it.1")
    assert document.read() == b"first"

    tear(tmp_path / "it.0")
    with pytest.raises(AgentError, match="damaged"):
        document.read()


def test_a_ledger_keeps_unknown_keys_and_refuses_a_newer_format(tmp_path):
    state = State(str(tmp_path), "")
    with state.edit() as ledger:
        ledger["from_the_future"] = 1
    with state.edit() as ledger:
        assert ledger["from_the_future"] == 1
        ledger["format"] += 1

    with pytest.raises(AgentError, match="Upgrade gpufleet"):
        state.read()


def test_tombstones_are_bounded(tmp_path):
    state = State(str(tmp_path), "")
    with state.edit() as ledger:
        state.bury(ledger, [{"job_id": str(number)} for number in range(MAX_TOMBSTONES + 1)])

        assert (state.find(ledger, "0"), state.find(ledger, "1")) == (None, {"job_id": "1"})


def test_old_jobs_leave_the_ledger_and_at_the_limit_the_disk(tmp_path):
    state, ids = State(str(tmp_path), ""), [str(number) for number in range(MAX_FINISHED_JOBS + 1)]
    with state.edit() as ledger:
        ledger["finished"] = {job_id: {"job_id": job_id, "finished_at": 0} for job_id in ids}
    (tmp_path / "jobs/0/log").mkdir(parents=True)

    tidy(state, ids[-1])

    with state.edit() as ledger:
        assert len(ledger["finished"]) == RECENT_JOBS
        assert [status["job_id"] for status in state.all_finished(ledger)] == ids[1:]
        assert (state.find_finished(ledger, "0"), state.find(ledger, "0")["job_id"]) == (None, "0")
    assert not (tmp_path / "jobs/0").exists()


def test_a_long_log_keeps_its_end_and_says_what_was_dropped(tmp_path):
    (tmp_path / "log").mkdir()
    writer = job_log.LogWriter(str(tmp_path), segment_bytes=10)
    lines = [b"%09d\n" % number for number in range(100)]
    for line in lines:
        writer.write(line)

    (offset, notice), *chunks = job_log.read_chunks(str(tmp_path), 5, job_log.log_size(str(tmp_path)))

    assert (offset, notice) == (840, b"[gpufleet: 835 bytes of output were dropped here]\n")
    assert [chunk for _, chunk in chunks] == lines[-job_log.MAX_SEGMENTS :]
    assert chunks[-1][0] == 1000


def test_output_that_cannot_be_stored_still_counts(tmp_path):
    writer = job_log.LogWriter(str(tmp_path))
    writer.write(b"lost")
    (tmp_path / "log").mkdir()
    writer.write(b"kept")

    assert list(job_log.read_chunks(str(tmp_path), 0, 8)) == [(4, job_log.gap_notice(4)), (8, b"kept")]


def test_a_full_index_keeps_every_other_entry(tmp_path):
    entries = [(float(second), second * 10) for second in range(job_log.MAX_INDEX_BYTES // 10)]
    (tmp_path / "index").write_text("".join(f"{at};{offset};\n" for at, offset in entries))
    (tmp_path / "log").mkdir()

    job_log.LogWriter(str(tmp_path)).write(b"more")

    assert job_log.read_index(str(tmp_path))[: len(entries) // 2] == entries[::2]
