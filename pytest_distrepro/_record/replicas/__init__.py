"""Finds what a program has declared as replicas, and sends digests of them at each step."""
