import dataclasses
import json
import math
from pathlib import Path

import pytest

from iree_replay.drift.baseline import Baseline
from iree_replay.drift.findings import Failure, OutputReport, Skipped
from iree_replay.drift.matrix import Cell, error_cell, matrix_of
from iree_replay.errors import CompileError, DamagedBundleError, ProgramError, UsageError
from tests.report import samples
from tests.report.samples import cell


@pytest.fixture
def judge(tmp_path):
    def judge(before, now, **options):
        earlier = matrix_of(before) if isinstance(before, list) else before
        (tmp_path / "earlier.json").write_text(json.dumps(earlier.to_dict()))
        return Baseline.read(tmp_path / "earlier.json").judge(now, **options)

    return judge


@pytest.mark.parametrize(
    ("before", "now", "change", "code"),
    [
        ("match", "match", "same", 0),
        ("drift", "drift", "same", 0),
        ("drift", "match", "fixed", 0),
        ("failed", "failed", "same", 0),
        ("failed", "incomplete", "better", 0),
        ("match", "drift", "worse", 1),
        ("match", "incomplete", "worse", 4),
        ("drift", "failed", "worse", 3),
        ("drift", "error", "worse", 2),
        ("drift", "incomplete", "worse", 4),
        ("error", "drift", "new", 1),
    ],
)
def test_only_what_got_worse_fails(judge, before, now, change, code):
    matrix = judge([cell("a", "vulkan", before)], [cell("a", "vulkan", now)])
    assert (matrix.cells[0].change, matrix.exit_code, matrix.verdict) == (change, code, now)


def test_a_known_fault_does_not_hide_another_kernel(judge):
    matrix = judge([cell("a", "vulkan", "drift")], [cell("a", "vulkan", "drift", culprit=7)])
    assert matrix.exit_code == 1
    assert "main_dispatch_7" in matrix.cells[0].change_reason


def one(verdict="drift", **changes):
    return [cell("a", "vulkan", verdict, **changes)]


def outputs(*errors):
    """One call for each."""
    return [
        OutputReport(0, call, "main", "result 0", samples.difference(error))
        for call, error in enumerate(errors)
    ]


def change(matrix):
    return f"{matrix.cells[0].change}: {matrix.cells[0].change_reason}"


@pytest.mark.parametrize("verdict", ["drift", "failed"])
def test_a_fault_with_no_culprit_does_not_hide_a_first_one(judge, verdict):
    matrix = judge(one(verdict, culprit=None), one(verdict, culprit=5))
    assert change(matrix) == "worse: main_dispatch_5_matmul is wrong too"


def test_a_culprit_counts_though_the_report_has_no_room_for_its_evidence(judge):
    assert judge(one(), one(culprit=7, kernels=[])).exit_code == 1


def test_outputs_alone_decide_if_asked(judge):
    assert judge(one(), one(culprit=7), outputs_only=True).exit_code == 0


@pytest.mark.parametrize("key", ["outputs", "expected"])
def test_a_wrong_output_does_not_hide_another(judge, key):
    matrix = judge(one(**{key: outputs(0.5, 0)}), one(**{key: outputs(0.5, 0.5)}))
    assert change(matrix).startswith("worse: result 0 of call 1")


@pytest.mark.parametrize(
    ("before", "now", "code"),
    [(1e-3, 5e-3, 0), (1e-3, 0.02, 1), (1e-3, math.inf, 1), (0.5, 1e30, 0), (math.inf, 0.5, 0)],
)
def test_a_known_error_may_not_grow_tenfold_unless_it_was_wholly_wrong(judge, before, now, code):
    assert judge(one(error=before), one(error=now)).exit_code == code
    alone = (one(culprit=None, outputs=outputs(error)) for error in (before, now))
    assert judge(*alone).exit_code == code


def test_outputs_may_vary_behind_a_wholly_wrong_kernel(judge):
    before, now = (one(error=0.5, outputs=outputs(error)) for error in (1e-3, math.inf))
    assert judge(before, now).exit_code == 0


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (one(), one(not_compared=[Skipped("part of it", "its bundle is damaged", True)])),
        (one("incomplete", outputs=outputs(0, 0)), one("incomplete", outputs=outputs(0))),
        (one("failed", count=9), one("failed", count=3)),
        (one("failed"), [Cell("archive/a", "a", "vulkan", "incomplete", "it is damaged")]),
    ],
)
def test_comparing_less_is_worse(judge, before, now):
    matrix = judge(before, now)
    assert change(matrix) == "worse: less of it could be compared" and matrix.exit_code


def test_a_slow_program_may_time_out_anywhere(judge):
    slow = [Failure("replayed", "timeout", "no answer")]
    assert judge(*(one("failed", count=n, failures=slow) for n in (9, 3))).exit_code == 0


def test_drift_that_a_crash_hid_is_no_worse(judge):
    assert change(judge(one("failed", count=3, outputs=[]), one())) == "better: was failed"


def test_mended_drift_in_a_bundle_that_was_always_cut_is_better(judge):
    cut = [Skipped("the rest", "its recording stopped early", True)]
    assert judge(one(not_compared=cut), one("incomplete")).exit_code == 0


def test_one_of_two_faults_mended_is_listed(judge):
    matrix = judge(one(outputs=outputs(0.5, 0.5)), one(outputs=outputs(0.5, 0)))
    assert (change(matrix), matrix.exit_code) == ("better: result 0 of call 1 is right now", 0)


def test_an_error_is_known_only_on_a_device_where_something_starts(judge):
    cells = [*one("error"), cell("b", "cuda", "match")]
    assert judge(cells, cells).exit_code == 2
    cells = [*one("error"), cell("b", "vulkan", "match")]
    assert judge(cells, cells).exit_code == 0


def stopped(error):
    return [error_cell(error, "archive/a", "a", "vulkan"), cell("b", "vulkan", "match")]


@pytest.mark.parametrize("error", [ProgramError("it crashed"), DamagedBundleError("it is cut")])
def test_a_device_that_gives_no_report_is_never_excused(judge, error):
    assert judge(stopped(error), stopped(error)).exit_code == 0
    assert judge(stopped(error)[:1], stopped(error)[:1]).exit_code


def test_a_cell_that_had_no_report_excuses_only_what_stopped_it(judge):
    assert judge(stopped(ProgramError("out of time")), one()).exit_code == 1
    assert judge(stopped(CompileError("no f64")), stopped(UsageError("no bundle"))).exit_code == 2


def test_a_path_may_be_spelled_another_way(judge):
    [known] = one()
    whole = dataclasses.replace(known, bundle=str(Path.cwd() / known.bundle), name="archive/a")
    assert judge([known], [whole]).exit_code == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_may_be_saved_on_windows(tmp_path, encoding):
    text = json.dumps(matrix_of(one()).to_dict(), indent=2)
    (tmp_path / "earlier.json").write_text(text, encoding, newline="\r\n")
    assert Baseline.read(tmp_path / "earlier.json").judge(one()).exit_code == 0


def test_a_fault_on_one_device_excuses_none_on_another(judge):
    matrix = judge([cell("a", "vulkan", "drift")], [cell("a", "cuda", "drift")])
    assert (matrix.cells[0].change, matrix.exit_code) == ("new", 1)
    assert [(each.name, each.device) for each in matrix.not_run] == [("a", "vulkan")]
    assert "1 not run" in matrix.summary


def test_the_archive_may_move(judge):
    moved = dataclasses.replace(cell("a", "vulkan", "drift"), bundle="/elsewhere/a")
    assert judge([cell("a", "vulkan", "drift")], [moved]).exit_code == 0


def test_one_earlier_cell_excuses_only_one_bundle(judge):
    known = cell("a", "vulkan", "drift")
    namesake = dataclasses.replace(known, bundle="other/a")
    assert [each.change for each in judge([known], [namesake, known]).cells] == ["new", "same"]


def test_a_single_report_serves_as_a_baseline(judge):
    assert judge(samples.report(), [cell("model.ireebundle", "vulkan", "drift")]).exit_code == 0


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00\x01", b"[]", b"{}", b'{"schema": 2}', b'{"schema": 1, "cells": [1]}'],
)
def test_a_file_that_is_no_report_is_refused(tmp_path, content):
    (tmp_path / "earlier.json").write_bytes(content)
    with pytest.raises(UsageError, match="iree-replay run --json"):
        Baseline.read(tmp_path / "earlier.json")
