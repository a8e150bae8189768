"""The page, in a real browser."""

import dataclasses
import math
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from iree_replay.report import html
from tests.report import samples

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
ROWS = ".dispatches tr[data-id]"


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        (pytest.fail if os.environ.get("IREE_REPLAY_TEST_ALL") else pytest.skip)("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and fails the test if it logs an error or asks for any other file."""
    path, problems = tmp_path / "report.html", []

    def visit(result, **options):
        path.write_text(samples.render(html, result), "utf-8")
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda each: each.url == path.as_uri() or problems.append(each.url))
        page.goto(path.as_uri())
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert problems == []


def listed(page):
    return page.eval_on_selector_all(ROWS, "rows => rows.map(row => Number(row.dataset.id))")


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_verdict_and_culprit_are_on_the_first_screen_and_the_evidence_follows(visit):
    page = visit(samples.report())
    expect(page.locator(".badge")).to_have_text("drift")
    expect(page.get_by_text("%7 = linalg.matmul")).to_be_in_viewport()
    expect(page.locator(".ir")).to_have_text("func.func @kernel() {\n  return\n}")
    expect(page.locator(".elements")).to_contain_text("2.25")
    expect(page.locator(".histogram td.n")).to_have_text(list("01000001004"))
    expect(page.locator(".unlike")).to_have_text(["Devicelocal-taskvulkan"])


def test_the_chart_is_logarithmic_with_the_culprit_above_the_tolerance(visit):
    page = visit(samples.report(error=0.1))
    height = {
        label: centre(page.locator(".chart").get_by_text(label, exact=True))[1]
        for label in ("1e-1", "1e-4", "1e-7")
    }
    assert height["1e-4"] == pytest.approx((height["1e-1"] + height["1e-7"]) / 2, abs=1)
    assert centre(page.locator(".chart .introduced"))[1] == pytest.approx(height["1e-1"], abs=2)
    assert centre(page.locator(".chart .tolerance"))[1] == pytest.approx(height["1e-4"], abs=2)
    assert page.locator(".chart .inherited").get_attribute("d").count("M") == 7


def test_pointing_tells_the_dispatch_and_the_element(visit):
    page = visit(samples.report())
    page.mouse.click(*centre(page.locator(".chart .introduced")))
    expect(page.locator("#tip")).to_contain_text("own error 0.5, allowed 1.0e-4")
    expect(page.locator(".picked")).to_contain_text("main_dispatch_5_matmul")
    page.locator(".heatmap path").last.hover()
    expect(page.locator("#tip")).to_have_text("error 0.5row 1, column 2")


def test_dragging_zooms_and_a_double_click_goes_back(visit):
    page = visit(samples.report(count=1000))
    x, y = centre(page.locator(".chart"))
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 100, y)
    page.mouse.up()
    expect(page.locator(".chart .label")).to_have_count(0)
    page.mouse.dblclick(x, y)
    expect(page.locator(".chart .label")).to_have_text("dispatch 5")


def test_the_table_sorts_and_filters(visit):
    page = visit(samples.report())
    page.get_by_role("button", name="Error", exact=True).click()
    assert listed(page)[:3] == [5, 6, 7]
    page.get_by_role("button", name="Error", exact=True).click()
    assert listed(page)[:3] == [0, 1, 2]
    page.get_by_role("button", name="inherited").click()
    assert listed(page) == [11, 10, 9, 8, 7, 6]
    page.get_by_role("searchbox").fill("DISPATCH_1")
    assert listed(page) == [11, 10]


def test_ten_thousand_dispatches_make_a_small_page_on_which_each_can_be_reached(visit):
    page = visit(samples.report(count=10_000, culprit=7000))
    assert page.locator("*").count() < 3000
    assert 7000 in listed(page)
    page.locator(".dispatches .scroll").evaluate("node => node.scrollTop = node.scrollHeight")
    page.locator(".dispatches .hint").scroll_into_view_if_needed()
    expect(page.get_by_text("main_dispatch_9999_matmul")).to_be_in_viewport()


def test_a_nan_has_a_lane_of_its_own(visit):
    page = visit(samples.report(error=math.inf))
    lane = centre(page.locator(".chart").get_by_text("NaN, inf"))[1]
    assert centre(page.locator(".chart .introduced"))[1] == pytest.approx(lane, abs=2)


@pytest.mark.parametrize("count", [0, 1])
def test_a_match_with_hardly_any_dispatches_has_a_page(visit, count):
    page = visit(samples.report(count=count, culprit=None))
    expect(page.locator("h1")).to_have_text("It matches.")
    expect(page.locator(".chart svg")).to_have_count(count)


def test_dispatches_that_were_not_compared_get_a_table_and_no_chart(visit):
    report = samples.report(culprit=None)
    bare = [dataclasses.replace(d, difference=None, own_error=None) for d in report.dispatches]
    page = visit(dataclasses.replace(report, dispatches=bare))
    assert listed(page) == list(range(12))
    expect(page.locator(".chart")).to_have_count(0)


def test_a_culprit_known_only_by_statistics_has_a_page(visit):
    report = samples.report()
    report.dispatches[5] = dataclasses.replace(
        report.dispatches[5], own_error=None, wrong_side=None
    )
    report.kernels[0] = type(report.kernels[0])(
        "bare", [5], 5, None, None, None, None, samples.f.RefereeReport(), [], None
    )
    page = visit(report)
    expect(page.locator(".facts")).to_contain_text("unknown")
    assert "None" not in page.inner_text("main")


def test_the_page_follows_the_colour_scheme(visit):
    def lightness(page, name):
        colour = page.evaluate(f"getComputedStyle(document.body).{name}")
        return sum(map(int, colour[4:-1].split(","))) / 3

    light, dark = (visit(samples.report(), color_scheme=each) for each in ("light", "dark"))
    assert lightness(light, "color") < 60 < 200 < lightness(light, "backgroundColor")
    assert lightness(dark, "backgroundColor") < 60 < 200 < lightness(dark, "color")


def test_nothing_overflows_a_phone(visit):
    page = visit(samples.full_report(), viewport={"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_under_a_baseline_the_page_says_whether_the_run_passes(visit):
    page = visit(samples.judged_matrix())
    expect(page.locator(".badge:visible")).to_have_text("passes")
    expect(page.locator(".findings:visible")).to_contain_text("not run on vulkan: gone.")


def test_a_matrix_leads_to_each_cell_and_back(visit):
    matrix = samples.matrix()
    page = visit(matrix)
    for at, cell in enumerate(matrix.cells):
        page.click(f"a[href='#cell-{at}']")
        expect(page.locator(".badge:visible")).to_have_text(cell.verdict)
        expect(page.locator("nav:visible")).to_contain_text(f"{cell.name} on {cell.device}")
        expect(page.locator(".chart svg:visible")).to_have_count(int(bool(cell.report)))
        page.get_by_role("link", name="All cells").click()
    page.get_by_role("searchbox").fill("dispatch_5")
    expect(page.locator(".matrix tbody th:visible")).to_have_text(["b.ireebundle"])


@pytest.mark.parametrize(
    "result", [samples.marked_up(samples.full_report()), samples.marked_up_matrix()]
)
def test_markup_in_any_text_stays_text(visit, result):
    page = visit(result)
    if page.locator(".matrix").count():
        page.click("a[href='#cell-3']")
    expect(page.locator(ROWS).first).to_contain_text("</script><img src=x")
    expect(page.locator("h1:visible")).to_contain_text("{{7*7}}")
    assert page.locator("img").count() == 0
