import subprocess
import sys
import tomllib

import pytest

from support.installation import CHECKOUT


@pytest.mark.parametrize("extra", ["pydantic-ai", "inspect", "deepagents", "openai-agents"])
def test_a_missing_framework_names_the_extra(extra):
    assert (
        extra in tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    )
    hidden = "pydantic_ai=None, inspect_ai=None, deepagents=None, agents=None"
    code = (
        f"import sys; sys.modules.update({hidden}); import agent_run.integrations.{extra.replace('-', '_')}"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert last.startswith("ImportError: ") and last.endswith(f'pip install ".[{extra}]"')
