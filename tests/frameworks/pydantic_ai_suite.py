"""pydantic-ai's conformance suite. test_pydantic_ai.py runs it, on the installed wheel, as each account."""

import os

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

import agent_run
from agent_run.integrations.pydantic_ai import AgentRunWorkspace


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture
    def fresh_backend(self, tmp_path, monkeypatch):
        monkeypatch.setenv("AGENT_RUN_HOME", str(tmp_path / "state"))
        (workspace := tmp_path / "project").mkdir()
        options = {"profile": "coding", "workspace": workspace, "detach": True, "timeout": 120}
        options["isolation"] = os.environ["SUITE_ISOLATION"]
        yield lambda: AgentRunWorkspace(agent_run.AsyncSandbox(**options))
        agent_run.switch.off()

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def attach_backend(self):
        return AgentRunWorkspace

    @pytest.fixture
    def destroy_environment(self):
        async def destroy(backend):
            await (await agent_run.AsyncSandbox.attach(backend.ref.id)).close()

        return destroy
