"""The programs that can be searched: our own training step, and the user's script."""
