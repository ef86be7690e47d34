"""Writes another answer into a tensor: one that other data could have given."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from ..._model.reads import Answer

_LARGE = 1e6
# The results of these can be negative if their inputs can. A loss or a norm never is.
_SIGNED = ("mean", "sum", "min", "max", "amin", "amax", "add", "sub", "mul", "div", "addmm", "mm")


class Form(Enum):
    """What a source holds, which decides the answers that it can give."""

    FLOATS = (Answer.NAN, Answer.LARGE, Answer.LOW)
    UNIFORM = (Answer.HIGHEST, Answer.LOWEST)  # Random draws from a bounded range.
    INTEGERS = (Answer.LOWEST, Answer.HIGHEST, Answer.DOUBLED)  # Tokens, labels and lengths.
    INDICES = (Answer.LOWEST, Answer.HIGHEST)  # The choices of `argmax`, `topk` and the like.
    MATCHES = (Answer.ALL_EQUAL, Answer.NONE_EQUAL)


def answers_of(form: Form, arguments: Mapping[str, Any]) -> tuple[Answer, ...]:
    """Return what a source can be made to give, as far as its operator's arguments tell."""
    if form is Form.INTEGERS and "high" in arguments and arguments.get("low", 0) < 1:
        return Form.INDICES.value
    answers: tuple[Answer, ...] = form.value
    return answers


def edit(
    tensor: torch.Tensor,
    form: Form,
    answer: Answer | float,
    times: int,
    operator: str,
    arguments: Mapping[str, Any],
) -> float | None:
    """Overwrite a source, and return the value written, or None if the answer does not apply.

    `operator` and `arguments` tell what made it, and so what its range is. `times` counts the edits
    at this site, including this one.
    """
    tensor = tensor.data  # Autograd must not take this for a change of the program's.
    if not tensor.numel():
        return None
    if form is Form.INDICES:
        return _choose(tensor, answer, arguments)
    value: float | None
    if not isinstance(answer, Answer):
        value = answer
    elif form is Form.FLOATS:
        value = _float(tensor, answer, times, operator, arguments)
    elif form is Form.UNIFORM:
        value = _uniform(tensor, answer, operator, arguments)
    elif form is Form.INTEGERS:
        value = _integer(tensor, answer, arguments)
    else:
        value = (answer is Answer.ALL_EQUAL) == operator.startswith("eq")
    if value is not None:
        tensor.fill_(value)
    return value


def _float(
    tensor: torch.Tensor, answer: Answer, times: int, operator: str, arguments: Mapping[str, Any]
) -> float:
    if answer is Answer.NAN:
        return math.nan
    large = min(_LARGE * times, torch.finfo(tensor.dtype).max)  # Each is worse than the last.
    if answer is Answer.LARGE:
        return large
    evidence = [tensor]
    if operator.rstrip("_") in _SIGNED:
        evidence += [each for each in arguments.values() if isinstance(each, torch.Tensor)]
    return -large if any(bool((each < 0).any()) for each in evidence) else 0.0


def _uniform(
    tensor: torch.Tensor, answer: Answer, operator: str, arguments: Mapping[str, Any]
) -> float:
    low, high = float(arguments.get("from", 0)), float(arguments.get("to", 1))
    if answer is Answer.LOWEST:
        return low
    if operator.startswith("bernoulli"):
        return high
    return high - (high - low) * torch.finfo(tensor.dtype).eps


def _integer(tensor: torch.Tensor, answer: Answer, arguments: Mapping[str, Any]) -> int | None:
    """Pick an end of the range. A test's numbers stand for real data, so they may be exceeded.

    That holds only for a quantity, such as a length. Numbers that start at 0 are taken for indices.
    """
    lowest, highest = int(tensor.min()), int(tensor.max())
    if limit := arguments.get("high") or arguments.get("to"):
        lowest, highest = arguments.get("low", arguments.get("from", 0)), limit - 1
    is_mask = lowest >= 0 and highest <= 1
    if answer is Answer.LOWEST:
        return 0 if is_mask else min(lowest, 1)
    if answer is Answer.HIGHEST:
        return 1 if is_mask and not limit else highest
    if is_mask or lowest < 1:
        return None
    return min(2 * highest, torch.iinfo(tensor.dtype).max)


def _choose(
    tensor: torch.Tensor, answer: Answer | float, arguments: Mapping[str, Any]
) -> int | None:
    """Make every row choose the same index, and its neighbours if a row chooses several."""
    per_row = arguments.get("k") or arguments.get("num_samples") or 1
    options = arguments["self"].numel() * per_row // tensor.numel()
    if isinstance(answer, Answer):
        answer = 0 if answer is Answer.LOWEST else options - 1
    if not 0 <= answer < options or per_row > options:
        return None
    first = min(int(answer), options - per_row)
    if per_row == 1:
        tensor.fill_(first)
    else:
        chosen = torch.arange(first, first + per_row, device=tensor.device)
        tensor.movedim(arguments.get("dim", -1), -1).copy_(chosen)
    return int(answer)
