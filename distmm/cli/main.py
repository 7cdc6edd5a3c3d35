"""Parses the command line."""

import argparse
import sys
from collections.abc import Sequence

import distmm
from distmm.cli import bench, demo, info, precompile

_COMMANDS = {"info": info, "demo": demo, "bench": bench, "compile": precompile}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="distmm",
        description="Matmul across GPUs. Start info, demo and bench under mpirun or torchrun to "
        "use several ranks.",
    )
    parser.add_argument("--version", action="version", version=f"distmm {distmm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[options.command].run(options))
    except (distmm.DistmmError, ValueError, OSError) as error:
        print(f"distmm {options.command}: {error}", file=sys.stderr)
        return 1
