"""The commands that the MCP server remembers, so that a model can come back for their output."""

import asyncio
import contextlib
import itertools
import time
from typing import TypedDict

import agent_run
from agent_run._remote import mcp_pages as pages
from agent_run._supervisor.client.waiting import start_task
from agent_run._text import shorten

MAX_RUNNING = 32
MAX_ENDED = 32
_QUIET_SECONDS = 0.3
_REASON_BYTES, _DENIAL_BYTES, _ALL_DENIALS_BYTES = 1000, 1000, 3000


class ExecResult(TypedDict):
    outcome: str
    exit_code: int | None
    reason: str
    stdout: str
    stderr: str
    truncated: bool
    denials: list[str]
    id: int | None


class Progress(TypedDict):
    id: int
    outcome: str
    exit_code: int | None
    reason: str
    stdout: str
    stderr: str
    more: bool
    denials: list[str]


class Command:
    def __init__(self, number: int, words: list[str], *, has_terminal: bool) -> None:
        self.id, self.words = number, words
        self.handle: agent_run.AsyncBackgroundCommand | None = None
        self.result: agent_run.Result | None = None
        self._stdout, self._stderr = pages.Transcript(is_terminal=has_terminal), pages.Transcript()
        self._changed = asyncio.Event()

    def on_output(self, chunk: agent_run.Chunk) -> None:
        (self._stdout if chunk.stream == "stdout" else self._stderr).add(chunk)
        self._changed.set()

    def on_end(self, result: agent_run.Result) -> None:
        self.result = result
        for transcript in (self._stdout, self._stderr):
            transcript.add(b"", is_last=True)
        self._changed.set()

    @property
    def unread(self) -> int:
        return self._stdout.unread + self._stderr.unread

    async def wait_for_output(self, seconds: float) -> None:
        """Returns early at the command's end, with a full page, or when new output has come to rest."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(TimeoutError):
            while self.result is None and self.unread < pages.PAGE_BYTES:
                left = deadline - time.monotonic()
                self._changed.clear()
                await asyncio.wait_for(
                    self._changed.wait(), min(left, _QUIET_SECONDS) if self.unread else left
                )

    def summary(self) -> ExecResult:
        """For one that has ended: the start and the end of its output."""
        report = self._status()
        for_stdout, for_stderr = self._shares(report)
        stdout = self._stdout.both_ends(for_stdout, self.id)
        stderr = self._stderr.both_ends(for_stderr, self.id)
        return {
            "outcome": report["outcome"],
            "exit_code": report["exit_code"],
            "reason": report["reason"],
            "stdout": stdout,
            "stderr": stderr,
            "truncated": self.unread > 0,
            "denials": report["denials"],
            "id": self.id if self.unread else None,
        }

    def progress(self, *, latest: bool = False) -> Progress:
        report, page = self._status(), pages.Transcript.last_page if latest else pages.Transcript.next_page
        for_stdout, for_stderr = self._shares(report)
        report["stdout"], report["stderr"] = page(self._stdout, for_stdout), page(self._stderr, for_stderr)
        report["more"] = self.unread > 0
        return report

    def _shares(self, report: Progress) -> tuple[int, int]:
        spare = len("truncated")  # a summary's keys are a little longer
        return pages.shares(pages.PAGE_BYTES - pages.size(report) - spare, self._stdout, self._stderr)

    def _status(self) -> Progress:
        result = self.result
        denials = [pages.clip(denial, _DENIAL_BYTES) for denial in result.denials] if result else []
        while pages.size(denials) > _ALL_DENIALS_BYTES:
            denials.pop()
        return {
            "id": self.id,
            "outcome": result.outcome if result else "running",
            "exit_code": result.exit_code if result else None,
            "reason": pages.clip(result.reason, _REASON_BYTES) if result else "",
            "stdout": "",
            "stderr": "",
            "more": False,
            "denials": denials,
        }


class Commands:
    """Those that run in the background, and the last few that have ended."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._running: dict[int, Command] = {}
        self._ended: dict[int, Command] = {}

    def new(self, command: str | list[str], *, has_terminal: bool = False) -> Command:
        words = ["sh", "-c", command] if isinstance(command, str) else command
        return Command(next(self._numbers), words, has_terminal=has_terminal)

    def keep_ended(self, command: Command) -> None:
        self._ended[command.id] = command
        if len(self._ended) > MAX_ENDED:
            del self._ended[next(iter(self._ended))]

    def check_room(self) -> None:
        if len(self._running) >= MAX_RUNNING:
            raise agent_run.Error(
                f"at most {MAX_RUNNING} can run in the background. Kill one. {self._list()}"
            )

    def follow(self, command: Command, handle: agent_run.AsyncBackgroundCommand) -> None:
        async def to_its_end() -> None:
            try:
                command.on_end(await handle.wait())
                self.keep_ended(command)
            finally:
                del self._running[command.id]

        command.handle, self._running[command.id] = handle, command
        start_task(to_its_end())

    def find(self, number: int) -> Command:
        if command := self._running.get(number) or self._ended.get(number):
            return command
        raise agent_run.Error(f"no command has id={number}, or its output is no longer kept. {self._list()}")

    def _list(self) -> str:
        lines = (f"id={one.id}: {shorten(' '.join(one.words), 60)}" for one in self._running.values())
        return f"Running now: {'; '.join(lines) or 'none'}"
