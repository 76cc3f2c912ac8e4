"""Inspect's own checks of a sandbox provider."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check

from agent_run.integrations.inspect import _Environment

pytestmark = pytest.mark.anyio

SECOND_USER = pytest.mark.xfail(
    reason="it has root make a second user, and a run has one user and no privileges",
    raises=SandboxUserUnsupportedError,
    strict=True,
)
NEED_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
CASES = [
    pytest.param(name, marks=[SECOND_USER] if name in NEED_A_SECOND_USER else [])
    for name in self_check.__all__
]
assert len(CASES) == 50, "the suite has changed: update docs/frameworks.md"


@pytest.mark.parametrize("case", CASES)
async def test_conformance(case, project, isolation):
    (profile := project / "profile.toml").write_text(f'extends = "coding"\nisolation = "{isolation}"')
    environments = await _Environment.sample_init("conformance", str(profile), {})
    try:
        await getattr(self_check, case)(environments["default"])
    finally:
        await _Environment.sample_cleanup("conformance", str(profile), environments, False)
