"""Follows the ranks' records, and decides when to ask the rules."""
