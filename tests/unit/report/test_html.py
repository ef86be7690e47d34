"""The page, where its text is enough and no browser is needed."""

from types import SimpleNamespace

import pytest
from folders import DATA

from pytest_distrepro._model.records import Collective, Frame, Group
from pytest_distrepro._model.run import Ending, RankLog, Role, Run, Status, ThreadState
from pytest_distrepro._plugin.controller.reports import ReportWriter
from pytest_distrepro._plugin.options import SETTINGS
from pytest_distrepro._report.html import PageEntry, report_page, search_page
from pytest_distrepro._report.wording import explain
from pytest_distrepro.cli import main

GATHER = Collective("all_gather", numel_in=1, numel_out=64, stack=(Frame("train.py", 7),))


def failing(sequences, name="test_it"):
    logs = [RankLog(rank, Status.FINISHED, records=each) for rank, each in enumerate(sequences)]
    run = Run(logs, {"default": Group("default", tuple(range(len(logs))))})
    return report_page([PageEntry(name, "failed", [(run, explain(run))])], {}, "test")


def test_empty_reports_and_bytes_that_are_no_text():
    assert "0 configurations" in search_page([], {})
    assert "0 tests" in report_page([], {}, "test")
    assert b"caf?" in failing([[GATHER], []], name="caf\udce9").encode()


def test_an_experiments_sentences_are_shown(tmp_path):
    path = tmp_path / "page.HTML"
    writer = ReportWriter(SimpleNamespace(stash={SETTINGS: SimpleNamespace(reports=[path])}))
    entry = {"findings": [], "repeats": [{"summary": "socket: 0 of 3 hung."}]}
    writer.pytest_runtest_logreport(
        pytest.TestReport("test_it", ("", 0, ""), {}, "passed", None, "call", dist_entry=entry)
    )
    writer.pytest_sessionfinish(SimpleNamespace())
    assert "socket: 0 of 3 hung." in path.read_text(encoding="utf-8")


def test_explain_writes_a_page_only_to_an_html_file(tmp_path, capsys):
    assert main(["explain", str(DATA / "gloo_dumps"), f"--report={tmp_path}/a.json"]) == 2
    assert "ends in .html" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--report", "--trace"])
def test_explain_replaces_its_own_file_and_no_other(option, tmp_path, capsys):
    path = tmp_path / "out.html"
    command = ["explain", str(DATA / "gloo_dumps"), option, str(path)]
    assert main(command) == 1
    assert main(["explain", str(DATA / "logs" / "all_joined.log"), option, str(path)]) == 1
    assert b"transport_stall" in path.read_bytes()
    path.write_text("my notes")
    assert main(command) == 2
    assert "holds something else" in capsys.readouterr().err
    assert path.read_text() == "my notes"


def test_a_cycles_calls_are_not_said_to_pair_up():
    calls = [Collective("all_reduce", group, 1) for group in "ab"]
    waiting = (ThreadState("MainThread", Role.WAITING, records=(0,)),)
    logs = [RankLog(r, Status.RUNNING, records=[calls[r]], threads=waiting) for r in range(2)]
    run = Run(logs, {name: Group(name, (0, 1)) for name in "ab"}, ending=Ending.POSTMORTEM)
    text = report_page([PageEntry("crossed", "failed", [(run, explain(run))], [])], {}, "run")
    assert "The calls of the wait cycle do not pair up" in text
