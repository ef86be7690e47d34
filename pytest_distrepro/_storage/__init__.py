"""Stored formats that later releases must still be able to read."""
