"""LangChain's own checks of a sandbox backend."""

import shutil

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from agent_run.integrations.deepagents import AgentRunSandbox

pytestmark = pytest.mark.anyio

# All are in methods inherited from deepagents' BaseSandbox, whose behaviour its own tools rely on.
ABSOLUTE = "the suite expects relative paths from glob, and deepagents returns absolute ones"
EXPECTED_FAILURES = {
    "test_glob": ABSOLUTE,
    "test_glob_basic_pattern": ABSOLUTE,
    "test_glob_hidden_files_explicitly": ABSOLUTE,
    "test_glob_with_character_class": ABSOLUTE,
    "test_glob_with_question_mark": ABSOLUTE,
    "test_glob_with_directories": "the suite expects directories from glob, and deepagents gives only files",
    "test_write_existing_file_fails": "the suite expects write to refuse a file that deepagents overwrites",
}


class TestConformance(SandboxIntegrationTests):
    @pytest.fixture
    def sandbox(self, project, monkeypatch, isolation):
        # Two cases run `python`, a name that some systems lack.
        (tools := project / "bin").mkdir()
        (tools / "python").symlink_to(shutil.which("python3"))
        monkeypatch.setenv("PATH", str(tools), prepend=":")
        with AgentRunSandbox(profile="coding", isolation=isolation) as sandbox:
            yield sandbox

    @pytest.fixture
    def sandbox_backend(self, sandbox, request):
        if reason := EXPECTED_FAILURES.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
        return sandbox
