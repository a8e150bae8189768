"""JUnit XML: a suite for each device, and a test case for each cell."""

from __future__ import annotations

from typing import TextIO
from xml.etree import ElementTree

from iree_replay.drift.findings import Report
from iree_replay.drift.matrix import Cell, Matrix, as_matrix
from iree_replay.report import phrases
from iree_replay.report.text import printable

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def write(report: Report | Matrix, stream: TextIO) -> None:
    matrix = as_matrix(report)
    root = ElementTree.Element("testsuites", name="iree-replay")
    for device in matrix.devices:
        suite = ElementTree.SubElement(root, "testsuite", name=printable(device))
        suite.extend([_case(cell) for cell in matrix.cells if cell.device == device])
    for group in (root, *root):
        for attribute, tag in _COUNTED.items():
            group.set(attribute, str(len(group.findall(f".//{tag}"))))
    ElementTree.indent(root)
    stream.write('<?xml version="1.0" encoding="utf-8"?>\n')
    stream.write(ElementTree.tostring(root, encoding="unicode") + "\n")


def _case(cell: Cell) -> ElementTree.Element:
    case = ElementTree.Element(
        "testcase", classname=printable(cell.device), name=printable(cell.name)
    )
    message = printable(" ".join(cell.summary.splitlines()))
    if cell.verdict == "match":
        outcome = ElementTree.SubElement(case, "system-out")
    elif cell.known:
        # As pytest writes an expected failure.
        outcome = ElementTree.SubElement(
            case, "skipped", message=f"known {cell.verdict}: {message}"
        )
    else:
        tag = "failure" if cell.verdict == "drift" else "error"
        outcome = ElementTree.SubElement(case, tag, type=cell.verdict, message=message)
    outcome.text = "\n".join(map(printable, phrases.account(cell)))
    return case
