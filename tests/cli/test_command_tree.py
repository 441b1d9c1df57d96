"""Typer derives flags and argument names from Python names, so a rename could change the command line unnoticed."""

from pathlib import Path

import typer.main

from demorphctl.cli.main import app


def iter_usage_lines(command, path):
    """Yield one line for `command` and each subcommand, with its arguments and flags."""
    names = []
    for parameter in command.params:
        if parameter.opts[0].startswith("-"):
            names += [*parameter.opts, *parameter.secondary_opts]
        else:
            names.append(parameter.metavar or parameter.opts[0])
    yield f"{path}: {' '.join(names)}".rstrip()
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_usage_lines(subcommand, f"{path} {name}")


def test_commands_and_options_keep_their_spelling():
    expected_lines = Path(__file__).with_name("command_tree.txt").read_text().splitlines()
    assert list(iter_usage_lines(typer.main.get_command(app), "demorphctl")) == expected_lines
