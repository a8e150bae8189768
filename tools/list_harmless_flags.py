"""Rewrites the list of harmless compiler flags from the installed compiler's own help.

A flag qualifies if it takes no value, a number or one of a fixed set of words, and prints or
dumps nothing. Names already listed stay, since bundles of older releases hold them. Read the
diff before committing it.
"""

import re
import subprocess
from pathlib import Path

from iree_replay.compiler import flags
from iree_replay.compiler.tool import Compiler

LIST = Path(flags.__file__).with_name("harmless_flags.txt")
HEAD = "# Compiler flags that can name no file and no program. From tools/list_harmless_flags.py."
OPTION = re.compile(r"^  --([\w-]+)(?:\[?=<([^>]*)>\]?)?.*\n(\s+=\S)?", re.MULTILINE)
NUMBERS = re.compile(r"u?int|u?long|number|.*byte size|optimization ?level")
RISKY = re.compile(
    r"dump|print|list-|file|path|-dir$|plugin|keep-|export-bench|encoder"
    r"|link-embedded|link-static|sanitize|ptxas|metallib"  # These start other programs.
)
OTHERS = {"mlir-print-debuginfo", "mlir-print-op-on-diagnostic", "mlir-disable-threading"}


def main() -> None:
    text = subprocess.check_output([Compiler().path, "--help-hidden"], text=True)
    names = set(LIST.read_text().splitlines()[1:] if LIST.exists() else []) | OTHERS
    for name, value, choices in OPTION.findall(text):
        fixed = not value or NUMBERS.fullmatch(value) or choices
        if name.startswith("iree-") and fixed and not RISKY.search(name):
            names.add(name)
    LIST.write_text("\n".join([HEAD, *sorted(names)]) + "\n")


if __name__ == "__main__":
    main()
