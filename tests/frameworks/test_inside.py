"""The examples, with the whole program inside a run. Each adapter's own tests run them outside one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import agent_run
from frameworks.test_mcp import CTL
from support.installation import CHECKOUT


@pytest.mark.parametrize("isolation", ["namespaces", pytest.param("landlock", marks=pytest.mark.thorough)])
def test_every_example_works_inside_a_run(project, isolation):
    result = agent_run.run(
        [sys.executable, Path(__file__).with_name("examples_program.py")],
        profile="coding",
        grants=["delegate", f"read:{CHECKOUT}"],
        env={"PYTHONPATH": str(CHECKOUT / "tests")},
        isolation=isolation,
    )
    assert result.exit_code == 0, result.stderr.decode()
    made = {path.name: path.read_text() for path in project.iterdir() if path.name != "logs"}
    assert made == dict.fromkeys(("pydantic-ai", "deepagents", "openai-agents", "mcp"), "42\n")
    runs = json.loads(subprocess.check_output([sys.executable, *CTL, "ps", "-a", "--json"]))
    assert [run["parent"] for run in runs if run["id"] != result.run_id] == [result.run_id] * 5
