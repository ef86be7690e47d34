"""Worlds on virtual GPUs, as pytest and the commands start them, and how they are labelled."""

import json
import shutil

import pytest
from folders import CASES, ROOT
from sessions import run_pytest, with_cases

from pytest_distrepro import _virtual
from pytest_distrepro.cli import main

pytestmark = pytest.mark.skipif(bool(_virtual.obstacle()), reason=str(_virtual.obstacle()))


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = with_cases(tmp_path_factory.mktemp("virtual"), "on_virtual_gpus.py")
    options = "-odist_virtual_gpus=true", "--dist-ranks=2", "--dist-artifacts=kept"
    logged = "--log-file=debug.log", "--log-file-level=DEBUG"
    (folder / "repros").mkdir()
    shutil.copy(ROOT / "repros" / "test_stream_race.py", folder / "repros")
    tests = "on_virtual_gpus.py", "repros/test_stream_race.py::test_bug[side_stream]", "--runxfail"
    return run_pytest(folder, *tests, *options, *logged, PYTHONHASHSEED="0")


def test_strategies_draw_worlds_of_any_size(session):
    assert session["test_a_card_for_each_rank"].outcome == "passed", session.output


def test_the_log_shows_one_template_serving_every_size_with_no_lease(session):
    log = (session.folder / "debug.log").read_text()
    assert all(f"starting {size} ranks on nccl" in log for size in (1, 2, 3))
    assert log.count("started a template") == 1
    assert "leased" not in log


def test_every_report_says_virtual(session):
    assert "backend nccl (on virtual GPUs)" in session.output
    assert "virtual GPUs" in session["test_hang"].text
    assert [entry["virtual"] for entry in session.entries.values()] == [True, True, False, True]
    (kept,) = (session.folder / "kept").glob("*test_hang*")
    assert json.loads((kept / "run.json").read_text())["run"]["virtual"] is True
    assert "virtual GPUs" in (kept / "report.txt").read_text()


def test_a_race_reads_as_the_manual_shows_and_is_kept(session, capsys):
    report = session["test_bug[side_stream]"].text
    assert report.startswith("RaceError")
    assert report in (ROOT / "docs" / "findings.md").read_text()
    (kept,) = (session.folder / "kept").glob("*side_stream*")
    assert main(["explain", str(kept)]) == 1
    assert report.splitlines()[0].replace("RaceError", "stream_race") in capsys.readouterr().out


def test_an_unchanged_trainer_script_trains_and_gives_up_its_hang(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # One template, which halves the start-up.
    script = str(CASES / "trainer_fsdp2.py")
    assert main(["run", "--virtual-gpus", "--json", script, str(tmp_path)]) == 1
    result = json.loads(capsys.readouterr().out)
    (finding,) = result["findings"]
    assert (result["virtual"], finding["kind"]) == (True, "collective_mismatch")
    own = [[f["code"] for f in site["stack"] if f["file"] == script] for site in finding["sites"]]
    assert own == [["trainer.save_model()"], ["torch.distributed.barrier()"]]


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = with_cases(tmp_path_factory.mktemp("weightless"), "weightless.py")
    return run_pytest(folder, "weightless.py", "--dist-gpu-memory=4", PYTHONHASHSEED="0")


def entry_of(session, name):
    (entry,) = (entry for test, entry in session.entries.items() if test.endswith(name))
    return entry


def test_a_weightless_test_gives_each_ranks_peak_and_says_what_it_skipped(weightless):
    assert weightless["test_peaks"].outcome == "passed", weightless.output
    entry = entry_of(weightless, "test_peaks")
    assert (entry["virtual"], entry["weightless"]) == (True, True)
    assert entry["peak_gpu_bytes"] == [2 << 30, 3 << 30]
    (finding,) = entry["findings"]
    assert (finding["kind"], finding["severity"]) == ("not_checked", "warning")
    assert "assert_replicated at weightless.py:21 was skipped" in finding["message"]


def test_a_full_card_raises_at_the_line_that_allocates(weightless):
    text = weightless["test_full_card"].text
    assert "OutOfMemoryError" in text
    assert "gibibytes(3 + 2 * dist_world.rank)" in text


def test_a_weightless_mismatch_has_its_real_sizes(weightless):
    text = weightless["test_mismatch"].text
    assert "268435456" in text
    assert "weightless virtual GPUs" in text
    assert entry_of(weightless, "test_mismatch")["peak_gpu_bytes"] == [1 << 30, 2 << 30]


def test_a_rank_finds_the_stand_in_for_flash_attention(weightless):
    assert weightless["test_flash_attention_counts_as_installed"].outcome == "passed"


def test_weightless_does_not_go_with_gloo(weightless):
    assert "weightless=True runs NCCL" in weightless["test_on_gloo"].text


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("run --gpu-memory 40 SCRIPT", "add --virtual-gpus"),
        ("run --weightless --gpu-memory 0 SCRIPT", "more than 0 GiB"),
        ("run --weightless --gpu-memory 8e10 SCRIPT", "is in GiB"),
        ("watch --weightless -- true", "add --virtual-gpus N"),
        ("search --weightless --backend gloo", "--weightless runs NCCL"),
    ],
)
def test_card_options_that_cannot_apply_are_refused(arguments, reason, capsys):
    assert main([__file__ if word == "SCRIPT" else word for word in arguments.split()]) == 2
    assert reason in capsys.readouterr().err
