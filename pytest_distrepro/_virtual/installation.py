"""What is known about the installed torch without importing it."""

from __future__ import annotations

import runpy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

# The libraries use torch's C++ internals and CUDA's structures, which change between releases.
TRIED_TORCH = ("2.14", "2.16")
TRIED_CUDA = "13"
_REMEDY = "pip install --force-reinstall torch==2.14.1"


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda: str | None

    def obstacle(self) -> str | None:
        if not self.cuda:
            return (
                f"Virtual GPUs need a CUDA build of torch, though no GPU, and {self.version} is "
                f"not one: install PyPI's with `{_REMEDY}`."
            )
        release = ".".join(self.version.split(".")[:2])
        if release not in TRIED_TORCH or self.cuda.partition(".")[0] != TRIED_CUDA:
            return (
                f"Virtual GPUs have been tried on torch {', '.join(TRIED_TORCH)} with CUDA "
                f"{TRIED_CUDA}, not on {self.version} with CUDA {self.cuda}: run `{_REMEDY}`."
            )
        if not all(folder.is_dir() for folder in self.header_folders()):
            return (
                "Virtual GPUs need the headers in the nvidia packages that PyPI's torch installs "
                f"beside itself: run `{_REMEDY}`."
            )
        return None

    def header_folders(self) -> list[Path]:
        nvidia = self.folder.parent / "nvidia"
        return [self.folder / "include", nvidia / "cu13" / "include", nvidia / "nccl" / "include"]


def find_torch() -> Torch:
    spec = find_spec("torch")
    assert spec, "torch is a dependency"
    folder = Path(str(spec.origin)).parent
    facts = runpy.run_path(str(folder / "version.py"))
    return Torch(folder, facts["__version__"], facts["cuda"])
