"""Describes the installed torch without importing it."""

from __future__ import annotations

import re
import runpy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

# Each release that the repros have passed on, with the CUDA that PyPI builds it for. The libraries
# use torch's C++ internals and CUDA's structures, so any other build first has to pass a self-test.
TRIED = {
    "2.11": "13.0",
    "2.12": "13.0",
    "2.13": "13.0",
    "2.14": "13.0",
    "2.15": "13.2",
    "2.16": "13.2",
}
REMEDY = f"pip install --force-reinstall 'torch=={list(TRIED)[-1]}.*'"

_OLDEST_TORCH = (2, 11)
_OLDEST_CUDA = (13, 0)


@dataclass(frozen=True)
class Torch:
    """An installed torch. `cuda` is the release of CUDA that it was built for, if any."""

    folder: Path
    version: str
    cuda: str | None

    def obstacle(self) -> str | None:
        """Say why virtual GPUs cannot be built for this torch, and what to do about it."""
        if not self.cuda:
            return (
                f"Virtual GPUs need a CUDA build of torch, though no GPU, and {self.version} is "
                f"not one: install PyPI's with `{REMEDY}`."
            )
        if _release(self.version) < _OLDEST_TORCH or _release(self.cuda) < _OLDEST_CUDA:
            return (
                "Virtual GPUs need torch 2.11 or later, built for CUDA 13 or later, and this is "
                f"{self.version} for CUDA {self.cuda}: run `{REMEDY}`."
            )
        if not all(folder.is_dir() for folder in self.header_folders()):
            return (
                "Virtual GPUs need the headers in the nvidia packages that PyPI's torch installs "
                f"beside itself: run `{REMEDY}`."
            )
        return None

    @property
    def has_been_tried(self) -> bool:
        """Whether it is in `TRIED`. Patch releases count, but nightlies and candidates do not."""
        final = re.fullmatch(r"(\d+\.\d+)\.\d+(\+\w+)?", self.version)
        return final is not None and TRIED.get(final[1]) == self.cuda

    def header_folders(self) -> list[Path]:
        assert self.cuda
        nvidia = self.folder.parent / "nvidia"
        toolkit = nvidia / f"cu{_release(self.cuda)[0]}"
        return [self.folder / "include", toolkit / "include", nvidia / "nccl" / "include"]


def find_torch() -> Torch:
    spec = find_spec("torch")
    assert spec, "torch is a dependency"
    folder = Path(str(spec.origin)).parent
    facts = runpy.run_path(str(folder / "version.py"))
    return Torch(folder, facts["__version__"], facts["cuda"])


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
