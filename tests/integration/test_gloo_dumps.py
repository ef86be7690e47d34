"""Flight-recorder dumps that real gloo ranks have just written."""

import shutil
import subprocess

import pytest
import torch
from folders import DATA
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_distrepro._model.errors import InputError
from pytest_distrepro._postmortem.diagnosis import explain
from pytest_distrepro._postmortem.reading import read_runs

SHOWS_FAILED_CALLS = torch.__version__ >= "2.16"  # Earlier, a call that timed out looks finished.
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def gloo(tmp_path_factory, warm_python):
    folder = tmp_path_factory.mktemp("gloo")
    maker = DATA / "make_dumps.py"
    subprocess.run([warm_python, maker, folder], check=True, timeout=300)
    return folder


def only_run(*paths, ranks=None):
    ((_, run),) = read_runs(paths, ranks)
    return run


def verdicts(*paths, ranks=None):
    return [(f.kind, f.culprits, f.proven) for f in explain(only_run(*paths, ranks=ranks))]


@pytest.mark.parametrize("pattern", ["rank_?", "*.json", "*"])
@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("healthy", []),
        ("wrapped_healthy", []),
        ("mismatch", [("collective_mismatch", (2,), True)]),
        ("wrapped_missing", [("missing_rank", (1,), True)]),
        ("subgroup_missing", [("missing_rank", (), True)]),
        ("timed_out", [("missing_rank", (3,), SHOWS_FAILED_CALLS)]),
    ],
)
def test_real_gloo_dumps(gloo, scenario, pattern, expected):
    assert verdicts(*(gloo / scenario).glob(pattern)) == expected


def test_a_pickle_gives_the_users_line(gloo):
    (finding,) = explain(only_run(gloo / "mismatch"))
    assert finding.sections[0].title == "group default, collective #4"
    assert finding.line.function == "mismatch"


def test_subgroups_get_their_members_back(gloo):
    groups = only_run(gloo / "healthy").groups.values()
    assert sorted(group.ranks for group in groups) == [(0, 1), (0, 1, 2, 3), (2, 3)]


def test_a_rank_without_a_dump_is_only_a_suspect(gloo):
    others = (gloo / "wrapped_missing").glob("rank_[023]")
    assert verdicts(*others) == [("missing_rank", (1,), False)]
    assert verdicts(*(gloo / "healthy").glob("rank_[023]")) == []


def test_a_truncated_dump_is_left_out_and_never_passes_for_healthy(gloo, tmp_path):
    for scenario in ("mismatch", "healthy"):
        (tmp_path / scenario).mkdir()
        for file in (gloo / scenario).glob("rank_?"):
            size = 900 if file.name == "rank_3" else None
            (tmp_path / scenario / file.name).write_bytes(file.read_bytes()[:size])
    (finding,) = explain(only_run(tmp_path / "mismatch"))
    assert finding.culprits == (2,)
    assert any("rank_3 is not a readable" in note for note in finding.notes)
    with pytest.raises(InputError, match="rank_3 is not a readable"):
        read_runs([tmp_path / "healthy"])


def test_an_empty_dump_still_counts_as_a_rank(gloo, tmp_path):
    for file in (gloo / "wrapped_missing").glob("rank_[023]"):
        shutil.copy(file, tmp_path)
    (tmp_path / "rank_1").touch()
    (finding,) = explain(only_run(tmp_path))
    assert (finding.culprits, finding.proven) == ((1,), False)
    assert "rank_1 is empty" in finding.notes[-1]


def test_folders_of_nodes_join_and_folders_of_runs_do_not(gloo, tmp_path):
    for rank in range(4):
        (node := tmp_path / f"node{rank // 2}").mkdir(exist_ok=True)
        shutil.copy(gloo / "mismatch" / f"rank_{rank}", node)
    assert verdicts(tmp_path) == [("collective_mismatch", (2,), True)]
    assert len(read_runs([gloo])) == 6


@seeded
@given(data=st.data(), suffix=st.sampled_from(["", ".json"]))
def test_a_corrupted_dump_never_crashes_or_hides_the_others(gloo, tmp_path_factory, data, suffix):
    content = bytearray((gloo / "mismatch" / f"rank_3{suffix}").read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 127))
    (damaged := tmp_path_factory.getbasetemp() / "rank_3").write_bytes(content)
    try:
        said = explain(only_run(*sorted((gloo / "mismatch").glob("rank_[012]")), damaged))[0].kind
    except InputError as error:
        said = "refused" if "\n" not in str(error) else None
    assert said in ("collective_mismatch", "refused")
