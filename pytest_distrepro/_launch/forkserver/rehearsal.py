"""Work that a template does once, so that each of its forks has less to do."""

from __future__ import annotations

import ctypes

import psutil

_MADV_COLLAPSE = 25  # Since Linux 6.1. An older one refuses it, which does no harm.
_HUGE_PAGE = 2 << 20


def fill_caches() -> None:
    """After each import of the user's."""
    import torch.distributed as dist

    from ..._model.backends import GLOO, NCCL
    from ..._record import environment

    # torch searches every installed package for a backend, on its first use in a process.
    for backend in (GLOO, NCCL):
        if dist.is_backend_available(backend.name):
            dist.BackendConfig(dist.Backend(backend.name))
    environment.describe(environment.Hints())


def use_huge_pages() -> None:
    """A fork copies the page tables, and an exit frees them. Huge pages have 512 times fewer."""
    advise = ctypes.CDLL(None).madvise
    regions = psutil.Process().memory_maps(grouped=False)
    for region in regions:
        if region.path in ("[heap]", "[anon]") and region.anonymous >= _HUGE_PAGE:
            start, end = (int(address, 16) for address in region.addr.split("-"))
            advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
