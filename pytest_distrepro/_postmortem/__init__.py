"""Explains a job from what it left behind: logs, flight-recorder dumps, stacks and artifacts."""
