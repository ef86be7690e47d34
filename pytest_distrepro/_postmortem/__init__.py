"""Explains a job that nobody recorded, from its logs, its dumps or its live stacks.

`reading` turns files into runs, with `logs` and `dumps`, and `processes` does so for a job that
still hangs. Such a run has the same records as a live one, but with gaps, and its `evidence` says
how far they go. `diagnosis` asks the `rules` about it, and `wording` words their findings.
"""
