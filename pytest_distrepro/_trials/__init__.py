"""Runs a program many times, to learn what makes a failure come and go.

`runner.py` runs the trials. Each feature only proposes trials and reads their results: `repeats/`
varies the seed and the variables, `search/` the arguments, and `explore/` what one rank reads.
`identify/` works back from a message's size to the configuration that sends it, and
`comparison.py` sets the reports of separate sessions side by side.
"""
