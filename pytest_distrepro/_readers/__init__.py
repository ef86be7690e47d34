"""From the files that a dead job left behind to records."""
