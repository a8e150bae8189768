"""One self-contained page. Its script draws the charts and the table of dispatches."""

from __future__ import annotations

import base64
import collections
import hashlib
import math
from importlib import resources
from typing import Any, TextIO

import jinja2
from markupsafe import Markup

from iree_replay.drift.findings import Difference, DispatchReport, Report
from iree_replay.drift.matrix import SETTINGS, VERDICTS, Matrix, setting
from iree_replay.report import phrases
from iree_replay.report.text import printable
from iree_replay.version import __version__

_SCRIPTS = ("common.js", "chart.js", "table.js", "heatmap.js", "main.js")


def write(report: Report | Matrix, stream: TextIO) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(number=phrases.number, grouped="{:,}".format)
    environment.globals.update(
        phrases=phrases,
        setting=setting,
        settings=SETTINGS,
        verdicts=VERDICTS,
        counter=collections.Counter,
        script_data=_script_data,
    )
    script = "\n".join(map(_asset, _SCRIPTS))
    page = environment.get_template("matrix.html" if isinstance(report, Matrix) else "single.html")
    stream.writelines(
        page.generate(
            result=report,
            version=__version__,
            style=Markup(_asset("style.css")),
            script=Markup(script),
            # The page's policy lets this one script run, and nothing be fetched.
            script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
        )
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("page", name).read_text("utf-8")


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(map(printable, value.split("\n")))
    return value


def _script_data(report: Report) -> dict[str, Any]:
    """Rows are lists, and each text stands once, to keep a page of many dispatches small."""
    texts: dict[str, int] = {}

    def text(value: str | None) -> int:
        return texts.setdefault(value or "", len(texts))

    def row(entry: DispatchReport) -> list[object]:
        # `common.js` unpacks this.
        return [
            entry.id,
            entry.call,
            text(entry.name),
            text(entry.location),
            text(entry.status),
            text(entry.explanation),
            text(entry.difference.type if entry.difference else None),
            _errors(entry.difference),
            _errors(entry.own_error),
            _rounded(entry.gain),
        ]

    rows = [row(entry) for entry in report.dispatches]
    return {
        "dispatches": rows,
        "texts": [printable(each) for each in texts],
        "maps": [kernel.error_map and kernel.error_map.to_dict() for kernel in report.kernels],
    }


def _errors(difference: Difference | None) -> list[object] | None:
    if difference is None:
        return None
    d = difference
    measures = d.scaled_error, d.tolerance, d.max_abs_error, d.relative_l2, d.mismatched_share
    return [*map(_rounded, measures), int(d.within_tolerance)]


def _rounded(value: float | None) -> float | str | None:
    if value is None:
        return None
    return float(f"{min(value, 1e308):.3g}") if math.isfinite(value) else "Infinity"
