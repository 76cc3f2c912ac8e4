"""The server behind `agent-ctl mcp`. Its tools act in one sandbox, and none can change what that may do."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import TypedDict

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

import agent_run
from agent_run._api.sandbox import for_an_adapter
from agent_run.errors import describe
from agent_run.integrations._results import explaining_refused_writes

MAX_OUTPUT_BYTES = 64 << 10
MAX_FILE_BYTES = 16 << 20
PAGE_CHARACTERS = 64_000


class ExecResult(TypedDict):
    outcome: str
    exit_code: int | None
    reason: str
    stdout: str
    stderr: str
    truncated: bool
    denials: list[str]


@contextlib.contextmanager
def _told_to_the_model() -> Iterator[None]:
    try:
        yield
    except (agent_run.SwitchedOff, agent_run.SandboxClosed) as error:
        ended = str(error).removesuffix(" Open a new one")
        raise ToolError(f"{ended} Do not retry or work around this: stop, and tell the user.") from None
    except (agent_run.Error, OSError) as error:
        raise ToolError(describe(error)) from None


def build_server(box: agent_run.AsyncSandbox) -> MCPServer:
    instructions = f"These tools act in a sandbox that starts in {box.cwd}. Its rights are fixed."
    server = MCPServer(
        "agent-run", instructions=instructions, version=agent_run.__version__, log_level="WARNING"
    )

    @server.tool(name="exec")
    async def execute(
        command: str | list[str], cwd: str | None = None, timeout: float = 120, input: str | None = None
    ) -> ExecResult:
        """Run a shell line, or a list of a program and its arguments. The timeout is in seconds.

        Files and background processes persist between calls. Long output loses its middle, and `truncated`
        says so. `denials` says what the sandbox refused, and what to do instead.
        """
        words = ["sh", "-c", command] if isinstance(command, str) else command
        with _told_to_the_model():
            result = await box.exec(words, cwd=cwd, timeout=timeout, input=input, max_output=MAX_OUTPUT_BYTES)
        return {
            "outcome": result.outcome,
            "exit_code": result.exit_code,
            "reason": result.reason,
            "stdout": result.stdout.decode(errors="replace"),
            "stderr": result.stderr.decode(errors="replace"),
            "truncated": result.truncated,
            "denials": result.denials,
        }

    @server.tool(structured_output=False)
    async def read_file(path: str, offset: int = 0) -> str:
        """Read a UTF-8 text file, from a character offset. A long one comes in pages."""
        if offset < 0:
            raise ToolError("offset counts characters from the start, so it cannot be negative")
        with _told_to_the_model():
            content = await box.read_file(path, max_bytes=MAX_FILE_BYTES)
        try:
            text = content.decode()
        except UnicodeDecodeError:
            raise ToolError(f"{path} is not UTF-8 text. Look at it with exec, such as od or base64") from None
        end = offset + PAGE_CHARACTERS
        more = f"\n[{len(text) - end} more characters: read again with offset={end}]"
        return text[offset:end] + (more if len(text) > end else "")

    @server.tool(structured_output=False)
    async def write_file(path: str, content: str) -> str:
        """Create or replace a text file, and any missing parent directories."""
        with _told_to_the_model(), explaining_refused_writes():
            await box.write_file(path, content)
        return f"Wrote {len(content)} characters to {path}"

    return server


def serve(options: agent_run.Options) -> None:
    """The sandbox is opened once. If someone stops it, no tool opens another."""

    async def main() -> None:
        async with for_an_adapter(agent_run.AsyncSandbox(**options)) as box:
            await build_server(box).run_stdio_async()

    asyncio.run(main())
