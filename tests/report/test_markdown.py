import re

import pytest
from markdown_it import MarkdownIt  # Comes with rich.

from iree_replay.drift.findings import Skipped
from iree_replay.drift.matrix import matrix_of
from iree_replay.report import markdown
from tests.report import samples


def rendered(result):
    return MarkdownIt().enable(["table", "strikethrough"]).render(samples.render(markdown, result))


def test_a_report_has_what_an_issue_needs():
    page = rendered(samples.full_report())
    assert page.startswith("<h2>Drift: model.ireebundle on vulkan</h2>")
    for part in (
        "<h3>Culprit: main_dispatch_5_matmul</h3>",
        "%7 = linalg.matmul",
        "func.func @kernel()",
        "<td>2.25</td>",
        "Not compared: call 1",
        "<td>--iree-opt-level=O2</td>",
        "iree-replay extract",
    ):
        assert part in page


def test_a_matrix_lists_failing_bundles_first():
    page = rendered(samples.matrix())
    assert re.findall(r"<td>(\w)\.ireebundle", page) == ["c", "b", "a"]
    assert "<strong>drift</strong> 1<br>main_dispatch_5_matmul" in page


def test_a_long_matrix_is_cut_but_keeps_its_failure():
    cells = [samples.cell(f"{at}", "vulkan", "match", count=0) for at in range(400)]
    text = samples.render(markdown, matrix_of([*cells, samples.cell("last", "vulkan", "drift")]))
    assert "| last | **drift**" in text
    assert "The worst 200 of 401 bundles." in text


def test_a_report_of_many_calls_fits_an_issue():
    gaps = [Skipped(f"argument 0 after call {at}", "it is scratch") for at in range(5000)]
    text = samples.render(markdown, samples.report(not_compared=gaps))
    assert len(text) < 65_536 and "And 4,951 more" in text


@pytest.mark.parametrize(
    ("plain", "marked"),
    [
        (samples.full_report(), samples.marked_up(samples.full_report())),
        (samples.matrix(), samples.marked_up_matrix()),
    ],
)
def test_markup_in_any_text_adds_no_element(plain, marked):
    page = rendered(marked)
    assert re.findall("<[^>]*>", page) == re.findall("<[^>]*>", rendered(plain))
    assert "[a](b) *c*" in page
    assert "\x1b" not in page
