import pytest

from tools.fuzz_control_flow import Program, outcome


# The first passes a tensor through a branch and uses it again under both names.
@pytest.mark.parametrize("seed", [16, 20])
def test_tracing_breaks_no_random_program_of_loops_and_branches(tmp_path, seed):
    assert outcome(str(Program(seed)), "local-sync", tmp_path / "a.ireebundle") == "sound"
