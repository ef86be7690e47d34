"""Follows the records of one running world, and decides when to ask the rules.

Tests and `distrepro watch` share it. The `builder` turns what the ranks send into a `Run`, and the
`supervisor` decides when to look at the ranks, and when the verdict is certain.
"""
