import gzip
import json

import pytest

from pytest_distrepro.cli import main


def entry(name, outcome="passed", kind=None, ranks=({}, {}), **fields):
    return {
        "nodeid": name,
        "outcome": outcome,
        "ranks": len(ranks),
        "backend": "nccl",
        "findings": [{"kind": kind, "severity": "error"}] if kind else [],
        "environments": [
            {"rank": rank, "host": "a", "nccl": "2.29.7", **facts}
            for rank, facts in enumerate(ranks)
        ],
        **fields,
    }


def report(*tests, **environment):
    return {"version": 1, "environment": {"torch": "2.13.0", **environment}, "tests": tests}


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def compare(*reports, options=("--json",)):
        names = [f"{letter}.json" for letter in "ABC"[: len(reports)]]
        for name, each in zip(names, reports, strict=True):
            (tmp_path / name).write_bytes(
                each if type(each) is bytes else json.dumps(each).encode()
            )
        status = main(["compare", *names, *options])
        out, err = capsys.readouterr()
        return status, json.loads(out) if options and out else out + err

    return compare


def test_changed_outcomes_stand_beside_every_difference(compare):
    other = {"nccl": "2.24.3", "env NCCL_NET": "Socket"}
    hang = entry("hangs", "failed", "transport_stall", repeats=[{"runs": 6, "failures": 5}])
    before = report(hang, entry("steady"))
    after = report(entry("hangs", ranks=[other] * 2), entry("steady", ranks=[other] * 2), cuda="13")
    assert compare(before, after, options=()) == (
        1,
        """\
The outcome differs in 1 of 2 tests.

         A.json                                        B.json
  hangs  failed (transport_stall), 5 of 6 runs failed  passed

The environment differs:

                A.json   B.json
  nccl          2.29.7   2.24.3
  cuda          (unset)  13
  env NCCL_NET  (unset)  Socket
""",
    )


def test_another_kind_of_failure_and_an_absent_test_are_changes(compare):
    first = report(entry("a", "failed", "stall"), entry("b", ranks=[{"env OWN": "1"}]))
    status, result = compare(first, report(entry("a", "failed", "rank_crash")), first)
    assert status == 1
    assert [(each["nodeid"], each["outcomes"]) for each in result["changed"]] == [
        ("a", ["failed"] * 3),
        ("b", ["passed", None, "passed"]),
    ]
    assert result["changed"][0]["kinds"] == [["stall"], ["rank_crash"], ["stall"]]
    assert result["environment"] == {}


def test_a_difference_on_one_rank_is_shown_and_is_no_fault(compare):
    odd = entry("a", ranks=[{}, {"nccl": "2.24.3"}])
    status, result = compare(report(entry("a")), report(odd))
    assert (status, result["changed"]) == (0, [])
    assert result["environment"] == {"nccl": ["2.29.7", "2.29.7 on rank 0; 2.24.3 on rank 1"]}


def test_long_values_get_a_line_each_and_stay_text(compare):
    _, text = compare(report(path="/a" * 40), report(path="\n\x1b[2J"), options=())
    assert f"  path\n    A.json  {'/a' * 40}\n    B.json  ??[2J\n" in text


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
    ids=["notepad", "powershell", "gzip"],
)
def test_a_report_saved_another_way_is_the_same_report(compare, save):
    original = report(entry("test_é"))
    status, result = compare(original, save(json.dumps(original, indent=1, ensure_ascii=False)))
    assert (status, result["tests"], result["environment"]) == (0, 1, {})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!doctype html>", "it begins with '<!doctype html>'"),
        (b"", "it is empty"),
        (b'{"version": 1, "tests": [', "line 1 column 26"),
        (b'{"version": 2, "tests": []}', "format version 2"),
        (b'{"version": 1, "tests": [{"nodeid": "a"}]}', "missing required field `outcome`"),
        (b"[" * 100_000, "recursion"),
    ],
    ids=["page", "empty", "cut", "newer", "incomplete", "nested"],
)
def test_anything_else_is_refused_with_its_cause(compare, content, cause):
    status, message = compare(report(), content)
    assert status == 2
    assert "B.json" in message
    assert cause in message
