import subprocess
import sys
from pathlib import Path

import pytest

from iree_replay.errors import UsageError
from iree_replay.values.flagfile import MAX_DEPTH, expand_flagfiles, read_flagfile

FLAGS = ["--function=main", "--input=2xf32=1 2", "--print_statistics"]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(FLAGS),
        "\ufeff" + "\r\n".join(FLAGS) + "\r\n",
        "# why\n\n  // how\n" + " \t\n\n  ".join(FLAGS),
        '--function = "main"\n--input="2xf32=1 2"\n--print_statistics',
        "--function='main'\n\"--input=2xf32=1 2\"\n--print_statistics",
    ],
)
def test_comments_quotes_spacing_and_line_ends_do_not_matter(text):
    Path("f").write_bytes(text.encode())
    assert read_flagfile("f") == FLAGS


def test_empty_values_short_flags_and_inner_comment_marks_are_kept():
    flags = ["--output=", "-O3", "--device=cuda://0", "--input=@a#1.npy"]
    Path("f").write_text("\n".join(flags))
    assert read_flagfile(Path("f")) == flags


def test_nested_file_is_found_from_the_working_directory_and_may_repeat():
    Path("sub").mkdir()
    Path("sub/outer").write_text("--flagfile=sub/inner\n--b\n--flagfile=sub/inner")
    Path("sub/inner").write_text("--a")
    assert read_flagfile("sub/outer") == ["--a", "--b", "--a"]


def test_cycle_is_refused():
    Path("a").write_text("--flagfile=b")
    Path("b").write_text("--flagfile=./a")
    with pytest.raises(UsageError, match="includes itself"):
        read_flagfile("a")


def test_deep_nesting_is_refused_with_the_limit():
    for depth in range(MAX_DEPTH + 1):
        Path(str(depth)).write_text(f"--flagfile={depth + 1}")
    with pytest.raises(UsageError, match=f"limit is {MAX_DEPTH}"):
        read_flagfile("0")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"--a\nmodel.mlir", r"f:2: 'model.mlir' is not a flag"),
        (b"--function main", "one --name=value a line"),
        ("--a".encode("utf-16"), "save it as UTF-8"),
        (b"--flagfile=missing", "cannot read flagfile missing"),
        (b"--flagfile", "needs a file name"),
    ],
)
def test_bad_file_is_refused_with_its_cause(contents, message):
    Path("f").write_bytes(contents)
    with pytest.raises(UsageError, match=message):
        read_flagfile("f")


def test_both_spellings_expand_in_place():
    Path("f").write_text("--a=1")
    arguments = ["record", "--flagfile=f", "-o", "x", "--flagfile", "f", "--compile-flagfile=f"]
    assert expand_flagfiles(arguments) == ["record", "--a=1", "-o", "x", "--a=1", arguments[-1]]


def test_another_programs_arguments_are_left_alone():
    arguments = ["capture", "--", "python", "app.py", "--flagfile=its-own"]
    assert expand_flagfiles(arguments) == arguments


def test_importing_does_not_load_numpy():
    code = "import sys, iree_replay.values.flagfile; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
