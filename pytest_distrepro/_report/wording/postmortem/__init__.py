"""Words for what only a dead job's files show."""
