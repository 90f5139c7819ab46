"""The command line: `python -m sublayers info | check | bench | compare`."""

import argparse

from ... import __version__
from ..options import UsageError
from . import bench, check, compare, info


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sublayers")
    parser.add_argument("--version", action="version", version=f"sublayers {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in {"info": info, "check": check, "bench": bench, "compare": compare}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, prog=command.prog)
    options = parser.parse_args()
    try:
        return options.run(options)
    except UsageError as error:
        parser.exit(2, f"{options.prog}: error: {error}\n")
