import os

import pytest

import agent_run

# Before any framework is imported: no version checks, tracing or telemetry.
os.environ.update(
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    PYDANTIC_AI_NO_BANNER="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
    INSPECT_DISPLAY="none",
)
os.environ.pop("INSPECT_TELEMETRY", None)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["namespaces", "landlock"])
def isolation(request):
    """For the conformance suites, which must score the same on both. The other tests need only one."""
    return request.param


@pytest.fixture
def project(tmp_path, monkeypatch, _own_state_directory):
    """The current directory, and so the workspace. What a test leaves running ends with it."""
    path = tmp_path / "project"
    path.mkdir()
    monkeypatch.chdir(path)
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    yield path
    agent_run.switch.off()


@pytest.fixture
def box(project):
    with agent_run.Sandbox() as box:
        yield box
