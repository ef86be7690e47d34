"""The `distrepro` command. Each subcommand is a module of `_commands`, imported when it is used."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from ._model.errors import InputError

_COMMANDS = {
    "run": "Run an unchanged torchrun script under the recorder, and diagnose it.",
    "watch": "Run any launcher's command, and diagnose the job while it runs.",
    "search": "Search LoRA configurations, or your own script's, and write reproducers.",
    "explain": "Diagnose a job from its logs, dumps, kept records or live stacks.",
    "identify": "Say which LoRA configuration and unit sends a message.",
    "replay": "Write a torch-only script that reissues a recorded schedule.",
    "compare": "Show the outcomes and environments of two reports side by side.",
    "env": "Show what a rank really loads.",
}
_STATUSES = "Exit status: 0 nothing wrong, 1 a finding (for identify: no match), 2 bad input."


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status.

    A command's module has `add_arguments(parser)`, and `run(arguments)`, which returns the status.
    """
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="distrepro", epilog=_STATUSES)
    if not argv or argv[0] not in _COMMANDS:  # Reading the metadata would slow every command.
        from importlib.metadata import version

        parser.add_argument("--version", action="version", version=version("pytest-distrepro"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=_STATUSES)
        if name in argv[:1]:
            module = import_module(f"._commands.{name}", __package__)
            subparser.add_argument("--json", action="store_true", help="print the result as JSON")
            module.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    if os.environ.get("LOGLEVEL", "").upper() == "DEBUG":  # As torchrun takes it.
        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
        logging.getLogger(__package__).setLevel(logging.DEBUG)
    try:
        status: int = module.run(arguments)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        return 128 + signal.SIGPIPE
    except (InputError, OSError) as error:
        print(f"distrepro {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
