import os
import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT, record_layers


def test_the_wheel_holds_every_file_and_works_outside_the_checkout(here):
    shutil.copytree(
        ROOT / "replay", "source/replay", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    wanted = {
        str(each.relative_to(here / "source/replay"))
        for each in (here / "source/replay").rglob("*.*")
    }
    subprocess.run(
        [sys.executable, "-m", "build", "-wn", "-o", "dist", "source"],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next((here / "dist").iterdir())) as wheel:
        assert wanted <= set(wheel.namelist())
        wheel.extractall("site")
    record_layers("a.ireebundle")
    command = [sys.executable, "-m", "iree_replay", "run", "a.ireebundle", "--html=page.html"]
    installed = os.environ | {"PYTHONPATH": str(here / "site")}
    subprocess.run(command, check=True, env=installed)
    assert (here / "page.html").stat().st_size
    command = [sys.executable, "-m", "pytest", "a.ireebundle", "--replay-device=local-sync"]
    assert "1 passed" in subprocess.check_output(command, env=installed, text=True)
