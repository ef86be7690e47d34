"""The tutorial's files and commands do what it says."""

import re

from folders import ROOT

from pytest_distrepro.cli import main

PAGE = (ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_from_the_hang_to_passing_tests(
    tmp_path, monkeypatch, capsys, warm_starts, run_warm_pytest
):
    script, reproducer, fix, own_test = blocks("py")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(script)

    assert main(["run", "--ranks=3", "--seed=869054", "--emit=tests", "train.py"]) == 1
    printed = re.sub(r"collective #\d+", "", capsys.readouterr().out)
    for shown in blocks("text"):
        assert re.sub(r"collective #\d+", "", shown) in printed
    assert reproducer in (tmp_path / "tests/test_train_collective_mismatch.py").read_text()

    (tmp_path / "train.py").write_text(script.replace("    for batch", f"{fix}    for batch"))
    (tmp_path / "tests/test_training.py").write_text(own_test)
    (tmp_path / "pytest.ini").write_text(blocks("ini")[0])
    session = run_warm_pytest(tmp_path, "tests")
    assert [result.outcome for result in session.results.values()] == ["passed"] * 3, session.output
