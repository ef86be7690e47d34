"""Runs one program with many seeds, and under other variables, to measure how often it fails."""

BASELINE = "baseline"  # The name of the arm that changes no variable.
MOST_REPEATS = 100_000
