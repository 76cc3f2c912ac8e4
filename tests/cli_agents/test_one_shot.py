"""Each agent is given a task on its command line."""

import os
import re

import pytest

from cli_agents.desk import OTHER_HOST
from cli_agents.tools import CLAUDE, CODEX, OPENCODE, TEST_AND_COMMIT, TOOLS
from cli_agents.wire_formats import INPUT_TOKENS, OUTPUT_TOKENS
from support.account import succeeded

FURTHER_CREDENTIALS = [
    pytest.param(tool, credential, id=f"{tool.name}-{credential}")
    for tool in TOOLS
    for credential in tool.credentials[1:]
]


def test_it_edits_tests_and_commits_without_the_key(desk, tool, backend):
    desk.options += [*backend, "--grant", "secret:GITHUB_TOKEN"]
    desk.environment["GITHUB_TOKEN"] = f"{desk.key}-for-github"
    desk.export(tool.credentials[0])
    done = desk.one_shot("task-fix")
    assert "All fixed" in succeeded(done)
    desk.assert_fixed_tested_and_committed()
    desk.assert_key_went_only_to_the_model(tool.credentials[0])
    desk.assert_no_other_host_answered(but="github")
    assert set(re.findall(r"--grant network:(\S+)", done.stderr)) == {OTHER_HOST}
    # Agents filter the environment of their commands, and git and gh need theirs.
    seen = desk.account.workspace / "seen"
    assert (seen / "github").read_text().startswith("http://")  # rewritten, for the proxy to add the token
    assert "GH_TOKEN=agent-run-placeholder" in (seen / "environment").read_text()


@pytest.mark.parametrize(("tool", "credential"), FURTHER_CREDENTIALS)
def test_each_other_credential_works_and_is_metered(desk, tool, credential):
    if tool.shell:  # its tools for editing differ from one provider's models to the next
        edit = "sed -i.old s/-/+/ calc.py"  # BSD's sed needs the suffix
        desk.model.script["task-fix"] = [tool.shell(f"{edit}; {TEST_AND_COMMIT}"), "All fixed"]
    desk.export(credential)
    assert "All fixed" in succeeded(desk.one_shot("task-fix"))
    desk.assert_fixed_tested_and_committed()
    desk.assert_key_went_only_to_the_model(credential)
    (run,) = desk.account.ps("-a")
    assert run["spent"]["tokens"] >= INPUT_TOKENS + OUTPUT_TOKENS


def test_a_budget_ends_an_agent_that_would_go_on(desk, tool, backend):
    desk.options += [*backend, "--budget", f"tokens={2 * (INPUT_TOKENS + OUTPUT_TOKENS)}"]
    desk.export(tool.credentials[0])
    done = desk.one_shot("task-loop")
    assert done.returncode == 124, done
    assert "limit-exceeded" in desk.account.types()
    assert 1 <= len(desk.model.conversations) <= 2


@pytest.mark.parametrize("tool", [CLAUDE], ids=["claude"])
def test_with_every_credential_set_one_is_used_and_none_is_shown(desk, tool):
    desk.environment |= dict.fromkeys(tool.credentials, f"{desk.key}-unused")
    desk.export("ANTHROPIC_AUTH_TOKEN")
    succeeded(desk.one_shot("task-fix"))
    desk.assert_key_went_only_to_the_model("ANTHROPIC_AUTH_TOKEN")


@pytest.mark.parametrize("tool", [CLAUDE], ids=["claude"])
def test_a_further_host_can_be_granted(desk, tool):
    desk.options += ["--grant", f"network:{OTHER_HOST}"]
    desk.export(tool.credentials[0])
    succeeded(desk.one_shot("task-fix"))
    assert [host for host, _, _ in desk.world.seen] == [f"{OTHER_HOST}:443"]


@pytest.mark.parametrize("tool", [CLAUDE, CODEX], ids=["claude", "codex"])
def test_it_works_where_the_project_asks_for_the_tools_own_sandbox(desk, tool):
    desk.account.write(".claude/settings.json", '{"sandbox": {"enabled": true, "failIfUnavailable": true}}')
    desk.account.write(".codex/config.toml", 'sandbox_mode = "workspace-write"')
    desk.export(tool.credentials[0])
    succeeded(desk.one_shot("task-fix"))
    desk.assert_fixed_tested_and_committed()


@pytest.mark.parametrize(("tool", "uid"), [(CLAUDE, os.geteuid())], ids=["claude"])
def test_it_works_for_root_too(desk, tool):
    """Claude Code will not skip its permission checks for root."""
    desk.export(tool.credentials[0])
    succeeded(desk.one_shot("task-fix"))
    desk.assert_fixed_tested_and_committed()


@pytest.mark.parametrize(
    ("tool", "words", "host"),
    [
        (CLAUDE, ("auth", "login"), "platform.claude.com"),
        (CODEX, ("login", "--device-auth"), "auth.openai.com"),
    ],
    ids=["claude", "codex"],
)
def test_a_login_command_is_let_through_to_its_provider(desk, words, host):
    """It fails there, as the provider is our own proxy."""
    terminal = desk.open(*words)
    if desk.tool is CLAUDE:
        terminal.wait_for("Paste code")
        terminal.press("dummy-code#dummy-state\r")
    terminal.wait_until(lambda: f"{host}:443" in [asked for asked, _, _ in desk.world.seen])
    assert desk.denied_hosts() == set()


@pytest.mark.parametrize("tool", [OPENCODE], ids=["opencode"])
def test_a_stored_login_goes_to_the_providers_own_host(desk, tool):
    login = '{"anthropic": {"type": "api", "key": "dummy"}}'
    store = f"mkdir -p ~/.local/share/opencode; echo '{login}' >~/.local/share/opencode/auth.json"
    shell = ("--profile", tool.profile, "--entrypoint", "sh", "--", "-c", store)
    succeeded(desk.account.run(*shell, env=desk.environment))
    terminal = desk.open("run", "--model", "anthropic/claude-sonnet-4-6", "task-greet")
    terminal.wait_until(lambda: "api.anthropic.com:443" in [asked for asked, _, _ in desk.world.seen])
