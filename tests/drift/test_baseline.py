import dataclasses
import json

import pytest

from iree_replay.drift.baseline import Baseline
from iree_replay.drift.matrix import matrix_of
from iree_replay.errors import UsageError
from tests.report import samples
from tests.report.samples import cell


@pytest.fixture
def judge(tmp_path):
    def judge(before, now):
        earlier = matrix_of(before) if isinstance(before, list) else before
        (tmp_path / "earlier.json").write_text(json.dumps(earlier.to_dict()))
        return Baseline.read(tmp_path / "earlier.json").judge(now)

    return judge


@pytest.mark.parametrize(
    ("before", "now", "change", "code"),
    [
        ("match", "match", "same", 0),
        ("drift", "drift", "same", 0),
        ("error", "error", "same", 0),
        ("drift", "match", "fixed", 0),
        ("failed", "drift", "better", 0),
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


def test_drift_that_now_reaches_the_outputs_is_worse(judge):
    before = cell("a", "vulkan", "drift", outputs_match=True)
    assert judge([before], [cell("a", "vulkan", "drift")]).exit_code == 1


def test_a_fault_on_one_device_excuses_none_on_another(judge):
    matrix = judge([cell("a", "vulkan", "drift")], [cell("a", "cuda", "drift")])
    assert (matrix.cells[0].change, matrix.exit_code) == ("new", 1)
    assert matrix.not_run == ["a on vulkan"]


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
