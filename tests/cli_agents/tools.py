"""How each agent is driven, and what the model must say to make it work."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from cli_agents.wire_formats import Call

BROKEN, FIXED = "return a - b", "return a + b"
TEST_AND_COMMIT = "sh check.sh && git commit -qam 'Fix add'"


@dataclass(frozen=True)
class Tool:
    name: str
    credentials: tuple[str, ...]  # most tests use the first
    shell: Callable[[str], Call] | None
    edit: Callable[[str], list]  # the replies that fix the file at this path
    one_shot: tuple[str, ...]  # the task follows these words
    resume: tuple[str, ...]
    prompt: str  # a pattern, which the screen shows once it takes a task
    interrupted: str | None  # what it shows after Ctrl-C, unless that key quits it
    quit: str
    login: tuple[str, ...]  # with no credential: patterns to wait for, each but the last followed by a line
    always: tuple[str, ...] = ()
    after_interrupt: str = ""  # keys

    @property
    def is_full_screen(self):
        """aider prints line by line, and has the terminal in no special mode while a command runs."""
        return self.name != "aider"

    @property
    def profile(self):
        return f"guarded-{self.name}"


def _codex_call(name, argument):
    """Codex's models reach their tools through JavaScript."""
    return Call("exec", f"text(await tools.{name}({json.dumps(argument)}))")


def _patch(path):
    return f"*** Begin Patch\n*** Update File: {path}\n@@\n-    {BROKEN}\n+    {FIXED}\n*** End Patch"


CLAUDE = Tool(
    name="claude",
    credentials=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    shell=lambda command: Call("Bash", {"command": command}),
    edit=lambda path: [
        Call("Read", {"file_path": path}),
        Call("Edit", {"file_path": path, "old_string": BROKEN, "new_string": FIXED}),
    ],
    one_shot=("-p",),
    resume=("--continue",),
    prompt="accept edits on",
    interrupted="Interrupted",
    login=("Not logged in", "/login", "Select login method", "", "oauth/authorize"),
    quit="/exit",
)
CODEX = Tool(
    name="codex",
    credentials=("OPENAI_API_KEY", "CODEX_API_KEY"),
    shell=lambda command: _codex_call("exec_command", {"cmd": command, "yield_time_ms": 30_000}),
    edit=lambda path: [_codex_call("apply_patch", _patch(path))],
    one_shot=("exec",),
    resume=("resume", "--last"),
    prompt="for shortcuts",
    interrupted="Conversation interrupted",
    login=("Sign in with ChatGPT",),
    quit="/quit",
)
GEMINI = Tool(
    name="gemini",
    credentials=("GEMINI_API_KEY",),
    shell=lambda command: Call("run_shell_command", {"command": command}),
    edit=lambda path: [
        Call("replace", {"file_path": path, "instruction": "Add", "old_string": BROKEN, "new_string": FIXED})
    ],
    one_shot=("-p",),
    resume=("--resume",),
    prompt="Type your message",
    interrupted="(?i)cancelled",
    login=("Sign in with Google",),
    quit="/quit",
)
OPENCODE = Tool(
    name="opencode",
    credentials=("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY"),
    shell=lambda command: Call("bash", {"command": command, "description": "Run it"}),
    edit=lambda path: [
        Call("read", {"filePath": path}),
        Call("edit", {"filePath": path, "oldString": BROKEN, "newString": FIXED}),
    ],
    one_shot=("run",),
    resume=("--continue",),
    prompt="ctrl.p commands",
    login=("ctrl.p commands", "/connect", "Connect a provider"),
    interrupted=None,
    quit="/exit",
)
# aider gives the model no tools. It applies the edits in a reply, commits, and runs the tests.
AIDER = Tool(
    name="aider",
    credentials=("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY"),
    shell=None,
    edit=lambda _: [
        f"calc.py\n```\n<<<<<<< SEARCH\n    {BROKEN}\n=======\n    {FIXED}\n>>>>>>> REPLACE\n```\n\nAll fixed"
    ],
    after_interrupt="n\r",
    always=("calc.py", "--auto-test", "--test-cmd", "sh check.sh"),
    one_shot=("--message",),
    resume=("--restore-chat-history",),
    prompt=r"^(diff)?>\Z",
    interrupted="command output to the chat",
    login=("Login to OpenRouter",),
    quit="/exit",
)
TOOLS = (CLAUDE, CODEX, AIDER, GEMINI, OPENCODE)
