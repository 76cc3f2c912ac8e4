"""What every adapter's `guard` does, whatever the framework calls it."""

import contextlib
import difflib
import json
import re
import socket
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass

from agent_run import AsyncSandbox, LaunchError, PolicyError, Sandbox, guest
from agent_run._api.late_spending import spend
from agent_run._api.loop_calls import EffectBlock, Loop, Request
from agent_run._supervisor.client.waiting import await_steps, block
from agent_run._text import quoted, storable

Box = Sandbox | AsyncSandbox
Tiers = Mapping[str, int]

_ANY_OTHER = "*"
_MAX_NAME = 128
_MAX_DETAIL = 1000


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What one call to a model used. No token is in two of the counts."""

    model: str | None
    input: int
    cache_read: int
    cache_write: int
    output: int
    usd: float | None = None

    @classmethod
    def from_totals(
        cls, model: str | None, input: int, read: int, write: int, output: int, usd: float | None = None
    ) -> "Usage":
        """For frameworks whose count of the input includes the cache's reads and writes."""
        fresh = max(0, input - read - write)
        return cls(model=model, input=fresh, cache_read=read, cache_write=write, output=output, usd=usd)

    def fields(self) -> Request:
        return asdict(self) | {"model": _name(self.model) if self.model else None}


class ToolEffect(EffectBlock):
    """The effect of a tool that has a tier. Some frameworks never say that its call is over."""

    _first_line: guest._Line | None = None
    _is_abandoned = False

    def _send(self, request: Request) -> guest._Line:
        line = super()._send(request)
        self._first_line = self._first_line or line
        if self._is_abandoned:
            self.abandon()
        return line

    def abandon(self) -> None:
        """From any thread. It withdraws a request for approval, and leaves a started effect unknown."""
        self._is_abandoned = True
        if self._first_line:
            with contextlib.suppress(OSError):
                self._first_line.socket.shutdown(socket.SHUT_RDWR)

    def end(self, state: str, result: str | None = None) -> None:
        """For frameworks that tell of a tool's end, but do not show its exception."""
        with self._line.socket if self._line else contextlib.nullcontext():
            self._end(state, result and storable(result)[:500])


class Guard:
    """Each step can be awaited or blocked on. All raise SwitchedOff or SandboxClosed after a stop."""

    def __init__(self, box: Box, tiers: Tiers | None) -> None:
        if not isinstance(box, Sandbox | AsyncSandbox):
            raise TypeError(f"{box!r} will not do. Give an agent_run.AsyncSandbox or Sandbox")
        self._box, self._tiers = box, checked_tiers(tiers)
        self._unseen = set(self._tiers) - {_ANY_OTHER}  # names that no tool is known to have
        self.has_refused = False  # a blocking call, for frameworks that may swallow the error

    def _loop(self) -> Loop:
        return (self._box._opened if isinstance(self._box, Sandbox) else self._box._opened_now()).loop

    async def _open_loop(self) -> Loop:
        return self._loop() if isinstance(self._box, Sandbox) else await self._box._loop()

    def check(self) -> None:
        self._loop().check()

    async def acheck(self) -> None:
        await (await self._open_loop()).acheck()

    def admit(self, tool: str | None = None) -> None:
        """Count a call of this tool, or else of the model, if the switch and the budgets allow one."""
        with self._noting_refusal():
            self.check()
            block(self._loop().ask("call", tool=tool and _name(tool)))
            self.check()

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except LaunchError:
            self.has_refused = True
            raise

    async def aadmit(self, tool: str | None = None) -> None:
        await self.acheck()
        await await_steps(self._loop().ask("call", tool=tool and _name(tool)))
        await self.acheck()  # the answer is stale if another task has held up the event loop

    def report(self, usage: Usage) -> None:
        with self._noting_refusal():
            block(spend(self._loop(), "usage", usage.fields()))

    async def areport(self, usage: Usage) -> None:
        await await_steps(spend(await self._open_loop(), "usage", usage.fields()))

    def note_tools(self, names: Iterable[str]) -> None:
        """The agent has these tools, so their names in `tiers` are not misspelt."""
        self._unseen = self._unseen.difference(names)

    def _check_spelling(self, tool: str, tier: int | None) -> None:
        """A slip in `tiers` must not let the tool that was meant run with a lower tier, or none."""
        self.note_tools([tool])
        higher = (name for name in sorted(self._unseen) if self._tiers[name] > (tier or 0))
        if tool not in self._tiers and (slip := next((n for n in higher if is_a_slip(n, tool)), None)):
            raise PolicyError(
                f"tiers names {quoted(slip)}, but the agent called {quoted(tool)}. "
                "Correct the name, or if these are two tools, give each a tier"
            )

    def effect_of(self, tool: str, arguments: object) -> ToolEffect | None:
        """None for a tool without a tier. To enter an effect counts the call, so it needs no `admit`."""
        tier = self._tiers.get(tool, self._tiers.get(_ANY_OTHER))
        self._check_spelling(_name(tool), tier)
        if tier is None:
            return None
        request = {"name": _name(tool), "tier": tier, "compensate": None, "detail": _detail(arguments)}
        return ToolEffect(request, None, self._loop, self._open_loop)

    @contextlib.contextmanager
    def calling(self, tool: str, arguments: object) -> Iterator[None]:
        """Around a tool's call. Raises guest.Refused if a person or a circuit breaker refuses it."""
        if (effect := self.effect_of(tool, arguments)) is None:
            self.admit(tool)
        try:
            with effect or contextlib.nullcontext():
                yield
        except Exception as error:
            if not isinstance(error, LaunchError):
                self.check()  # a tool may have its own error for a stopped sandbox
            raise

    @contextlib.asynccontextmanager
    async def acalling(self, tool: str, arguments: object) -> AsyncIterator[None]:
        if (effect := self.effect_of(tool, arguments)) is None:
            await self.aadmit(tool)
        try:
            async with effect or contextlib.nullcontext():
                yield
        except Exception as error:
            if not isinstance(error, LaunchError):
                await self.acheck()
            raise


def is_a_slip(name: str, meant: str) -> bool:
    """Whether they differ by one letter at most, or one swap, apart from case and separators."""
    one, other = (re.sub(r"[-_. ]", "", text.lower()) for text in (name, meant))
    matcher = difflib.SequenceMatcher(None, one, other)
    unmatched = len(one) + len(other) - 2 * sum(part.size for part in matcher.get_matching_blocks())
    return unmatched <= 2 and matcher.ratio() >= 0.75


def checked_tiers(tiers: Tiers | None) -> dict[str, int]:
    example = 'Write it like {"send_email": 3}'
    if not isinstance(tiers, Mapping | None):
        raise PolicyError(f"tiers must map the names of tools to 1, 2 or 3. {example}")
    for tool, tier in (tiers or {}).items():
        if not (isinstance(tool, str) and tool):
            raise PolicyError(f"tiers: {quoted(tool)} is not the name of a tool. {example}")
        if type(tier) is not int or tier not in (1, 2, 3):
            raise PolicyError(f"tiers: {quoted(tier)} will not do for {quoted(tool)}. Give 1, 2 or 3")
    return dict(tiers or {})


def refusal_for_the_model(refused: guest.Refused) -> str:
    return f"agent-run: the tool was not called: {refused.reason}"


def _name(name: str) -> str:
    """A model can make up any name."""
    return storable(name)[:_MAX_NAME]


def _detail(arguments: object) -> str:
    """What a person sees before approving. A cut is marked, since it may hide what matters."""
    try:
        text = (
            arguments
            if isinstance(arguments, str)
            else json.dumps(arguments, ensure_ascii=False, default=str)
        )
    except (TypeError, ValueError, RecursionError):
        text = repr(arguments)
    text = storable(text)
    if len(text) <= _MAX_DETAIL:
        return text
    mark = f" [cut: {len(text)} characters in all]"
    return text[: _MAX_DETAIL - len(mark)] + mark
