"""Writes a LoRA case's reproducers: a pytest file, and a script that needs only torch."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from .._launch.launcher import Launcher
from .._model.findings import Kind
from .._model.spec import WorldSpec
from .._report.prose import text_of
from ..lora import LoraCase
from ..lora._config import read_config
from ..lora._geometry import BUILT_IN
from .confirm import Reproducer, Symptom, confirm_script, confirm_tests
from .files import description, file_text, pinned_variables, pinned_world, write_source
from .source import SourceWriter


@dataclass(frozen=True)
class LoraRepro:
    """A case to write reproducers for."""

    case: LoraCase
    spec: WorldSpec
    symptom: Symptom | None = None  # How it fails here, or None if it should pass here.
    about: str = ""  # A paragraph for the docstring.
    sends: tuple[object, object] | None = None  # An op and input size that must be sent.
    allow_frozen: bool = True
    environment: Mapping[str, Any] = field(default_factory=dict)  # What a rank reported.

    @property
    def name(self) -> str:
        what = self.symptom.kind if self.symptom else "message"
        return f"lora_{what}_r{self.case.r}_on_{self.spec.size}_ranks"

    @property
    def has_script(self) -> bool:
        return self.case.model in BUILT_IN and not self.spec.semantics.simulated

    @property
    def is_imbalance(self) -> bool:
        return self.symptom is not None and self.symptom.kind == Kind.UNIT_IMBALANCE

    def pytest_source(self) -> str:
        """Return the test. It holds a transformers model's config, and not the path of one."""
        arguments = {name: repr(value) for name, value in self.case._shown_fields().items()}
        config = None
        if self.case.model not in BUILT_IN:
            config = read_config(self.case.model)
            arguments["model"] = "tmp_path"
        return self._filled(
            "python/lora_test.py.jinja",
            world=pinned_world(self.spec),
            config=config,
            arguments=", ".join(f"{name}={code}" for name, code in arguments.items()),
        )

    def script_source(self) -> str:
        """Return the script, which holds a copy of `lora/_reference.py`."""
        reference = files("pytest_distrepro.lora").joinpath("_reference.py").read_text("utf-8")
        model = reference.partition('"""\n\n')[2]  # This leaves out its docstring.
        variables = pinned_variables(self.spec)
        command = [f"{shlex.quote(name)}={shlex.quote(text)}" for name, text in variables.items()]
        command.append(f"torchrun --standalone --nproc-per-node {self.spec.size} THIS_FILE")
        plan = self.case._plan(self.spec.size)
        return self._filled(
            "python/lora_script.py.jinja",
            " ".join(command),
            model=model,
            plan=plan,
            variables=variables,
        )

    def _filled(self, template: str, command: str = "", **values: Any) -> str:
        source = SourceWriter()
        code = text_of(template, repro=self, spec=self.spec, source=source, **values)
        title = text_of("lora_title.txt.jinja", repro=self, command=command)
        about = description(
            title, self.spec, self.symptom, self.environment, is_script=bool(command)
        )
        return file_text(about, source, code)


def write_reproducers(
    repros: Sequence[LoraRepro], folder: Path, launcher: Launcher, *, confirm: bool = True
) -> list[Reproducer]:
    """Write a pytest file for each case and, if its model is built in, a script as well."""
    tests, scripts = {}, {}
    for repro in repros:
        spec = repro.spec
        subject = repr((repro.case, spec.size, spec.backend, spec.env, spec.faults, repro.sends))
        if spec.virtual:  # It must not replace what real GPUs showed.
            subject += " virtual"
        path = write_source(folder, f"test_{repro.name}", repro.pytest_source(), subject)
        tests[path] = repro.symptom
        if repro.has_script:
            scripts[write_source(folder, repro.name, repro.script_source(), subject)] = repro
    if not confirm or not repros:
        return [Reproducer(path, False, "it was not run") for path in (*tests, *scripts)]
    largest = max((repro.spec for repro in repros), key=lambda spec: spec.size)
    written = confirm_tests(tests, largest)
    for path, repro in scripts.items():
        written.append(confirm_script(path, repro.symptom, repro.spec, launcher))
    return written
