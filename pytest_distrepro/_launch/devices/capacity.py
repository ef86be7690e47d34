"""How many ranks of a small model this machine can hold."""

import psutil

# A gloo rank with torch loaded and a small model, rounded up.
_BYTES_PER_RANK = 400 * 2**20


def ranks_in_memory() -> int:
    # Total memory, because a strategy must not change between examples.
    return psutil.virtual_memory().total // _BYTES_PER_RANK
