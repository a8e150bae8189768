from iree_replay.drift.findings import Skipped
from iree_replay.drift.matrix import matrix_of
from iree_replay.report import matrix_table
from tests.report import samples


def test_the_table_shows_verdict_error_culprit_and_environments():
    lines = [
        " ".join(line.split())
        for line in samples.render(matrix_table, samples.matrix()).split("\n")
    ]
    assert "b.ireebundle match 1.2e-6 drift 1 from dispatch 5" in lines
    assert "b.ireebundle on vulkan: drift: main_dispatch_5_matmul at model.mlir:6:3" in lines
    assert "Device local-task local-task vulkan" in lines
    assert not any(line.startswith("Compiler") for line in lines)
    assert lines[-2] == "6 cells: 3 match, 1 drift, 1 failed, 1 could not start."


def test_a_match_that_left_something_out_says_so():
    cell = samples.cell("a", "hip", "match", not_compared=[Skipped("3 dispatches", "no twin")])
    assert "match 1.2e-6 (in part)" in samples.render(matrix_table, matrix_of([cell]))


def test_a_missing_device_is_explained_once():
    matrix = matrix_of([samples.cell(name, "hip", "error") for name in "abc"])
    text = samples.render(matrix_table, matrix)
    assert text.count("cannot open the device hip") == 1
    assert "a on hip and 2 more cells" in text


def test_no_control_character_reaches_the_terminal():
    text = samples.render(matrix_table, samples.marked_up_matrix())
    assert "[a](b)" in text
    assert text.replace("\n", "").isprintable()
