"""The `burnish` command. Each subcommand imports what it needs only once it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from burnish.cli.usage import OPTION_GROUPS, SUMMARIES, TRAINER_OPTIONS, help_parser
from burnish.imports import import_quickly
from burnish.signals import Interrupted, exiting_on_sigterm
from burnish.terminal import printable

_MODULES = {"serve": "run", "data show": "show"}  # where that is not the command's first word


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="burnish", description="Post-train language models, fast.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in (*TRAINER_OPTIONS, "run", "serve", "buffer", "control", "sim", "studio", "chat", "env"):
        commands.add_parser(name, help=SUMMARIES[name], description=SUMMARIES[name], add_help=name == "env")
    data = commands.add_parser("data", help="Look at a dataset, and curate it.")
    actions = data.add_subparsers(required=True, metavar="COMMAND")
    for name in (name for name in SUMMARIES if name.startswith("data ")):
        actions.add_parser(name.split()[-1], help=SUMMARIES[name], add_help=False).set_defaults(command=name)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _top_parser()
    chosen, arguments = parser.parse_known_args(argv)
    command = chosen.command
    if chosen.version:
        print(importlib.import_module("burnish").__version__)
    elif command is None or (command == "env" and arguments):
        parser.error(f"unknown arguments: {' '.join(arguments)}" if arguments else "name a command")
    elif {"-h", "--help"} & set(arguments) and command in OPTION_GROUPS:  # the others have their own
        help_parser(command).print_help()
    else:
        module = "train" if command in TRAINER_OPTIONS else _MODULES.get(command, command.split()[0])
        try:
            with exiting_on_sigterm():
                import_quickly(f"burnish.cli.{module}").run(command, arguments)
        except (KeyboardInterrupt, Interrupted):
            sys.exit(130)
        except (ValueError, OSError, ImportError, FloatingPointError) as error:
            if os.environ.get("BURNISH_TRACEBACK"):
                raise
            sys.exit(f"burnish {command}: error: {printable(str(error))}")
