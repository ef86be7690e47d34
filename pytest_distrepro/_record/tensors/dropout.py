"""Switches dropout off, since N ranks and one cannot draw the same masks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as functional

from ..._model.training import TrainingLog
from ..._torch_private.training import DROPOUT_NAMES, DROPOUT_OWNERS

_ATTENTION = "scaled_dot_product_attention"
_PLACE_OF_RATE = 4  # Among the arguments of that function.


@contextmanager
def without_dropout(log: TrainingLog) -> Iterator[None]:
    """Note in `log` whether the program has any."""
    attend: Callable[..., Any] = getattr(functional, _ATTENTION)

    def keep_all(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
        log.had_dropout |= bool(p and train)
        return input

    def attend_to_all(*args: Any, dropout_p: float = 0, **kwargs: Any) -> Any:
        arguments = list(args)
        if len(arguments) > _PLACE_OF_RATE:
            dropout_p, arguments[_PLACE_OF_RATE] = arguments[_PLACE_OF_RATE], 0.0
        log.had_dropout |= bool(dropout_p)
        return attend(*arguments, **kwargs)

    with ExitStack() as stack:
        for owner in DROPOUT_OWNERS:
            for name in DROPOUT_NAMES:
                stack.enter_context(patch.object(owner, name, keep_all))
        stack.enter_context(patch.object(functional, _ATTENTION, attend_to_all))
        yield


def switch_off_in(module: torch.nn.Module, log: TrainingLog) -> None:
    """Handle a recurrent network, whose dropout is inside its kernel."""
    if isinstance(module, torch.nn.RNNBase) and module.dropout:
        log.had_dropout, module.dropout = True, 0.0
