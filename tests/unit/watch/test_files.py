"""The spool and the tapes, on file systems that lose files or remember missing ones."""

import os
import shutil
import tempfile

import pytest

from pytest_distrepro import cli
from pytest_distrepro._attach import spool, tape
from pytest_distrepro._watch.relay import SpoolRelay

from .simulation import Job


def test_a_reader_never_asks_for_a_segment_that_is_not_there_yet(tmp_path, monkeypatch):
    """NFS would go on saying that it is not there."""

    def open_existing(path, *args, **kwargs):
        assert os.path.exists(path)  # noqa: PTH110
        return open(path, *args, **kwargs)  # noqa: PTH123

    monkeypatch.setattr(tape, "open", open_existing, raising=False)
    reader, writer = tape.SegmentReader(tmp_path / "tape"), tape.SegmentWriter(tmp_path / "tape")
    for data in (bytes(tape.PART_BYTES), b"more"):
        assert reader.read() == b""
        writer.write(data)
        assert reader.read() == data
    writer.close()


@pytest.fixture
def clock():
    return Job(None)


@pytest.fixture
def relay(tmp_path, monkeypatch, clock):
    """It has heard from one rank."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    relay = SpoolRelay(clock)
    (folder := relay.spool / "1-1").mkdir()
    os.mkfifo(folder / spool.COMMANDS)
    commands = os.open(folder / spool.COMMANDS, os.O_RDWR)
    (folder / "events.0").write_bytes(b"events")
    assert len(list(relay.collect())) == 1
    yield relay
    relay.close()
    os.close(commands)


@pytest.mark.parametrize("removed", ["", "may-warn", "lifeline", "1-1/events.0", "1-1/commands"])
def test_a_cleaned_spool_gets_the_one_warning(relay, clock, capfd, removed):
    if removed:
        (relay.spool / removed).unlink()
    else:
        shutil.rmtree(relay.spool)
    clock.wait(2)
    with pytest.raises(OSError, match="has removed files"):
        list(relay.collect())
    relay.warning.give("it is gone")
    spool.warn_once(relay.spool, "a rank has noticed too")
    assert capfd.readouterr().err == "distrepro: warning: it is gone. The job goes on, unwatched.\n"


def test_a_rank_that_gives_up_is_not_taken_for_a_cleaner(relay, clock, capfd):
    spool.warn_once(relay.spool, "a rank has given up")
    (relay.spool / "1-1" / spool.COMMANDS).unlink()
    clock.wait(2)
    assert list(relay.collect()) == []
    shutil.rmtree(relay.spool)
    relay.warning.give("it is gone")
    assert capfd.readouterr().err.count("distrepro:") == 1


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("watch --dir ~no-such-user/watch -- true", "which is no user's home"),
        ("watch --dir loop/watch -- true", "a link that leads nowhere"),
        ("explain loop", "loop"),
    ],
)
def test_a_bad_path_gets_one_line(tmp_path, monkeypatch, capsys, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    assert cli.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
