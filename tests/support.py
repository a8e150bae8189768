"""Running the command as a user does, and the programs that tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests" / "programs"
COMMAND = [sys.executable, "-m", "iree_replay"]


def cli(*arguments, expect=0, **options):
    """Fails the test unless the command exits as expected, with no traceback and no leak."""
    options.setdefault("text", True)
    done = subprocess.run([*COMMAND, *map(os.fspath, arguments)], capture_output=True, **options)
    output = f"{done.stdout}\n{done.stderr}"
    assert expect is None or done.returncode == expect, output
    assert "Traceback" not in output and "nanobind" not in output, output
    return done


def cli_json(*arguments, expect=0, **options):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    done = cli(*arguments, "--json", "-", expect=expect, **options)
    return json.loads(done.stdout, parse_constant=refuse)


def statuses(report):
    return [entry["status"] for entry in report["dispatches"]]
