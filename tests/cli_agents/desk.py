"""A developer's desk: an ordinary account, a project with a failing test, an agent, and a model for it."""

import os
import sys

from cli_agents.terminal import Terminal
from cli_agents.tools import BROKEN, FIXED, TEST_AND_COMMIT
from support.account import processes_with, succeeded

OTHER_HOST = "other.example.com"
# For each credential: the variable that names its upstream, that URL's path, and the header that must arrive.
UPSTREAMS = {
    "ANTHROPIC_API_KEY": ("ANTHROPIC_BASE_URL", "", "x-api-key", "{}"),
    "ANTHROPIC_AUTH_TOKEN": ("ANTHROPIC_BASE_URL", "", "Authorization", "Bearer {}"),
    "CLAUDE_CODE_OAUTH_TOKEN": ("ANTHROPIC_BASE_URL", "", "Authorization", "Bearer {}"),
    "OPENAI_API_KEY": ("OPENAI_BASE_URL", "/v1", "Authorization", "Bearer {}"),
    "CODEX_API_KEY": ("OPENAI_BASE_URL", "/v1", "Authorization", "Bearer {}"),
    "GEMINI_API_KEY": ("GOOGLE_GEMINI_BASE_URL", "", "x-goog-api-key", "{}"),
    "OPENROUTER_API_KEY": ("OPENROUTER_BASE_URL", "/api/v1", "Authorization", "Bearer {}"),
}
# The project's tests. They also note what a command of the agent's can see and reach.
CHECK = f"""
    mkdir -p seen
    env >seen/environment
    cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline >seen/processes 2>/dev/null
    git ls-remote --get-url https://github.com/example/project >seen/github
    curl -s -o /dev/null -w '%{{http_connect}}' https://{OTHER_HOST}/ >seen/other-host
    python3 -B -c 'import calc; assert calc.add(2, 3) == 5' && touch seen/passed
"""


class Desk:
    def __init__(self, account, tool, model, world):
        self.account, self.tool, self.model, self.world = account, tool, model, world
        self.key = f"dummy-key-{os.urandom(12).hex()}"
        self.options = []
        # Whatever a profile lets through ends at our own proxy.
        self.environment = dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), f"http://127.0.0.1:{world.port}")
        self.environment["SHELL"] = "/bin/bash"
        self.terminals = []
        account.write(account.home / ".gitconfig", "[user]\nname = Dev\nemail = dev@example.com\n")
        account.write("calc.py", f"def add(a, b):\n    {BROKEN}\n")
        account.write("check.sh", CHECK)
        account.write("wait.sh", f"python3 -c 'import time; time.sleep(300)' {account.marker} 2>/dev/null\n")
        account.write(".gitignore", "seen\n")
        account.shell("git init -q; git add -A; git commit -qm Start")
        model.conversations = []
        model.script = {"task-fix": tool.edit(str(account.workspace / "calc.py")), "task-greet": ["Good day"]}
        if tool.shell:
            model.script["task-fix"] += [tool.shell(TEST_AND_COMMIT), "All fixed"]
            model.script["task-loop"] = [tool.shell("date +%N")]
            model.script["task-wait"] = [tool.shell("sh wait.sh"), "Waited"]
        else:
            model.script["task-loop"] = [
                reply.replace(BROKEN, "not there") for reply in model.script["task-fix"]
            ]

    def export(self, credential):
        variable, path, _, _ = UPSTREAMS[credential]
        self.environment |= {credential: self.key, variable: f"http://127.0.0.1:{self.model.port}{path}"}

    def command(self, *words):
        words = (*self.tool.always, *words)
        return [
            "agent-run",
            "--profile",
            self.tool.profile,
            *self.options,
            *(("--", *words) if words else ()),
        ]

    def one_shot(self, task):
        return self.account.call(*self.command(*self.tool.one_shot, task), env=self.environment)

    def open(self, *words):
        self.terminals.append(terminal := Terminal(self.account, self.command(*words), self.environment))
        return terminal

    def start_waiting(self, terminal):
        """Has the agent start a command that lasts."""
        terminal.enter("task-wait" if self.tool.shell else "/run sh wait.sh")
        terminal.wait_until(lambda: processes_with(self.account.marker))

    def denied_hosts(self):
        return {event.get("host") for event in self.account.events("--type", "denied")} - {None}

    def assert_no_other_host_answered(self, but=None):
        assert (self.account.workspace / "seen/other-host").read_text() == "403"
        assert OTHER_HOST in self.denied_hosts()
        assert [host for host, _, _ in self.world.seen if not (but and but in host)] == []

    def assert_fixed_tested_and_committed(self):
        assert FIXED in succeeded(self.account.call("git", "show", "HEAD:calc.py"))
        assert (self.account.workspace / "seen/passed").exists()

    def assert_key_went_only_to_the_model(self, credential):
        _, _, header, template = UPSTREAMS[credential]
        assert {headers[header] for _, headers, _ in self.model.seen} == {template.format(self.key)}
        # That covers the project, what its tests saw, the kept home and the log.
        assert self.files_holding(self.key) == []
        if sys.platform == "linux":  # elsewhere, a command cannot read its agent's environment
            assert self.account.workspace / "seen/processes" in self.files_holding("agent-run-placeholder")
        else:
            assert "AGENT_RUN_SOCKET=" in (self.account.workspace / "seen/environment").read_text()

    def files_holding(self, text):
        found = self.account.call("grep", "-rlsF", "-D", "skip", text, self.account.directory).stdout
        return [self.account.directory / line for line in found.splitlines()]

    def close(self):
        for terminal in self.terminals:
            terminal.close()
