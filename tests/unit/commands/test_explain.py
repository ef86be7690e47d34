"""`distrepro explain`: its output, its exit status, and kept artifacts."""

import gzip
import json
import random

import pytest
from folders import DATA

from pytest_distrepro._model.records import Collective, Frame, Group
from pytest_distrepro._model.run import Ending, RankLog, Role, Run, Status, ThreadState
from pytest_distrepro._postmortem import files
from pytest_distrepro._postmortem.diagnosis import explain as verdicts_on
from pytest_distrepro._report.json_report import verdict_data
from pytest_distrepro._storage import run_file
from pytest_distrepro.cli import main

LOGS = DATA / "logs"
SAMPLE = (LOGS / "slurm_progress_bar.log").read_bytes()


def explain(capsys, *arguments):
    status = main(["explain", *map(str, arguments)])
    return status, *capsys.readouterr()


def live_run(absent=None):
    record = Collective("all_reduce", numel_in=1, numel_out=1, stack=(Frame("train.py", 41),))
    waiting = (ThreadState("MainThread", Role.WAITING, records=(1,)),)
    logs = [RankLog(rank, Status.FINISHED, records=[record]) for rank in range(3)]
    for log in logs:
        if absent not in (None, log.rank):
            log.status, log.records, log.threads = Status.RUNNING, [record] * 2, waiting
    ending = Ending.FINISHED if absent is None else Ending.STOPPED
    return Run(logs, {"default": Group("default", (0, 1, 2))}, ending=ending)


def keep(folder, run):
    folder.mkdir()
    (folder / "run.json").write_bytes(run_file.encode(f"test_a.py::{folder.name}", run))
    (folder / "rank0.stderr.txt").write_bytes(SAMPLE)
    return folder / "run.json"


def test_what_to_collect_is_said_once(tmp_path, capsys):
    (tmp_path / "job.log").write_bytes(SAMPLE + SAMPLE.replace(b"E912", b"E915"))
    _, out, _ = explain(capsys, tmp_path)
    assert (out.count("suspected: "), out.count("TORCH_FR_BUFFER_SIZE")) == (2, 1)


def test_artifacts_give_exactly_the_live_findings(tmp_path, capsys):
    runs = [live_run(absent=1), live_run(absent=2)]
    for number, run in enumerate(runs):
        keep(tmp_path / f"test_{number}", run)
    status, out, _ = explain(capsys, "--json", tmp_path)
    result = json.loads(out)
    assert status == 1
    assert [run["name"] for run in result["runs"]] == ["test_a.py::test_0", "test_a.py::test_1"]
    assert [finding["culprits"] for finding in result["findings"]] == [[1], [2]]
    assert result["findings"] == [
        {**verdict_data(verdicts_on(run)[0]), "run": number} for number, run in enumerate(runs)
    ]


def test_a_healthy_run_has_status_0(tmp_path, capsys):
    status, out, _ = explain(capsys, keep(tmp_path / "test", live_run()))
    assert status == 0
    assert "No fault found in 3 calls of 3 ranks." in out


def first_rank(**changes):
    return lambda kept: kept["run"]["ranks"][0].update(changes)


DAMAGE = {
    "version": lambda kept: kept.update(version=99),
    "index": lambda kept: kept["sequences"][0].append(7),
    "group": lambda kept: kept["records"][0].update(group="other"),
    "peer": lambda kept: kept["records"][0].update(op="send", peer=3),
    "member": lambda kept: kept["run"]["groups"]["default"]["ranks"].append(9),
    "outsider": lambda kept: kept["run"]["groups"]["default"]["ranks"].pop(),
    "size": lambda kept: kept["run"].update(size=2),
    "no ranks": lambda kept: kept.update(sequences=[], run={"ranks": []}),
    "rank": first_rank(rank=5),
    "wait": first_rank(threads=[{"name": "t", "role": "waiting", "records": [9]}]),
    "meeting": first_rank(threads=[{"name": "t", "role": "waiting", "meeting": 0}]),
    "unwaited": first_rank(unwaited=[-1]),
    "type": first_rank(status=3),
}


def assert_refused(outcome, cause):
    status, out, error = outcome
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert cause in error


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_artifact_is_one_line(tmp_path, capsys, damage):
    file = keep(tmp_path / "test", live_run(absent=1))
    kept = json.loads(file.read_bytes())
    DAMAGE[damage](kept)
    file.write_text(json.dumps(kept))
    assert_refused(explain(capsys, tmp_path), str(file))


@pytest.mark.parametrize("size", [0, 20, 300])
def test_a_truncated_artifact_is_not_replaced_by_the_output_beside_it(tmp_path, capsys, size):
    file = keep(tmp_path / "test", live_run(absent=1))
    file.write_bytes(file.read_bytes()[:size])
    assert_refused(explain(capsys, tmp_path), "damaged artifact")


BAD_INPUT = {
    "is empty": b"",
    "is binary": random.Random(0).randbytes(5000),
    "no NCCL watchdog timeout": b"step 1: loss 2.5\n",
    "truncated gzip": gzip.compress(SAMPLE)[:-30],
    "not a readable flight-recorder dump": b'{"comm_lib_version":"","entries":[{"col',
    "dump: ": b'{"entries":[{"frames":' + b"[" * 100_000,
    "over the limit of 131072 ranks": SAMPLE.replace(b"rank3", b"rank99999999"),
    "over the limit of 1 MB": gzip.compress(b'{"entries":[' + b" " * (2 << 20)),
}


@pytest.mark.parametrize("cause", BAD_INPUT)
def test_bad_input_is_one_line(tmp_path, capsys, monkeypatch, cause):
    monkeypatch.setattr(files, "_MOST_DOCUMENT_BYTES", 1 << 20)
    (tmp_path / "rank_0").write_bytes(BAD_INPUT[cause])
    assert_refused(explain(capsys, tmp_path / "rank_0"), cause)


def test_a_missing_file_is_one_line(tmp_path, capsys):
    assert_refused(explain(capsys, tmp_path / "nothing"), "No such file")


def test_other_files_in_a_jobs_folder_are_passed_over(tmp_path, capsys):
    (tmp_path / "slurm-1.out").write_bytes(b"NCCL version 2.29.7\n" + SAMPLE)
    (tmp_path / "run.json").write_text(json.dumps({"learning_rate": 0.1}))
    (tmp_path / "tokens_1.pkl").write_bytes(b"\x80\x02]q\x00.")
    (tmp_path / "old.log.gz").write_bytes(gzip.compress(b"step 1\n"))
    status, out, _ = explain(capsys, tmp_path)
    assert status == 1
    assert out.startswith(f"== {tmp_path}/slurm-1.out (NCCL 2.29.7)\n\nmissing_rank: suspected: ")
