"""The subcommands of `distrepro`, one to a module.

Each has `add_arguments(parser)`, and `run(arguments)`, which returns the exit status. Bad input is
raised as `InputError`, which `cli.py` prints without a traceback.
"""
