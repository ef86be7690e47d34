"""Which cases a search runs and what it concludes, with a rule in place of the worlds."""

import itertools
import json
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_distrepro import _virtual, faults
from pytest_distrepro._commands import search as command
from pytest_distrepro._launch.devices import choice as devices
from pytest_distrepro._launch.outcome import Outcome
from pytest_distrepro._model.errors import InputError
from pytest_distrepro._model.records import Collective
from pytest_distrepro._model.run import RankLog, Run
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._reproduce.confirm import Symptom
from pytest_distrepro._storage.journal import Journal, TrialRecord
from pytest_distrepro._trials.runner import Budget, BudgetSpentError, Runner, Trial
from pytest_distrepro._trials.search import summary, workload
from pytest_distrepro._trials.search.answers import SearchAnswers
from pytest_distrepro._trials.search.boundary import search_boundary
from pytest_distrepro._trials.search.shrinking import search_at_random
from pytest_distrepro._trials.search.spelling import read_fault
from pytest_distrepro._trials.search.workloads.lora import LoraWorkload
from pytest_distrepro._trials.search.workloads.lora_axes import AXES, read_axes
from pytest_distrepro.cli import main
from pytest_distrepro.lora import LoraCase

SIZES = {"world_size": list(range(2, 9))}


def lora(axes):
    return LoraWorkload({"model": ["tiny"], **axes})


def grid(axes):
    return workload.grid(lora(axes))[0]


def draw_cases(axes, seed):
    return lora(axes).draw(seed)


def passing_world(spec, _job, records=(), **_):
    return Outcome(spec, Run([RankLog(0, records=list(records))]), [], [], 0)


def answers_by(rule, **options):
    def judge(trial, _):
        result = rule(trial.subject)
        return TrialRecord(repr(trial.subject), result, "" if result == "pass" else result)

    runner = Runner(passing_world, judge=judge, **options)
    return SearchAnswers(runner, lambda case: Trial(case, None, WorldSpec(2)))


def failures_of(answers):
    return [(trial.subject, record) for trial, record, _ in answers.runner.failures.values()]


def along_r(rule, most=64, repeats=3):
    answers, cases = answers_by(lambda case: rule(case.r)), grid({"r": range(1, most + 1)})
    search_boundary(answers, cases, repeats)
    return summary.boundary(answers, cases, "r", complete=True), answers


def edges_of(found):
    return [(edge["below"]["value"], edge["above"]["value"]) for edge in found["edges"]]


def test_both_edges_of_a_band_are_found_and_repeated():
    found, answers = along_r(lambda r: "hang" if 8 <= r <= 17 else "pass")
    assert edges_of(found) == [(7, 8), (17, 18)]
    assert found["edges"][1]["below"]["runs"] == ["hang"] * 3
    assert found["edges"][1]["above"]["runs"] == ["pass"] * 3
    assert not found["monotone"]
    assert len(answers.records) < 20


@settings(max_examples=30)
@given(st.integers(1, 40), st.integers(0, 40))
def test_any_one_band_is_found_however_narrow(first, width):
    band = range(first, first + width)
    found, _ = along_r(lambda r: "hang" if r in band else "pass", most=40)
    assert edges_of(found) == [(r, r + 1) for r in range(1, 40) if (r in band) != (r + 1 in band)]
    assert all(edge["exact"] for edge in found["edges"])


def test_a_bug_is_shown_by_its_first_case_on_the_axis():
    _, answers = along_r(lambda r: "hang" if 8 <= r <= 17 else "pass")
    answers.prefer_first_of(grid({"r": range(1, 65)}))
    assert [case.r for case, _ in failures_of(answers)] == [8]


def test_a_single_flip_is_monotone():
    found, _ = along_r(lambda r: "imbalanced" if r < 30 else "hang")
    assert (edges_of(found), found["monotone"], found["flaky"]) == ([(29, 30)], True, [])


def test_a_hang_on_a_repeat_moves_the_edge_and_is_called_flaky():
    sometimes = itertools.cycle(["pass", "hang", "pass"])
    found, _ = along_r(lambda r: next(sometimes) if r == 18 else "hang" if r < 18 else "pass")
    assert (edges_of(found), found["flaky"]) == ([(18, 19)], [18])


def two_bugs(case):
    if case.r >= 11 and case.mixed_precision:
        return "hang"
    return "pass" if case.keep_frozen_gathered else "imbalanced"


@pytest.mark.parametrize("seed", range(3))
def test_each_bug_is_shrunk_and_its_axes_are_named(seed):
    answers = answers_by(two_bugs)
    search_at_random(answers, lora(SIZES), itertools.islice(draw_cases(SIZES, seed), 20))

    least = {"targets": ["attn"], "world_size": 2, "depth": 1}
    assert {record.result: case for case, record in failures_of(answers)} == {
        "imbalanced": LoraCase(r=1, **least),
        "hang": LoraCase(r=11, mixed_precision=True, **least),
    }
    separating = summary.separating_axes({case: two_bugs(case) for case in answers.records}, AXES)
    assert {(each["outcome"], each["axis"], each["alone"]) for each in separating} == {
        ("hang", "r", False),
        ("hang", "mixed_precision", False),
        ("imbalanced", "keep_frozen_gathered", True),
    }


def test_shrinking_keeps_to_the_values_that_were_given():
    axes = {"world_size": [4, 8], "r": [3, 5], "replicas": [2], "adapter_layers": [(2,)]}
    answers = answers_by(lambda case: "hang")
    search_at_random(answers, lora(axes), itertools.islice(draw_cases(axes, 0), 3, 6))
    for case in answers.records:
        assert all(getattr(case, name) in values for name, values in axes.items())
    ((case, _),) = failures_of(answers)
    assert (case.world_size, case.r, case.depth, case.frozen) == (4, 3, 3, ())


@pytest.mark.parametrize("block", ["layers.0", "model.layers.11"])
def test_the_size_is_that_of_a_block_in_either_model(block, search):
    units = {"norm, output": 1, f"{block}.expert": 2, block: 3}
    records = [Collective("reduce_scatter", numel_in=n, unit=unit) for unit, n in units.items()]
    (row,) = json.loads(search("--grid --json", records=records)[1])["rows"]
    assert (row["outcome"], row["numel"]) == ("pass", 3)


def test_a_seed_fixes_the_draws():
    first, again, other = (list(itertools.islice(draw_cases(SIZES, n), 3)) for n in (1, 1, 2))
    assert first == again != other


def test_drawing_ends_when_every_case_has_come():
    axes = {name: [value] for name, value in vars(LoraCase()).items() if name in AXES}
    assert [case.r for case in draw_cases(axes | {"r": [4, 5]}, 0)] == [4, 5]


def test_a_spent_budget_stops_new_worlds_but_not_saved_ones(tmp_path):
    first, saved, new = grid({"r": [1, 2, 3]})
    Journal(tmp_path, "question", seed=1).add(TrialRecord(repr(saved), "hang"), {})
    journal = Journal(tmp_path, "question", seed=1)
    answers = answers_by(lambda case: "pass", journal=journal, budget=Budget(seconds=1e-12))
    answers.runner.planned = [first, saved, new]
    assert [answers.of(case).result for case in (first, saved)] == ["pass", "hang"]
    with pytest.raises(BudgetSpentError):
        answers.of(new)
    assert [row["outcome"] for row in summary.rows(answers)] == ["pass", "hang", "not run"]


@pytest.fixture
def search(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    launcher = SimpleNamespace(warm_up=lambda: None)
    monkeypatch.setattr(command, "launch", lambda work, multinode: work(launcher))
    kinds = {"hang": "stall", "crash": "rank_crash"}

    def run(arguments, outcome="pass", records=()):
        def judge(*_):
            if outcome is None:
                raise KeyboardInterrupt
            return None if outcome == "pass" else Symptom(kinds[outcome], "")

        launcher.run = partial(passing_world, records=records)
        monkeypatch.setattr(LoraWorkload, "judge", judge)
        status = main(["search", "--backend=fake", "--no-reproducers", *arguments.split()])
        return status, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("arguments", "outcome", "expected"),
    [
        ("--grid --r 1..32", "pass", 1),
        ("--grid --repeat 2", "pass", 1),
        ("--boundary r --r 1..32", "pass", 1),
        ("--boundary r --r 1..32", "hang", 1),
        ("--examples 5", "pass", 0),
    ],
)
def test_a_search_that_was_cut_short_concludes_nothing(search, arguments, outcome, expected):
    status, text = search(f"{arguments} --budget 1e-12", outcome)
    assert status == expected
    assert "No edge" not in text
    assert "No axis" not in text
    assert ("Unfinished after 1 of 32 values" in text) == ("boundary" in arguments)


def test_no_edge_is_said_once_every_value_has_run(search):
    status, text = search("--boundary r --r 1..32")
    assert (status, "32 of 32 values tried\nNo edge" in text) == (0, True)


@pytest.mark.parametrize("mode", ["", "--grid", "--boundary r --r 1..32"])
def test_an_interruption_before_any_result_says_only_that(search, mode):
    status, text = search(mode, outcome=None)
    assert (status, text.splitlines()[0]) == (130, "No case ran to a result.")
    assert "No edge" not in text


def test_a_grid_explains_its_gaps(search):
    _, text = search("--grid --ranks 2,3 --replicas 2", "hang")
    assert "Left out: 1 of 2 combinations" in text
    assert "replicas=2 does not divide world_size=3" in text
    assert "A size of - means" in text
    assert "No axis" not in text
    assert "No axis that was changed alone" in search("--grid --r 1,2", "hang")[1]


def test_only_an_unfinished_search_of_the_same_question_resumes(tmp_path):
    journal = Journal(tmp_path, "question", seed=1)
    journal.add(TrialRecord("a", "hang"), {"torch": "2"})
    with journal.path.open("ab") as file:
        file.write(b'\n{"type":"probe","ca')  # Killed while writing.
    assert Journal(tmp_path, "another", seed=2).earlier == []

    Journal(tmp_path, "question", seed=2).add(TrialRecord("b", "pass"), {})
    resumed = Journal(tmp_path, "question", seed=2)
    assert [record.subject for record in resumed.earlier] == ["a", "b"]
    assert (resumed.seed, resumed.environment) == (1, {"torch": "2"})

    resumed.finish()
    again = Journal(tmp_path, "question", seed=3)
    assert (again.earlier, again.seed) == ([], 3)
    assert b'"case":"a"' in again.path.read_bytes()


def test_saved_results_survive_an_editor(tmp_path):
    journal = Journal(tmp_path, "question", seed=1)
    journal.add(TrialRecord("a", "hang"), {})
    journal.path.write_bytes(b"\xef\xbb\xbf" + journal.path.read_bytes().replace(b"\n", b"\r\n"))
    assert len(Journal(tmp_path, "question", seed=2).earlier) == 1


def test_results_in_a_newer_format_are_refused(tmp_path):
    path = Journal(tmp_path, "question", seed=1).path
    path.write_text(json.dumps({"type": "distrepro search", "version": 2}))
    with pytest.raises(InputError, match="has format 2"):
        Journal(tmp_path, "question", seed=1)
    assert Journal(tmp_path, "question", seed=1, resume=False).earlier == []


def test_axes_and_faults_are_read_as_people_write_them():
    texts = {
        "r": ["16, 8", "1..2", "7-8"],
        "targets": ["q_proj, v_proj", "mlp,attn", "none"],
        "frozen": ["layers.3,norm, output"],
        "mixed_precision": ["off,ON"],
        "routing": ["off,expert"],
    }
    assert read_axes("tiny", dict.fromkeys(AXES) | texts) == {
        "model": ["tiny"],
        "r": [1, 2, 7, 8, 16],
        "targets": [("q", "v"), ("attn", "mlp"), ()],
        "frozen": [("layers.3", "norm, output")],
        "mixed_precision": [False, True],
        "routing": [None, "expert"],
    }
    assert read_fault("stall numel=3..5 unit='norm, output' ranks=0,1") == faults.stall(
        numel=range(3, 6), unit="norm, output", ranks=[0, 1]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--r 0", "--r: r must be an integer of at least 1"),
        ("--r 9..3", "put the smaller number first"),
        ("--r eight", "'eight' is not a number"),
        ("--r 1..999999999999", "over the limit"),
        ("--ranks 1", "fewer than 2 ranks"),
        ("--ranks 2,999", "over the limit of 256"),
        ("--targets atn", "unknown target 'atn'"),
        ("--targets qkv_proj", "or none for no LoRA"),
        ("--routing moe", "must be 'off', 'adapter' or"),
        ("--targets ,", "the value is empty"),
        ("--model nowhere", "--model: cannot read nowhere"),
        ("--mixed-precision maybe", "write on, off"),
        ("--boundary r", "needs several values of --r"),
        ("--boundary r --r 1..9 --depth 1,2", "one value of every other axis"),
        ("--grid --boundary r", "choose one"),
        ("--grid --r 1..999 --depth 1..999", "998001 configurations"),
        ("--grid --ranks 3 --replicas 2", "does not divide"),
        ("--ranks 3 --replicas 2", "does not divide"),
        ("--repeat 2", "does not apply to a random search"),
        ("--budget 0", "--budget must be more than 0"),
        ("--env NCCL_NET", "must look like"),
        ("--inject freeze", "start with one of"),
        ("--inject delay", "takes seconds="),
        ("--routing --backend fake", "runs only one"),
        ("--virtual-gpus --backend gloo", "does not go with --backend gloo"),
        ("--report a.py", "ends in .html or .json"),
        ("--out file/folder", "is a file"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(
    arguments, cause, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(["search", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_crashes_in_an_old_journal_are_told_apart_by_their_exception(tmp_path):
    path = Journal(tmp_path, "question", seed=1).path
    old = {"type": "probe", "case": "a", "outcome": "crash", "kind": "rank_error"}
    with path.open("a") as file:
        for message in ("torch.OutOfMemoryError: no room (on rank 0)", "KeyError (on rank 1)"):
            file.write("\n" + json.dumps(old | {"message": message}))
    Journal(tmp_path, "question", seed=1).add(
        TrialRecord("b", "crash", "rank_error", "x", exception="Y"), {}
    )
    earlier = Journal(tmp_path, "question", seed=1).earlier
    assert [record.exception for record in earlier] == ["OutOfMemoryError", "KeyError", "Y"]


def test_a_virtual_search_says_so_and_resumes_only_its_own_journal(search, tmp_path, monkeypatch):
    monkeypatch.setattr(_virtual, "obstacle", lambda: None)
    monkeypatch.setattr(devices, "nccl_obstacle", lambda *_, **__: None)
    unfinished = "--backend nccl --grid --r 1,2 --budget 1e-12 --report a.json --report a.html"

    def said(arguments, outcome):
        _, text = search(arguments, outcome)
        found = json.loads((tmp_path / "a.json").read_text())
        heading = (tmp_path / "a.html").read_text().partition("<h1>")[2].partition("</h1>")[0]
        labels = found["virtual"], "nccl on virtual GPUs" in text, "on virtual GPUs" in heading
        return [row["outcome"] for row in found["rows"]], set(labels)

    assert said(unfinished, "hang") == (["hang", "not run"], {False})
    assert said(f"{unfinished} --virtual-gpus", "pass") == (["pass", "not run"], {True})
    assert said(unfinished, "crash") == (["hang", "crash"], {False})
    (journal,) = tmp_path.glob("distrepro-search/search-virtual-*.jsonl")
    assert '"virtual":true' in journal.read_text()
