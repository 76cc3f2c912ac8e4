import os
import shutil
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("cli_agents.desk", "cli_agents.terminal")

from cli_agents.desk import Desk  # noqa: E402
from cli_agents.model import ScriptedModel, World  # noqa: E402
from cli_agents.tools import TOOLS  # noqa: E402
from support.installation import NOBODY  # noqa: E402


@pytest.fixture(scope="session")
def installed():
    """Where install.sh has put the agents."""
    assert "AGENT_RUN_TEST_AGENTS" in os.environ, "run these tests with scripts/test-agents"
    return Path(os.environ["AGENT_RUN_TEST_AGENTS"])


@pytest.fixture(params=TOOLS, ids=lambda tool: tool.name)
def tool(request):
    return request.param


if sys.platform == "darwin":

    @pytest.fixture
    def backend():
        return ("--isolation", "seatbelt")


@pytest.fixture
def uid():
    return os.geteuid() or NOBODY


@pytest.fixture
def desk(tool, uid, installed, account_of, serve):
    account = account_of(uid)
    account.environment["PATH"] = f"{installed}/npm/bin:{installed}/bin:{account.environment['PATH']}"
    if sys.platform == "darwin":  # its node is in no system directory
        account.environment["PATH"] += f":{Path(shutil.which('node')).parent}"
    desk = Desk(account, tool, serve(ScriptedModel), serve(World))
    yield desk
    desk.close()
