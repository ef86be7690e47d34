"""Logs what a rank's Python reads, and changes the answers that a rerun asks for.

`_model/reads.py` defines the terms. Only the ranks of an exploration import this package. They
serve no other world, so its hooks are never removed.
"""
