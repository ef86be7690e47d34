"""What a fresh interpreter must not need to import."""

import json
import subprocess
import sys

from folders import DATA
from sessions import run_pytest

LOGS = DATA / "logs"
SAMPLE = (LOGS / "slurm_progress_bar.log").read_bytes()


def test_standard_input_needs_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None; from pytest_distrepro.cli import main;"
        " sys.exit(main(['explain', '--json', '-']))"
    )
    done = subprocess.run([sys.executable, "-c", script], input=SAMPLE, capture_output=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["version"]) == (1, 1)
    assert [(f["kind"], f["culprits"], f["proven"]) for f in result["findings"]] == [
        ("missing_rank", [2], False)
    ]


def test_cases_and_strategies_load_without_torch():
    code = "import sys, pytest_distrepro.strategies; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_loading_imports_nothing_heavy():
    code = "import sys, pytest_distrepro.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "hypothesis", "numpy", "psutil"} & set(loaded)


SMALL_TESTS = """
import importlib, os, sys
import pytest

SLOW = os.environ["SLOW"].split()

@pytest.mark.dist
def test_is_spared_the_import():
    assert not sys.modules.keys() & SLOW
    wrapper = importlib.import_module(SLOW[0]).FullyShardedDataParallel
    assert hasattr(wrapper.__init__, "__wrapped__"), "it is not hooked"

@pytest.mark.dist
def test_has_it_once_a_rank_needed_it():
    assert sys.modules.keys() >= set(SLOW)
"""


def test_a_template_imports_what_training_needs_only_on_demand(tmp_path):
    (tmp_path / "test_small.py").write_text(SMALL_TESTS)
    # In the file itself, these names would be taken for a sign of training.
    slow = "torch.distributed.fsdp torch.distributed.tensor torch._dynamo"
    session = run_pytest(tmp_path, SLOW=slow)
    assert [result.outcome for result in session.results.values()] == ["passed"] * 2, session.output
