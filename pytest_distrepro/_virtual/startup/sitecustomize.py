"""Python runs this as it starts. It prepares for torch's import, and then runs the user's own.

Any interpreter may inherit this folder, so nothing in it imports the rest of the package.
"""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _run_the_shadowed_module() -> None:
    # Another installation's copy of this folder may be on the path too.
    others = [entry for entry in sys.path if not Path(entry, "distrepro_virtual").is_dir()]
    spec = PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


importlib.import_module("distrepro_virtual").watch_imports()
_run_the_shadowed_module()
