"""Words for what kind of cards a run had, and how full they got."""

from __future__ import annotations

from collections import defaultdict

from ..._model.run import Run
from ..._model.text import ranks_text

SKIPPED_CHECKS = (
    "Large tensors had no values, so the checks that need them were skipped: replicas were not"
    " compared, nor checked for training or for NaN."
)
PEAKS_LEAVE_OUT = (
    "That leaves out the CUDA context, NCCL's buffers, some kernels' workspaces, and what the"
    " allocator caches."
)
_MOST_PEAKS = 4


def cards_text(run: Run) -> str:
    return "weightless virtual GPUs" if run.weightless else "virtual GPUs"


def peaks_text(run: Run) -> str | None:
    """Return a sentence with each rank's peak on its card, the highest first, if any is known."""
    known = [log for log in run.ranks if log.peak_gpu_bytes]
    ranks_at: dict[str, list[int]] = defaultdict(list)
    for log in sorted(known, key=lambda log: log.peak_gpu_bytes or 0, reverse=True):
        ranks_at[_size_text(log.peak_gpu_bytes or 0)].append(log.rank)
    if not ranks_at:
        return None
    peaks = [f"{size} on {ranks_text(sorted(ranks))}" for size, ranks in ranks_at.items()]
    if len(peaks) > _MOST_PEAKS:
        peaks[_MOST_PEAKS:] = ["less on the others"]
    return f"Peak allocated on the card: {', '.join(peaks)}."


def _size_text(size: int) -> str:
    if size >= 1 << 30:
        return f"{size / (1 << 30):.1f} GiB"
    return f"{size / (1 << 20):.1f} MiB"
