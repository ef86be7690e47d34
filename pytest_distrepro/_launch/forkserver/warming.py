"""Work that a template does once, so that each of its forks has less to do.

Each piece is put off until it is likely to pay, because a session of one small test would
otherwise spend longer preparing than running.
"""

from __future__ import annotations

import ctypes
import mmap
import re
import sys
from importlib import import_module
from pathlib import Path

import psutil

from ..._model.frames import is_library

_MADV_COLLAPSE = 25  # Since Linux 6.1. An older one refuses it, which does no harm.
_HUGE_PAGE = 2 << 20
_OUR_FOLDER = f"{Path(__file__).parents[2]}/"
_FOR_TRAINING = ("torch.distributed.tensor", "torch.distributed.fsdp", "torch._dynamo")
# Source that has none of these words is unlikely to train a model.
_TRAINING_WORDS = re.compile(
    rb"\bnn\b|optim|backward|checkpoint|compile|shard|fsdp|lora|model|train|DTensor|Original"
)


def import_for_training() -> None:
    for name in _FOR_TRAINING:
        import_module(name)


class TrainingDemand:
    """Tells a template whether its ranks will need DTensor, FSDP and dynamo.

    Optimizers import dynamo on first use, and the three together take over half as long as torch. A
    template should import them once for all ranks, but only for tests that train. It guesses from
    the user's source. If a rank then imports one all the same, the template learns of it through a
    byte of shared memory, so a wrong guess slows down only one world.
    """

    def __init__(self) -> None:
        self._was_imported = mmap.mmap(-1, 1)
        self._files_read: set[str] = set()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Note an import, in the template or in any of its forks, and leave it to other finders."""
        if name in _FOR_TRAINING:
            self._was_imported[0] = 1

    def was_missed(self) -> bool:
        """Return whether a rank has had to import any of them for itself."""
        return bool(self._was_imported[0]) and not sys.modules.keys() >= set(_FOR_TRAINING)

    def is_likely(self) -> bool:
        """Return whether any of the user's modules that are new since the last call may train."""
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(file, str) or file in self._files_read:
                continue
            self._files_read.add(file)
            if not is_library(file) and not file.startswith(_OUR_FOLDER) and _may_train(file):
                return True
        return False


def _may_train(file: str) -> bool:
    try:
        return bool(_TRAINING_WORDS.search(Path(file).read_bytes()))
    except OSError:
        return False


def fill_caches() -> None:
    """Make the slow first calls that every rank would otherwise make for itself."""
    import torch.distributed as dist

    from ..._model.backends import GLOO, NCCL
    from ..._record import environment

    # torch searches every installed package for a backend, on its first use in a process.
    for backend in (GLOO, NCCL):
        if dist.is_backend_available(backend.name):
            dist.BackendConfig(dist.Backend(backend.name))
    environment.describe(environment.Hints())


def use_huge_pages() -> None:
    """Move the heap to huge pages.

    A fork copies the page tables and an exit frees them, and huge pages need 512 times fewer.
    """
    advise = ctypes.CDLL(None).madvise
    regions = psutil.Process().memory_maps(grouped=False)
    for region in regions:
        if region.path in ("[heap]", "[anon]") and region.anonymous >= _HUGE_PAGE:
            start, end = (int(address, 16) for address in region.addr.split("-"))
            advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
