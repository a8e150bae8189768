import dataclasses
from xml.etree import ElementTree

from iree_replay.drift.matrix import matrix_of
from iree_replay.report import junit
from tests.report import samples


def parse(result):
    return ElementTree.fromstring(samples.render(junit, result).encode())


def test_each_cell_is_a_test_case_with_its_outcome():
    root = parse(samples.matrix())
    outcomes = {(c.get("name")[0], c.get("classname")): c[0].tag for c in root.iter("testcase")}
    assert outcomes == {
        ("a", "local-task"): "system-out",
        ("b", "local-task"): "system-out",
        ("c", "local-task"): "error",
        ("a", "vulkan"): "system-out",
        ("b", "vulkan"): "failure",
        ("c", "vulkan"): "error",
    }
    counts = [[e.get(key) for key in ("tests", "failures", "errors")] for e in (root, *root)]
    assert counts == [["6", "1", "2"], ["3", "0", "1"], ["3", "1", "1"]]


def test_a_single_report_is_one_case_that_names_the_culprit():
    (case,) = parse(samples.report()).iter("testcase")
    assert "main_dispatch_5_matmul" in case.find("failure").text
    assert "model.mlir:6:3" in case.find("failure").text


def test_an_incomplete_comparison_neither_passes_nor_is_skipped():
    root = parse(samples.report(culprit=None, verdict="incomplete"))
    assert root.find(".//error").get("type") == "incomplete"


def test_a_known_fault_is_skipped():
    known = dataclasses.replace(samples.cell("a", "vulkan", "drift"), change="same")
    root = parse(matrix_of([known], "earlier.json"))
    assert (root.get("skipped"), root.get("failures")) == ("1", "0")


def test_markup_and_control_characters_leave_the_file_well_formed():
    root = parse(samples.marked_up_matrix())
    assert root.find(".//img") is None
    assert all("<img src=x" in case.get("name") for case in root.iter("testcase"))
