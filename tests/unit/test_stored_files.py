"""What a release has written opens in every later one. See the README beside the files."""

import json

import pytest
from folders import DATA

from pytest_distrepro._storage.journal import Journal
from pytest_distrepro.cli import main

STORED = DATA / "version_1" / "project"
REPORTED = {
    test["nodeid"].partition("::")[2]: test
    for test in json.loads((STORED / "report.json").read_text())["tests"]
}
# The kind, the culprits, and words of the explanation that only the artifact can supply.
ARTIFACTS = {
    "test_fixtures": ("missing_rank", [1], "all_reduce float32[3] sum"),
    "test_parameters[double]": ("collective_mismatch", [2], "all_reduce float64[2] sum"),
    "test_given": ("rank_error", [1], "ValueError: size 2 is too large"),
    "test_dist_run": ("p2p_deadlock", [], "send float32[4] to rank 0"),
    "test_own_error": ("collective_mismatch", [2], "rank 2 differs from the rest at #1"),
    "test_stall": ("stall", [1], "waiter.acquire()"),
    "test_injected": ("rank_crash", [1], "faults.kill(ranks=(1,), at=2)"),
}


@pytest.fixture
def answer(capsys):
    def run(command, *arguments):
        status = main([command, "--json", *map(str, arguments)])
        return status, json.loads(capsys.readouterr().out)

    return run


def artifact(name):
    return STORED / "artifacts" / f"stored_tests.py_{name.replace('[', '_').rstrip(']')}"


def test_an_artifact_of_version_1(capsys):
    assert main(["explain", "--json", str(DATA / "version_1" / "run.json")]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["kind"], finding["culprits"]) == ("missing_rank", [0])
    assert finding["sites"][0]["stack"][-1]["line"] == 8


@pytest.mark.parametrize("name", ARTIFACTS)
def test_an_artifact_explains_to_what_was_reported(name, answer):
    status, result = answer("explain", artifact(name))
    (finding,), (reported,) = result["findings"], REPORTED[name]["findings"]
    kind, culprits, words = ARTIFACTS[name]
    assert (status, finding["kind"], finding["culprits"]) == (1, kind, culprits)
    assert words in " ".join(finding["message"].split())
    assert result["runs"][0]["name"] == f"stored_tests.py::{name}"
    assert finding.keys() >= reported.keys()
    assert finding["proven"] == (kind != "stall")
    for field in ("severity", "sites"):
        assert finding[field] == reported[field]


def test_a_page_shows_every_artifact_and_its_output(answer, tmp_path):
    status, result = answer("explain", STORED / "artifacts", "--report", tmp_path / "page.html")
    assert (status, len(result["findings"])) == (1, len(ARTIFACTS))
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert [name for name in ARTIFACTS if name not in page] == []
    assert ">loading" in page


@pytest.mark.parametrize(
    ("name", "calls", "reissued"),
    [
        ("test_fixtures", 2, "dist.all_reduce(zeros(3))"),
        ("test_parameters[double]", 3, "dist.all_reduce(zeros(2, torch.float64))"),
        ("test_dist_run", 2, "dist.send(zeros(4), "),
        ("test_injected", 3, "dist.barrier()"),
    ],
)
def test_an_artifact_replays(name, calls, reissued, answer, tmp_path):
    status, result = answer("replay", artifact(name), "--whole", "--out", tmp_path / "replay.py")
    kind, culprits, _ = ARTIFACTS[name]
    assert (status, result["calls"]) == (0, calls)
    assert result["recorded"] == result["expected"] == {"kind": kind, "culprits": culprits}
    assert reissued in result["script"]


def test_reports_compare(answer, capsys):
    reports = STORED / "report.json", STORED / "experiment.json"
    status, result = answer("compare", *reports)
    assert (status, result["tests"]) == (1, 9)
    changed = {each["nodeid"].partition("::")[2]: each for each in result["changed"]}
    assert changed.keys() == REPORTED.keys() - {"test_passes", "test_injected"}
    assert changed["test_warning"]["outcomes"] == ["passed", None]
    for name in ARTIFACTS.keys() & changed.keys():
        assert changed[name]["outcomes"] == ["failed", None]
        assert changed[name]["kinds"][0] == [ARTIFACTS[name][0]]
    assert answer("compare", reports[0], reports[0])[0] == 0


def test_an_experiments_rates_and_environment_are_read(tmp_path, capsys):
    mended = json.loads((STORED / "experiment.json").read_text())
    for test in mended["tests"]:
        test.update(outcome="passed", findings=[], repeats=[])
        for rank in test["environments"]:
            rank["nccl"] = "2.31.0"
    (tmp_path / "mended.json").write_text(json.dumps(mended))
    assert main(["compare", str(STORED / "experiment.json"), str(tmp_path / "mended.json")]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert "failed (rank_crash), 2 of 2 runs failed" in text
    assert "2.30.7" in text


LATER = DATA / "release_c4b9ae7"
LATER_TESTS = json.loads((LATER / "report.json").read_text())["tests"]


@pytest.mark.parametrize("test", LATER_TESTS, ids=lambda test: test["nodeid"].partition("::")[2])
def test_an_artifact_of_the_later_release_explains_to_what_was_reported(test, answer):
    status, result = answer("explain", LATER / "artifacts" / test["nodeid"].replace("::", "_"))
    (finding,), (reported,) = result["findings"], test["findings"]
    assert status == 1
    for field in ("kind", "severity", "culprits", "sites"):
        assert finding[field] == reported[field]
    assert ("virtual GPUs" in finding["message"]) == test["virtual"]


def test_reports_of_both_releases_compare(answer):
    status, result = answer("compare", STORED / "report.json", LATER / "report.json")
    assert (status, result["tests"]) == (1, len(REPORTED) + len(LATER_TESTS))


def test_a_journal_of_the_later_release_has_what_its_search_reported(tmp_path):
    (stored,) = LATER.glob("search/*.jsonl")
    *unfinished, last = stored.read_text().splitlines()
    assert json.loads(last) == {"type": "finished"}
    Journal(tmp_path, "a question", seed=0).path.write_text("\n".join(unfinished))

    journal = Journal(tmp_path, "a question", seed=0)

    search = json.loads((LATER / "search.json").read_text())
    assert (journal.seed, journal.environment) == (search["seed"], search["environment"])
    resumed = [(each.subject, each.result, each.message) for each in journal.earlier]
    assert resumed == [(row["case"], row["outcome"], row["message"]) for row in search["rows"]]
