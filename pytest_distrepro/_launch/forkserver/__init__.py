"""Forks fresh ranks from processes that have done their imports."""
