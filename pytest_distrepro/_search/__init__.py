"""Finds what makes a failure come and go: a configuration, a variable or an environment."""
