import os

import pytest

from tests.support import cli, cli_json, statuses
from tools import models


@pytest.mark.model
@pytest.mark.vulkan
def test_minilm_recorded_on_vulkan_matches_on_the_cpu(here):
    try:
        model = models.minilm(here / "minilm", tokens=16)
    except OSError as error:
        (pytest.fail if os.environ.get("IREE_REPLAY_TEST_ALL") else pytest.skip)(
            f"no MiniLM: {error}"
        )
    cli("record", model.program, *model.arguments, "--device=vulkan", "-o", "a.ireebundle")
    model.weights.unlink()
    report = cli_json("run", "a.ireebundle", "--device=local-task")
    assert report["verdict"] == "match" and report["tracing_changed_result"] is False
    assert len(report["dispatches"]) > 100 and set(statuses(report)) == {"identical", "close"}
