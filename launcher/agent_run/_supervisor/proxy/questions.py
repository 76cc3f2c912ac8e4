"""Connections that wait for a person, under network:@ask, and the note in which the proxy lists them."""

import contextlib
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from agent_run._policy import hosts
from agent_run._sandbox.posix.polling import hangs_up, stops_sending
from agent_run._supervisor.proxy.config import MAX_CONNECTIONS
from agent_run._supervisor.proxy.permissions import Permissions
from agent_run._text import duration

MAX_OPEN = 10
MAX_UNANSWERED = 100  # in one attempt, counting those that were given up
MAX_WAITING = MAX_CONNECTIONS // 2  # the other half is left for granted hosts
REFUSED = "an operator has refused it"

_RECHECK_SECONDS = 0.1
_LONGEST_COUNTED_SECONDS = 1.0  # a longer gap between two checks was a pause, which does not count
_SENDING_SECONDS = 1.0  # a client that sends and closes within this has finished, and has not given up


class Unanswered(Exception):
    """The connection is denied with no operator's word. The text says why."""


class Questions:
    def __init__(
        self, permissions: Permissions, run_id: str, seconds: float, announce: Callable[[str, int], None]
    ) -> None:
        self._permissions, self._run_id, self._seconds = permissions, run_id, seconds
        self._announce = announce
        self._lock = threading.Lock()
        self._waiting: Counter[tuple[str, int]] = Counter()
        self._since: dict[tuple[str, int], float] = {}
        self._announced: dict[str, float] = {}  # when each grant that has had no answer was last asked for
        self._applied: tuple[int, str | None] = (0, None)
        self.is_over = False  # the command has exited

    def confirm(self, amendments: int, problem: str | None) -> None:
        """Tell the operator that this many amendments have been carried out."""
        with self._lock, contextlib.suppress(OSError):
            self._applied = amendments, problem
            self._write_note()

    def wait_for_answer(self, host: str, port: int, client: socket.socket) -> None:
        """Returns once the host is granted or refused. Raises Unanswered."""
        permissions, left, last = self._permissions, self._seconds, time.monotonic()
        has_finished = False
        with self._listed(host, port):
            while True:
                record = permissions.refresh()
                if hosts.matching(permissions.rules, host, port) or permissions.is_refused(host, port):
                    self._announced.pop(hosts.grant_for(host, port), None)
                    return
                if record is None or record.is_stopping or self.is_over:
                    raise Unanswered("the run was ending before anyone answered")
                if left <= 0:
                    raise Unanswered(f"nobody answered within {duration(self._seconds)}")
                has_closed = hangs_up if has_finished else stops_sending
                if has_closed(client.fileno(), min(left, _RECHECK_SECONDS)):
                    is_early = not has_finished and self._seconds - left < _SENDING_SECONDS
                    if not (has_finished := is_early and _has_sent_something(client)):
                        raise Unanswered("its client gave up before anyone answered")
                now = time.monotonic()
                left, last = left - min(now - last, _LONGEST_COUNTED_SECONDS), now

    @contextlib.contextmanager
    def _listed(self, host: str, port: int) -> Iterator[None]:
        key, grant, now = (host, port), hosts.grant_for(host, port), time.monotonic()
        with self._lock:
            is_open = self._check_room(grant)
            self._waiting[key] += 1
            is_news = not is_open and now - self._announced.get(grant, -self._seconds) >= self._seconds
            if is_news:
                self._announced[grant] = now
        try:
            self._update(key)
            if is_news:
                self._announce(host, port)
            yield
        finally:
            with self._lock:
                self._waiting -= Counter([key])
            with contextlib.suppress(Unanswered):
                self._update(key)

    def _check_room(self, grant: str) -> bool:
        """Returns whether this question is open already."""
        open_ones = {hosts.grant_for(*key) for key in self._waiting}
        if self._waiting.total() >= MAX_WAITING:
            raise Unanswered(f"nobody was asked, as {MAX_WAITING} connections await an answer already")
        if grant not in open_ones and len(open_ones) >= MAX_OPEN:
            raise Unanswered(f"nobody was asked, as {MAX_OPEN} hosts await an answer already")
        if grant not in self._announced and len(self._announced) >= MAX_UNANSWERED:
            raise Unanswered(f"nobody was asked, as {MAX_UNANSWERED} hosts have had no answer")
        return grant in open_ones

    def _update(self, key: tuple[str, int]) -> None:
        """Lists the host if it has its first client, and takes it off the list if its last has gone."""
        with self._lock:
            if (key in self._waiting) == (key in self._since):
                return
            if self._since.pop(key, None) is None:
                self._since[key] = time.time()
            try:
                self._write_note()
            except OSError as error:
                raise Unanswered(f"nobody could be asked ({error.strerror})") from None

    def _write_note(self) -> None:
        from agent_run._state.live.amendments import ProxyNote, Question, write_note

        questions = tuple(Question(*key, self._since[key]) for key in self._since if key in self._waiting)
        path = self._permissions.files_of(self._run_id).amendments
        write_note(path, ProxyNote(os.getpid(), *self._applied, questions))


def _has_sent_something(client: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    return False
