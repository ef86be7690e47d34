"""Records, findings and errors, and their file format. Needs neither torch nor pytest."""
