"""Reproducers are written as ruff would have them."""

import ast
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import pathlib
import subprocess
import sys

import numpy
import torch

from pytest_distrepro import faults
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._reproduce.confirm import Symptom
from pytest_distrepro._reproduce.files import file_text
from pytest_distrepro._reproduce.lora import LoraRepro
from pytest_distrepro._reproduce.source import SourceWriter
from pytest_distrepro.lora import LoraCase

THIS = sys.modules[__name__]
DOUBLE = lambda x: 2 * x  # noqa: E731
Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Options:
    size: object = 1
    parts: tuple = ()


class Plain:
    def __init__(self, size):
        self.size = size

    def __eq__(self, other):
        return self.size == other.size


VALUES = [
    *(set(), {1, "a"}, frozenset({(1,)}), range(1, 9, 2), slice(1, None), 1 + 2j, bytearray(b"'")),
    *(1e100, "'\"'\n", [("x" * 60,), ("y" * 90,)], collections.OrderedDict(a=1), len, int),
    *(Colour.RED, Point(1, [2]), Options(True, (1,)), Options(), Plain(3), DOUBLE),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), pathlib.PurePosixPath("/a b/c")),
    *(datetime.timedelta(3), datetime.date(2020, 1, 2), numpy.float32(0.1)),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), torch.nn.Linear, torch.relu),
    faults.stall(op="reduce_scatter", numel=range(3, 9), when_env={"A": None}),
    faults.delay(0, ranks=0),
    LoraCase(r=3, targets=(), frozen=["norm, output"], routing="expert"),
]


def ruff(folder, *command):
    done = subprocess.run(
        [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache"],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_values_are_laid_out_as_ruff_would(tmp_path):
    source = SourceWriter(THIS, "home")
    code = "".join(f"value = {source.value(value)}\n" for value in VALUES)
    (tmp_path / "values.py").write_text(file_text("Values.", source, code))
    ruff(tmp_path, "format", "--diff")


def test_lora_reproducers_are_clean_and_stand_alone(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = {**sizes, "intermediate_size": 8, "vocab_size": 16, "model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stall = faults.stall(op="reduce_scatter", numel=range(419840, 1055233))
    spec = WorldSpec(8, env={"NCCL_NET": "a b", "HF_TOKEN": "made-up"}, faults=(stall,))
    symptom = Symptom("unit_imbalance", 'says """\\\n\n  ' + "word " * 40)
    case = LoraCase(model="agpt-2b", activation_checkpointing=True, frozen=["layers.0"])
    built_in = LoraRepro(case, spec, symptom, sends=("reduce_scatter", 419840))
    own = LoraRepro(LoraCase(model=tmp_path), spec)

    (tmp_path / "test_built_in.py").write_text(built_in.pytest_source())
    (tmp_path / "test_own.py").write_text(own.pytest_source())
    (tmp_path / "script.py").write_text(built_in.script_source())
    ruff(tmp_path, "format", "--diff")
    ruff(tmp_path, "check", "--extend-select=I,E501")

    assert str(tmp_path) not in own.pytest_source()
    assert not own.has_script
    for text in (built_in.pytest_source(), built_in.script_source()):
        assert '"NCCL_NET": "a b"' in text
        assert "set it yourself: HF_TOKEN" in text
        assert "made-up" not in text
    nodes = list(ast.walk(ast.parse(built_in.script_source())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [node.names[0].name for node in nodes if isinstance(node, ast.Import)]
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"torch"}
