"""Reads the dumps of torch's flight recorder."""
