"""The `iree-replay` command, and the one place where an error becomes an exit code."""

from __future__ import annotations

import importlib
import io
import signal
import sys
import traceback

import click

from iree_replay.errors import DamagedBundleError, Error, exit_code
from iree_replay.report.text import write_error
from iree_replay.version import __version__

COMMANDS = (
    *("record", "capture", "prepare", "run", "diff", "show", "extract", "bench"),
    *("verify", "recover", "trim", "devices"),
)
_SALVAGE = "`iree-replay verify` lists any damage, and `iree-replay recover` saves what is sound."


class _Commands(click.Group):
    """Imports only the command that is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"iree_replay.cli.{cmd_name}").command
        return command


@click.group(
    "iree-replay",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done or match, 1 drift, 2 could not start, 3 the program failed, "
    "4 incomplete.",
)
@click.version_option(__version__, "--version", message="%(prog)s %(version)s")
def cli() -> None:
    """Record an IREE run, replay it anywhere, and be told which kernel is wrong.

    \b
      iree-replay record model.mlir --input=@x.npy --device vulkan -o gpu.ireebundle
      iree-replay run gpu.ireebundle --device local-task
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(cli.main(prog_name="iree-replay", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except (Error, OSError) as error:
        write_error(error)
        if isinstance(error, DamagedBundleError):
            click.echo(_SALVAGE, err=True)
        sys.exit(exit_code(error) if isinstance(error, Error) else 2)
    except Exception:
        # Python's own exit code for this is 1, which would read as drift.
        click.echo(f"error: this is a bug; please report it\n{traceback.format_exc()}", err=True)
        sys.exit(2)
