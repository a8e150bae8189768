"""Prints `docs/commands.md`, from the parser."""

from __future__ import annotations

import click

from iree_replay.cli.main import COMMANDS, cli

_HEAD = """\
# Commands

This page is the commands' own `--help`; `make docs` rewrites it. Results go to stdout, and progress
to stderr. With `--json -`, nothing else goes to stdout. No file is overwritten without `--force`.
[Reading a report](reports.md#verdicts) lists the exit codes.

For completion, add one of these to your shell's start-up file:

    eval "$(_IREE_REPLAY_COMPLETE=bash_source iree-replay)"
    eval "$(_IREE_REPLAY_COMPLETE=zsh_source iree-replay)"
    _IREE_REPLAY_COMPLETE=fish_source iree-replay | source
"""


def reference() -> str:
    root = click.Context(cli, info_name="iree-replay", terminal_width=100, max_content_width=100)
    parts = [_HEAD]
    for name in COMMANDS:
        command = cli.get_command(root, name)
        text = command.get_help(click.Context(command, root, name))
        parts.append(f"## {name}\n\n```\n{text}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(reference(), end="")
