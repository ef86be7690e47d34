"""Finds, leases and assigns GPUs."""
