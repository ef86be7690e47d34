"""Finds hangs that have not happened yet, by rerunning a program with one rank's answers changed.

`survey.py` reads the log of an unchanged run, `candidates.py` decides what to change,
`exploration.py` runs the trials, and `branches.py` finds the line at which two ranks parted.
`_model/reads.py` defines the terms.
"""
