"""Holding requests to their secret's rules. Loaded only by a proxy that has rules.

The proxy records an effect as a cooperative agent would, in the guest socket's protocol, but over a socket
of its own to the supervisor. So approval, the switch, budgets and breakers treat the two alike.
"""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import msgspec

from agent_run._policy.policy import RuleList
from agent_run._policy.rules import judging, pushes, wording
from agent_run._policy.rules.judging import Match
from agent_run._policy.rules.reading import Request, Unclear
from agent_run._sandbox.posix.polling import is_readable
from agent_run._supervisor.proxy.body import Body
from agent_run._supervisor.proxy.credentials import Outgoing
from agent_run._supervisor.proxy.http import Refusal
from agent_run._text import printable

_RECHECK_SECONDS = 0.25
_RESULT_SECONDS = 10.0  # how long a reply waits for its result to be recorded
_NO_RETRY = [(b"x-should-retry", b"false")]
_NO_SUPERVISOR = {"ok": False, "code": "unavailable", "reason": "the ledger cannot be reached"}
Answer = dict[str, Any]


class Call(Protocol):
    was_sent: bool


class _Entry:
    """One effect in the ledger. Closing this withdraws one that waits, and leaves a started one unknown."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.id = connection, ""

    def ask(self, message: Answer, while_waiting: Callable[[], None]) -> Answer:
        received = b""
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self.connection.sendall(msgspec.json.encode(message) + b"\n")
            while not received.endswith(b"\n"):
                while not is_readable(self.connection.fileno(), _RECHECK_SECONDS):
                    while_waiting()
                if not (data := self.connection.recv(1 << 16)):
                    break
                received += data
        return (
            msgspec.json.decode(received.splitlines()[0], type=Answer)
            if b"\n" in received
            else _NO_SUPERVISOR
        )

    def end(self, state: str, result: Answer) -> None:
        deadline = time.monotonic() + _RESULT_SECONDS

        def give_up_when_late() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        with contextlib.suppress(OSError):
            self.ask({"op": "result", "effect": self.id, "state": state, "result": result}, give_up_when_late)


class Permit:
    """Leave to send one request, and the entries that it has in the ledger."""

    def __init__(self, check_client: Callable[[], None]) -> None:
        self._check_client = check_client
        self._entries: list[_Entry] = []
        self._call: Call | None = None
        self.is_approved = False  # by a person

    def begin(self, entry: _Entry, match: Match, detail: str) -> None:
        """Returns once the effect may start, which for `ask` is when a person has approved it."""
        name = match.rule.effect or f"{match.rules.secret}-rule-{match.number}"[-128:]
        tier = 3 if match.rule.action == "ask" and not self._entries else 2  # one approval covers it all
        message = {"op": "effect", "name": name, "tier": tier, "detail": detail, "watch": True}
        answer = entry.ask(message, self._check_client)
        if not answer["ok"]:
            status = 503 if answer["code"] in ("unavailable", "busy") else 403
            reason = f"it was not sent, under {match.title}: {printable(answer['reason'])}"
            raise Refusal(status, reason, _NO_RETRY * (status == 403))
        entry.id = answer["effect"]
        self._entries.append(entry)
        self.is_approved |= tier == 3

    def confirm(self, call: Call) -> None:
        """For just before the first byte. A stop may have come while it waited for a server or a budget."""
        self._call = call
        if self._entries:
            self._check_client()
            if self._entries[0].ask({"op": "should_stop"}, self._check_client).get("stop", True):
                raise Refusal(403, "the run is being stopped, so the request was not sent", _NO_RETRY)

    def on_reply(self, status: int) -> None:
        """This is recorded before the agent has the reply, as its run may end at once."""
        is_done = status < 300 or status in (302, 303)
        has_no_reply = status in (502, 504)  # says a gateway, of the server behind it
        self._end("done" if is_done else "unknown" if has_no_reply else "failed", {"status": status})

    def close(self) -> None:
        was_sent = self._call is not None and self._call.was_sent
        self._end("unknown" if was_sent else "failed", {"status": None, "sent": was_sent})

    def _end(self, state: str, result: Answer) -> None:
        while self._entries:
            self._entries.pop().end(state, result)


class Rulebook:
    def __init__(self, lists: Sequence[RuleList], connect_to_ledger: Callable[[], socket.socket]) -> None:
        self._lists, self._connect_to_ledger = lists, connect_to_ledger
        judging.prepare(lists)

    @contextlib.contextmanager
    def permit(
        self,
        method: bytes,
        outgoing: Outgoing,
        body: Body,
        log_refusal: Callable[[str, str], None],
        check_client: Callable[[], None],
    ) -> Iterator[Permit]:
        """Raises a Refusal, or waits for a person. `check_client` raises if the client has hung up."""
        permit = Permit(check_client)
        lists = [one for one in self._lists if one.secret in outgoing.names]
        with contextlib.ExitStack() as connections, contextlib.closing(permit):
            request = None
            try:
                with _judged_by(lists, log_refusal):
                    request = _request(method, outgoing, body) if lists else None
                    effects, detail = _effects_of(lists, request, body) if request else ([], "")
                for match in effects:
                    permit.begin(_Entry(connections.enter_context(self._connect_to_ledger())), match, detail)
            except Refusal as refusal:
                if request and _is_from_git(outgoing):
                    _word_for_git(refusal, request, body)
                raise
            yield permit


@contextlib.contextmanager
def _judged_by(lists: Sequence[RuleList], log_refusal: Callable[[str, str], None]) -> Iterator[None]:
    """Logs whatever is refused within."""
    try:
        try:
            yield
        except Unclear as unclear:
            reason = f"{lists[0].secret} has rules, which cannot judge this request: {unclear}"
            raise Refusal(unclear.status, reason, _NO_RETRY) from None
    except Refusal as refusal:
        log_refusal("rule", refusal.text.removeprefix("agent-run: "))
        raise


def _request(method: bytes, outgoing: Outgoing, body: Body) -> Request:
    headers = [(name.decode().lower(), value.decode("latin-1")) for name, value in outgoing.headers]
    return Request(method.decode(), outgoing.beneath, headers, body)


def _effects_of(lists: Sequence[RuleList], request: Request, body: Body) -> tuple[list[Match], str]:
    """What the request needs in the ledger, and the words for it."""
    verdict = judging.judge(lists, request)
    if verdict.denied:
        raise Refusal(403, wording.denial(verdict.denied, request), _NO_RETRY)
    if not (effects := verdict.entries()):
        return [], ""
    if verdict.asking:
        body.whole()  # so that what is approved is settled, and a client that hangs up is noticed
    return effects, wording.detail(verdict, request, body.start(wording.MAX_DETAIL))


def _is_from_git(outgoing: Outgoing) -> bool:
    return any(name.lower() == b"user-agent" and value[:4] == b"git/" for name, value in outgoing.headers)


def _word_for_git(refusal: Refusal, request: Request, body: Body) -> None:
    """Of an error in answer to a push, git shows only the status. It does show why a ref was rejected."""
    if report := pushes.rejection(request, refusal.text):
        refusal.status, refusal.page = 200, (pushes.REPORT_TYPE, report)
        for _ in body.pieces(lambda: None):  # git reads no answer until it has sent everything
            pass
