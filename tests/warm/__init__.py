"""A `python` that has torch imported already, which saves each process three seconds.

Its processes are real, and import pytest and this project afresh. But they are the server's
children, hear no signals, and ignore variables that are read at start-up, such as LD_PRELOAD and
PYTHONPATH. So tests of imports, signals and process trees use the real one.

There is a server for each of the two hash seeds that templates get by default. A process that asks
for any other seed gets the first.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).parent
# More threads would not survive a fork.
VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@contextmanager
def python():
    """Yields the path to run in place of `sys.executable`."""
    with tempfile.TemporaryDirectory(prefix="warm-") as folder:  # A socket's path must be short.
        client = Path(folder, "python")
        client.write_text(f"#!{sys.executable} -IS\n{(HERE / 'client.py').read_text()}")
        client.chmod(0o700)
        # Here its frames count as Python's own, and not as a user's, in the stacks of ranks.
        library = Path(folder, "lib", "python3")
        library.mkdir(parents=True)
        script = shutil.copy(HERE / "server.py", library)
        with ExitStack() as servers:
            for seed in ("1", "2"):
                server = subprocess.Popen(
                    [sys.executable, "-P", script, client.with_name(f"socket-{seed}")],
                    env=os.environ | VARIABLES | {"PYTHONHASHSEED": seed},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
                assert servers.enter_context(server).stdout.readline() == b"listening\n"
            yield str(client)
