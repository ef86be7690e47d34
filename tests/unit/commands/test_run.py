"""`distrepro run` refuses bad input before it starts a rank."""

import sys

from pytest_distrepro.cli import main


def test_run_command_refuses_bad_input(tmp_path, capsys):
    assert main(["run", str(tmp_path / "absent.py")]) == 2
    assert main(["run", "-m", "absent.train"]) == 2
    assert main(["run", "--ranks", "0", sys.executable]) == 2
    assert main(["run", "--repeat", "0", sys.executable]) == 2
    assert [line.split(": ")[1][:14] for line in capsys.readouterr().err.splitlines()] == [
        "no such script",
        "no such module",
        "ranks must be ",
        "--repeat must ",
    ]
