"""Turns findings into files that fail in the same way.

A *reproducer* is a regression test that runs the user's test or script, or our LoRA step, in a
pinned world. It is *confirmed* by running it once. A *replay* reissues the recorded calls without
the program.
"""
