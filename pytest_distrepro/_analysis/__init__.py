"""Turns a run's records into findings. Nothing here does any input or output.

`ledger` pairs the ranks' records, `waits` works out who waits for whom, and `standstill` follows
those waits to their end. `diagnosis` then asks the `rules`, which yield findings as plain data.
"""
