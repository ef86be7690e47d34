"""What a fresh interpreter must not need to import."""

import json
import subprocess
import sys

from folders import DATA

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
