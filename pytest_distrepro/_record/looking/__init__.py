"""Answers a supervisor that asks where this process's threads are."""
