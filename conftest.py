"""Shared by `tests/` and `repros/`: property tests draw the same examples on every run."""

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
