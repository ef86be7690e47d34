"""Runs `tests/cpp` under the address and the thread sanitizer: python sweeps/sanitizers.py [WORD]

Those test the virtual device's library with no torch in the process. WORD chooses the tests whose
names contain it. The objects are kept in the cache, so a second run compiles only what has changed.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_distrepro._model.errors import InputError
from pytest_distrepro._virtual import build
from pytest_distrepro._virtual.installation import find_torch

TESTS = Path(__file__).parents[1] / "tests" / "cpp"
SANITIZERS = ("address,undefined", "thread")


def compile_tests(sanitizer, program):
    folder = build.cache_root() / "sanitizers"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / build.LOG).unlink(missing_ok=True)
    compiler = build.Build(find_torch(), folder)
    flags = f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-O0"
    tests = "".join(f'#include "{file}"\n' for file in sorted(TESTS.glob("*.cpp")))
    objects = [compiler.compile(unit, *flags) for unit in (*build.device_units(), tests)]
    compiler.run_compiler([*flags, *objects, "-o", str(program), "-ldl"])


def passes(sanitizer):
    print(f"-fsanitize={sanitizer}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "tests")
        compile_tests(sanitizer, program)
        # Older sanitizers cannot start under the address randomization of newer kernels.
        command = ["setarch", "--addr-no-randomize", program, *sys.argv[1:]]
        settings = {"TSAN_OPTIONS": "halt_on_error=1"}
        return subprocess.run(command, env=os.environ | settings).returncode == 0


if __name__ == "__main__":
    try:
        results = [passes(sanitizer) for sanitizer in SANITIZERS]
    except InputError as error:
        sys.exit(str(error))
    sys.exit(not all(results))
