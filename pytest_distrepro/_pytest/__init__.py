"""The pytest side: in the controller, and in the ranks."""
