"""Tells the user what stood in for a kernel, and what cannot run."""

from __future__ import annotations

import logging
import os
from functools import cache
from types import ModuleType
from typing import Any, NoReturn


@cache
def say_once(sentence: str, *, on_any_rank: bool = False) -> None:
    """Log the sentence. It is no warning, because a test suite may turn those into errors."""
    if on_any_rank or os.environ.get("RANK", "0") == "0":
        logging.getLogger(__name__).warning(sentence)


def refusal(thing: str, way_round: str) -> RuntimeError:
    return RuntimeError(f"Virtual GPUs do not support {thing}: {way_round}.")


def refuse_hub_kernels(kernels: ModuleType) -> None:
    """Keep Hugging Face's `kernels` package from downloading device code that could not run."""

    def refuse(name: object = None, *_: Any, **__: Any) -> NoReturn:
        raise refusal(f"kernels from a hub, such as {name}", "use the model's own implementation")

    if hasattr(kernels, "get_kernel") and hasattr(kernels, "kernelize"):  # Or it is the user's own.
        vars(kernels)["get_kernel"] = refuse
