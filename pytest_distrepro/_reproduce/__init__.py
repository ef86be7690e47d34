"""From findings to regression tests and replays."""
