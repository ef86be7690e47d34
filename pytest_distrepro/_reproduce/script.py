"""Writes a regression test that runs the user's own script with the arguments that failed."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .._model.spec import WorldSpec
from .._rank.bodies import Module, Program
from .._report.prose import text_of
from .confirm import Reproducer, Symptom, confirm_tests
from .files import description, failing_on, file_text, pinned_world, write_source
from .source import Project, SourceWriter
from .variables import is_secret, python_path_within, with_inherited


class ScriptRepro(NamedTuple):
    """A failed run of a script, to write a reproducer for."""

    program: Program
    spec: WorldSpec
    symptom: Symptom
    environment: Mapping[str, Any]  # The versions and variables that a rank reported.


def write_script_tests(repros: Sequence[ScriptRepro], folder: Path) -> list[Reproducer]:
    """Write a test for each run, and run each once to see that it fails in the same way."""
    secrets: dict[str, str] = {}
    expected = {}
    for repro in repros:
        path = _write(repro, folder, secrets)
        expected[path] = repro.symptom
    largest = max((repro.spec for repro in repros), key=lambda spec: spec.size)
    variables = {name: secret for secret, name in secrets.items()}
    return confirm_tests(expected, largest, Path.cwd(), variables)


def _write(repro: ScriptRepro, folder: Path, secrets: dict[str, str]) -> Path:
    """Write one test, and return its path.

    An argument that looks like a secret is read from a variable instead. `secrets` gains that
    argument, with the variable's name.
    """
    program = repro.program
    spec = with_inherited(repro.spec, [_main_file(program)])
    spec = failing_on(repro.symptom, spec)
    script, root, places = _project_roots(program, folder.resolve())
    source = SourceWriter(project=Project(root, "SCRIPT.root"))
    shown, code = [], []
    for argument in map(_portable, program.arguments):
        if any(is_secret("", part) for part in argument.split("=")):
            variable = secrets.setdefault(argument, f"SECRET_ARGUMENT_{len(secrets) + 1}")
            shown.append(f'"${variable}"')
            code.append(f"os.environ[{variable!r}]")
        else:
            shown.append(shlex.quote(argument))
            code.append(source.value(argument))
    command = " ".join([shlex.quote(script), *shown])
    stem = Path(script).stem
    if isinstance(program, Module):
        command = f"-m {command}"
        stem = script
    name = re.sub(r"[^A-Za-z0-9]", "_", stem)
    name = f"test_{name}_{repro.symptom.kind}"
    test = text_of(
        "python/script_test.py.jinja",
        source=source,
        spec=spec,
        name=name,
        script=script,
        places=places,
        arguments=code,
        world=pinned_world(replace(spec, init=True)),
    )
    title = f"Runs this on {spec.size} ranks, and passes once it has no fault:\n    {command}"
    text = file_text(description(title, spec, repro.symptom, repro.environment), source, test)
    subject = repr((command, spec.size, spec.backend, spec.env, spec.faults, spec.virtual))
    return write_source(folder, name, text, subject)


def _main_file(program: Program) -> Path:
    if isinstance(program, Module):
        return Path(*program.name.split(".")).with_suffix(".py")
    return program.path


def _project_roots(program: Program, folder: Path) -> tuple[str, Path, dict[str, Any]]:
    """Return the script's name, the project's root, and how `OriginalScript` finds both again."""
    root = cwd = Path.cwd()
    places: dict[str, Any] = {}
    if isinstance(program, Module):
        script = program.name
    else:
        path = program.path.absolute()
        path = path.parent.resolve() / path.name
        # What holds both files moves as one, even if the command was given from outside it.
        common = Path(os.path.commonpath([path.parent, folder]))
        if common.is_relative_to(cwd) or not path.is_relative_to(cwd):
            root = common
        script = path.relative_to(root).as_posix()
    places["roots"] = [os.path.relpath(root, folder)]
    if entries := python_path_within(cwd):
        places["python_path"] = [os.path.relpath(entry, root) for entry in entries]
    if root != cwd:
        places["cwd"] = os.path.relpath(cwd, root)
    if isinstance(program, Module):
        places["module"] = True
    return script, root, places


def _portable(argument: str) -> str:
    """Return an argument with a path in the current folder made relative.

    In /home/me/project, "--data=/home/me/project/a" becomes "--data=./a", which also holds in
    another checkout.
    """
    cwd = Path.cwd()
    option, equals, value = "", "", argument
    if not argument.startswith("/"):
        option, equals, value = argument.partition("=")
    if cwd != cwd.parent and value.startswith(f"{cwd}/"):
        return f"{option}{equals}.{value.removeprefix(str(cwd))}"
    return argument
