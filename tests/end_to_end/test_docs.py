import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tools.command_reference import reference

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("formats/**/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_command_reference_is_the_parsers():
    assert (ROOT / "docs/commands.md").read_text() == reference(), "run `make docs`"


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{page.name} links to {target}#{anchor}"


def test_the_python_page_runs(here):
    subprocess.run([sys.executable, "-c", blocks("python.md", "python")[0]], check=True)
    assert (here / "run.ireebundle").exists()


@pytest.mark.vulkan
def test_the_walkthrough_leads_to_a_repro_that_fails(here):
    (here / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"shell": True, "capture_output": True, "text": True}
    _, report, repro = (
        subprocess.run(commands, env=os.environ | {"PATH": path}, **options)
        for commands in blocks("walkthrough.md", "sh")[:3]
    )
    if report.returncode == 0:
        pytest.skip("this Vulkan driver or this IREE does not have the fault")
    assert report.stdout.splitlines()[0] == blocks("walkthrough.md", "text")[1].splitlines()[0]
    assert repro.returncode == 1 and "[FAILED]" in repro.stdout
