"""A stand-in for a constructor that leaves the constructor's warnings on the user's line.

torch warns with `stacklevel=2`, which names the constructor's caller, and filters match that
caller's module. Any wrapper would become the caller. But Python's warnings pass over each frame
whose file name holds both "importlib" and "_bootstrap", and that is why this file has its name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .recording import hide_from_dynamo


def after_init(owner: Any, hook: Callable[[Any], None], name: str = "__init__") -> None:
    """Call `hook` with each instance of the class `owner`, once its method `name` has returned."""
    init = getattr(owner, name)

    @functools.wraps(init)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        init(self, *args, **kwargs)
        hook(self)

    hide_from_dynamo(wrapper)
    setattr(owner, name, wrapper)
