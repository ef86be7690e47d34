"""docs/commands.md lists every option, and no other."""

import re

import pytest
from folders import ROOT

from pytest_distrepro import cli, plugin

SECTIONS = re.findall(
    r"(?ms)^## `?(.*?)`?\n(.*?)(?=^## |\Z)", (ROOT / "docs/commands.md").read_text()
)
OPTION = re.compile(r"--\w[\w-]*")


def listed(heading):
    """Return the options in the first column of a section's table."""
    first_cells = re.findall(r"(?m)^\| (.*?) \| ", dict(SECTIONS)[heading])
    return set(OPTION.findall(" ".join(first_cells)))


def help_of(capsys, *command):
    with pytest.raises(SystemExit):
        cli.main([*command, "--help"])
    return capsys.readouterr().out


def test_pytests_options():
    parser = pytest.Parser(_ispytest=True)
    plugin.pytest_addoption(parser)
    options = parser.getgroup("distrepro").options
    assert listed("pytest") == {name for option in options for name in option.names()}


def test_every_commands_options(capsys):
    commands = re.findall(r"(?m)^    (\w+) ", help_of(capsys))
    assert "run" in commands
    for command in commands:
        flags = re.findall(r"(?m)^  (?:-\w, )?(--\w[\w-]*)", help_of(capsys, command))
        assert listed(f"distrepro {command}") == set(flags) - {"--help", "--json"}, command
