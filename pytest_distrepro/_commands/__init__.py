"""The subcommands of `distrepro`, one to a module."""
