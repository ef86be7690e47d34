"""The source of a LoRA case's reproducers: a pytest file, and a script that needs only torch."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from .._model.findings import Kind
from .._model.spec import WorldSpec
from ..lora import LoraCase
from ..lora._geometry import BUILT_IN, read_config
from .files import Diagnosis, pinned_variables, pinned_world, unpinned_text, versions_text
from .source import Brackets, Source, call, docstring, flat, laid_out, prefixed

_INDENT = "    "
_SCRIPT_IMPORTS = {
    "import zlib\n": "import os\nimport zlib\n",
    "from functools import": "from datetime import timedelta\nfrom functools import",
}
_SCRIPT_MAIN = """\
def main() -> None:
    for name, value in VARIABLES.items():
        os.environ.setdefault(name, value)
    device = None
    if BACKEND == "nccl":
        index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group(BACKEND, timeout=timeout, device_id=device)
    if dist.get_world_size() != PLAN.world_size:
        raise SystemExit(f"Start {PLAN.world_size} ranks, not {dist.get_world_size()}.")
    model = build_llama(PLAN)
    loss = STEP(model)
    print(f"rank {dist.get_rank()} finished with loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
"""
_BALANCED_STEP = '''\
def balanced_step(model: nn.Module) -> Tensor:
    """Fail if the last backward pass gathers a unit and does not reduce-scatter it."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profile:
        loss = train_step(model)
    gathered, scattered, in_backward = set(), set(), False
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        label, _, unit = event.name.removesuffix(")").partition(" (")
        if label == "FSDP::root_pre_forward":
            gathered, scattered, in_backward = set(), set(), False
        elif label == "FSDP::pre_backward":
            in_backward = True
        elif label == "FSDP::all_gather" and in_backward:
            gathered.add(unit)
        elif label == "FSDP::post_backward_reduce":
            scattered.add(unit)
    if owed := sorted(gathered - scattered):
        raise AssertionError(f"all-gathered in backward with no reduce-scatter: {owed}")
    return loss
'''


@dataclass(frozen=True)
class LoraRepro:
    """A case to write reproducers for."""

    case: LoraCase
    spec: WorldSpec
    diagnosis: Diagnosis | None = None  # How it fails here. None: it is expected to pass here.
    about: str = ""  # A paragraph for the docstring.
    sends: tuple[str, int] | None = None  # An op and input size that the test asserts are sent.
    allow_frozen: bool = True
    environment: Mapping[str, Any] = field(default_factory=dict)  # As a rank reported it.

    @property
    def name(self) -> str:
        what = self.diagnosis.kind if self.diagnosis else "message"
        return f"lora_{what}_r{self.case.r}_on_{self.spec.size}_ranks"

    @property
    def has_script(self) -> bool:
        return self.case.model in BUILT_IN and self.spec.backend != "fake"

    @property
    def is_imbalance(self) -> bool:
        return self.diagnosis is not None and self.diagnosis.kind == Kind.UNIT_IMBALANCE

    def pytest_source(self) -> str:
        source = Source()
        case = source.value(self.case)
        assert isinstance(case, Brackets)
        shown = {"r": self.case.r, "targets": self.case.targets}
        others = [item for item in case.items if flat(item).partition("=")[0] not in shown]
        items = [prefixed(f"{name}=", source.value(value)) for name, value in shown.items()]
        constants, fixtures, body = [], ["collectives"], []
        if self.case.model not in BUILT_IN:  # Its path means nothing on another machine.
            config = source.value(read_config(self.case.model))
            constants = [laid_out(prefixed("CONFIG = ", config))]
            fixtures.append("tmp_path")
            body = [f'(tmp_path / "config.json").write_text({source.use("json")}.dumps(CONFIG))']
            others = ["model=tmp_path" if flat(o).startswith("model=") else o for o in others]
        statements = [
            *body,
            prefixed("case = ", case._replace(items=(*items, *others))),
            "lora.train_step(lora.build(case))",
        ]
        if self.sends:
            sent = "{(record.op, record.numel_in) for record in collectives}"
            statements += [f"sent = {sent}", f"assert {flat(source.value(self.sends))} in sent"]
        if self.is_imbalance:
            option = "allow_frozen=True" if self.allow_frozen else ""
            statements.append(f"collectives.assert_units_balanced({option})")
        marker = call(f"@{source.use('pytest')}.mark.dist", **pinned_world(self.spec, source))
        test = [
            laid_out(marker),
            laid_out(call(f"def test_{self.name}", *fixtures), suffix=":"),
            *(laid_out(statement, _INDENT) for statement in statements),
        ]
        head = "\n\n".join([self._docstring(), source.imports(), *constants])
        return "\n".join([head, "", "", *test, ""])

    def script_source(self) -> str:
        spec, source = self.spec, Source()
        plan = {name: source.value(value) for name, value in self.case._plan(spec.size).items()}
        settings = {
            "PLAN": call("Plan", **plan),
            "BACKEND": source.value(spec.backend),
            "TIMEOUT": source.value(spec.timeout),
            "VARIABLES": source.value(pinned_variables(spec)),
        }
        reference = files("pytest_distrepro.lora").joinpath("_reference.py").read_text("utf-8")
        model = reference.partition('"""\n\n')[2]
        for old, new in _SCRIPT_IMPORTS.items():
            model = model.replace(old, new, 1)
        variables = "".join(
            f"{shlex.quote(name)}={shlex.quote(v)} " for name, v in pinned_variables(spec).items()
        )
        usage = f"{_INDENT}{variables}torchrun --standalone --nproc-per-node {spec.size} THIS_FILE"
        faults = "The script injects no fault of its own." if spec.faults else ""
        parts = [
            f"{self._docstring('It needs only torch:', usage, faults)}\n\n{model}",
            *[_BALANCED_STEP] * self.is_imbalance,
            "".join(f"{laid_out(prefixed(f'{k} = ', code))}\n" for k, code in settings.items()),
            _SCRIPT_MAIN.replace("STEP", "balanced_step" if self.is_imbalance else "train_step"),
        ]
        return "\n\n".join(parts)

    def _docstring(self, *usage: str) -> str:
        title = f"One training step of LoRA under FSDP2, on {self.spec.size} ranks."
        diagnosis = self.diagnosis.excerpt if self.diagnosis else ""
        return docstring(
            title,
            *usage,
            self.about,
            diagnosis,
            unpinned_text(self.spec),
            versions_text(self.environment),
        )
