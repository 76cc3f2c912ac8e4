"""The server behind `agent-ctl mcp`. Its tools act in one sandbox, and none can change what that may do."""

import asyncio
import contextlib
import signal
from collections.abc import Iterator
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent, ToolAnnotations
from pydantic import Field

import agent_run
from agent_run._api.sandbox import for_an_adapter
from agent_run._remote import mcp_pages as pages
from agent_run._remote.mcp_commands import Command, Commands, ExecResult, Progress
from agent_run._supervisor.client.waiting import start_task
from agent_run.errors import describe
from agent_run.integrations._results import explaining_refused_writes

MAX_FILE_BYTES = 16 << 20
_SEARCHED_OUTPUT_BYTES = 32 << 10  # for signs of a denial. The model's copy is kept apart
_WRITE_SECONDS = 10
_DO_NOT_RETRY = "Do not retry or work around this: stop, and tell the user."
# A model reads lines, not a screen, and cannot leave a pager.
_PLAIN_TERMINAL = {"TERM": "dumb", "PAGER": "cat"}

# Less than the minute after which some clients give a call up.
Wait = Annotated[float, Field(ge=0, le=50)]


def _hints(title: str, *, changes: bool, is_repeatable: bool, runs_code: bool = False) -> dict[str, Any]:
    """Code may reach whichever hosts the sandbox was granted, so it counts as acting on an open world."""
    annotations = ToolAnnotations(
        title=title,
        read_only_hint=not changes,
        destructive_hint=changes,
        idempotent_hint=is_repeatable,
        open_world_hint=runs_code,
    )
    return {"title": title, "annotations": annotations}


class _Server(MCPServer):
    async def call_tool(self, *arguments: Any, **keywords: Any) -> Any:
        """An error can quote a whole argument, and must fit in a page too."""
        try:
            return await super().call_tool(*arguments, **keywords)
        except ToolError as error:
            error.args = (pages.clip(str(error)),)
            raise


@contextlib.contextmanager
def _told_to_the_model() -> Iterator[None]:
    try:
        yield
    except (agent_run.SwitchedOff, agent_run.SandboxClosed) as error:
        raise ToolError(f"{str(error).removesuffix(' Open a new one')} {_DO_NOT_RETRY}") from None
    except (agent_run.Error, OSError) as error:
        raise ToolError(describe(error)) from None


def _answer(command: Command, report: ExecResult | Progress) -> CallToolResult:
    """An exit status is the command's own answer. Being cut short is an error, unless the model asked."""
    result = command.result
    is_error = result is not None and result.outcome not in ("exited", "crashed") and result.code != "killed"
    text = TextContent(type="text", text=pages.as_json(report))
    return CallToolResult(content=[text], structured_content=dict(report), is_error=is_error)


def build_server(box: agent_run.AsyncSandbox) -> MCPServer:
    instructions = f"These tools act in a sandbox that starts in {box.cwd}. Its rights are fixed."
    server = _Server(
        "agent-run", instructions=instructions, version=agent_run.__version__, log_level="WARNING"
    )
    commands = Commands()
    _add_exec(server, box, commands)
    _add_file_tools(server, box)
    _add_background_tools(server, box, commands)
    return server


def _add_exec(server: MCPServer, box: agent_run.AsyncSandbox, commands: Commands) -> None:
    @server.tool(name="exec", **_hints("Run a command", changes=True, is_repeatable=False, runs_code=True))
    async def execute(
        command: str | list[str], cwd: str | None = None, timeout: float = 120, input: str | None = None
    ) -> Annotated[CallToolResult, ExecResult]:
        """Run a shell line, or a list of a program and its arguments. The timeout is in seconds.

        Files and background processes persist between calls. For a server or a REPL, use `start`. Long output
        loses its middle: `truncated` says so, and `read_output` gives the rest. `denials` says what the
        sandbox refused, and what to do instead.
        """
        new = commands.new(command)
        with _told_to_the_model():
            result = await box.exec(
                new.words,
                cwd=cwd,
                timeout=timeout,
                input=input,
                on_output=new.on_output,
                max_output=_SEARCHED_OUTPUT_BYTES,
            )
        new.on_end(result)
        summary = new.summary()
        if summary["truncated"]:
            commands.keep_ended(new)
        return _answer(new, summary)


def _add_file_tools(server: MCPServer, box: agent_run.AsyncSandbox) -> None:
    @server.tool(structured_output=False, **_hints("Read a file", changes=False, is_repeatable=True))
    async def read_file(path: str, offset: int = 0) -> str:
        """Read a UTF-8 text file, from a character offset. A long one comes in pages."""
        if offset < 0:
            raise ToolError("offset counts characters from the start, so it cannot be negative")
        with _told_to_the_model():
            content = await box.read_file(path, max_bytes=MAX_FILE_BYTES)
        try:
            return pages.file_page(content.decode(), offset)
        except UnicodeDecodeError:
            raise ToolError(f"{path} is not UTF-8 text. Look at it with exec, such as od or base64") from None

    @server.tool(structured_output=False, **_hints("Write a file", changes=True, is_repeatable=True))
    async def write_file(path: str, content: str) -> str:
        """Create or replace a text file, and any missing parent directories."""
        with _told_to_the_model(), explaining_refused_writes():
            await box.write_file(path, content)
        return pages.clip(f"Wrote {len(content)} characters to {path}")


def _add_background_tools(server: MCPServer, box: agent_run.AsyncSandbox, commands: Commands) -> None:
    async def find(number: int) -> Command:
        with _told_to_the_model():
            await box.check()
            return commands.find(number)

    @server.tool(**_hints("Start a background command", changes=True, is_repeatable=False, runs_code=True))
    async def start(
        command: str | list[str],
        cwd: str | None = None,
        timeout: float | None = None,
        tty: bool = False,
        wait: Wait = 2,
    ) -> Annotated[CallToolResult, Progress]:
        """Start a shell line or a list of words in the background, such as a dev server or a REPL.

        Returns its `id`, and its first output after at most `wait` seconds. Its `outcome` is `running` until
        it ends, you `kill` it, or `timeout` seconds pass. Set `tty` for a program that wants a terminal, as
        most REPLs do.
        """
        new = commands.new(command, has_terminal=tty)
        with _told_to_the_model():
            commands.check_room()
            handle = await box.start(
                new.words,
                cwd=cwd,
                timeout=timeout,
                tty=tty,
                env=_PLAIN_TERMINAL if tty else None,
                on_output=new.on_output,
                max_output=_SEARCHED_OUTPUT_BYTES,
            )
        commands.follow(new, handle)
        try:
            await new.wait_for_output(wait)
        except asyncio.CancelledError:  # the model will never learn its id
            start_task(handle.kill())
            raise
        return _answer(new, new.progress())

    @server.tool(**_hints("Read a command's output", changes=False, is_repeatable=False))
    async def read_output(
        id: int, wait: Wait = 5, latest: bool = False
    ) -> Annotated[CallToolResult, Progress]:
        """Get the next page of output from a `start`, or from an `exec` that was truncated.

        It waits at most `wait` seconds for some to come. While `more` is true, there is another page. Set
        `latest` to skip to the newest output.
        """
        command = await find(id)
        await command.wait_for_output(wait)
        return _answer(command, command.progress(latest=latest))

    @server.tool(**_hints("Send input to a command", changes=True, is_repeatable=False, runs_code=True))
    async def write_input(
        id: int, text: str = "", close: bool = False, wait: Wait = 5
    ) -> Annotated[CallToolResult, Progress]:
        """Send text to a command from `start`, and get its next output after at most `wait` seconds.

        End each line with a newline. With a `tty`, the character U+0003 is Ctrl-C. `close` ends its input.
        """
        command = await find(id)
        if command.handle is None or command.result:
            raise ToolError(f"command {id} has ended, so it takes no input. See how with read_output")
        with _told_to_the_model():
            try:
                if text:
                    await command.handle.write(text, timeout=_WRITE_SECONDS)
            except TimeoutError:
                raise ToolError(f"command {id} is not reading its input, and got only a part") from None
            if close:
                await command.handle.close_input()
        await command.wait_for_output(wait)
        return _answer(command, command.progress())

    @server.tool(**_hints("Kill a background command", changes=True, is_repeatable=True))
    async def kill(id: int) -> Annotated[CallToolResult, Progress]:
        """Kill a command from `start`, and get its next page of output.

        All that it started is killed too, even if the command itself has ended.
        """
        command = await find(id)
        if command.handle:
            await command.handle.kill()
            command.on_end(await command.handle.wait())
        return _answer(command, command.progress())


async def _serve(options: agent_run.Options) -> None:
    async with for_an_adapter(agent_run.AsyncSandbox(**options)) as box:
        serving = start_task(build_server(box).run_stdio_async())
        await asyncio.shield(serving)


def serve(options: agent_run.Options) -> None:
    """The sandbox is opened once. If someone stops it, no tool opens another.

    SIGINT closes it, and raises KeyboardInterrupt. The caller must then exit without waiting for threads:
    the SDK reads its input in one that nothing can interrupt, so the server's task is never cancelled.
    """
    loop = asyncio.new_event_loop()
    main = loop.create_task(_serve(options))
    loop.add_signal_handler(signal.SIGINT, main.cancel)
    try:
        loop.run_until_complete(main)
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
