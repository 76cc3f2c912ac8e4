"""Work that goes on at the provider after its call has ended: background responses and batches."""

import contextlib
import functools
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import h11
from msgspec.structs import replace

from agent_run._policy.metering.endpoints import Endpoint
from agent_run._policy.metering.replies import Reply
from agent_run._policy.metering.requests import Batch
from agent_run._policy.routes import Url
from agent_run._supervisor.proxy.config import Config
from agent_run._supervisor.proxy.credentials import Outgoing
from agent_run._supervisor.proxy.dialer import Dialer, close_gently
from agent_run._supervisor.proxy.http import Peer, Refusal

T = TypeVar("T")
Poll = Callable[[], tuple[int, Reply]]  # gives the status too

_MAX_KEPT = 10_000  # beyond that the oldest is forgotten, and keeps its estimate
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS, _TIMEOUT_SECONDS = 0.5, 10.0, 30.0
_MAX_FAILED_POLLS = 10
_ID = re.compile(r"[A-Za-z0-9_=+-]+")
_NOT_FOR_POLLS = (b"content-", b"transfer-", b"accept", b"x-http-method", b"x-method", b"if-", b"idempotency")


@dataclass(eq=False)
class Job:
    id: str
    finish: Callable[[Reply | None], None]  # gets the reply that has its result, or None if none will come
    requests: int = 0  # of a batch
    poll: Poll | None = None
    due: float = 0
    pause: float = _MIN_POLL_SECONDS
    failures: int = 0


_lock = threading.Lock()
_jobs: dict[tuple[Url, str], Job] = {}  # by where each can be fetched
_uploads: dict[tuple[Url, str], Batch] = {}
_has_poller = False


def note_upload(upstream: Url, file_id: str, batch: Batch) -> None:
    with _lock:
        _uploads[upstream, file_id] = batch
        _trim(_uploads)


def uploaded(upstream: Url, file_id: str) -> Batch | None:
    return _uploads.get((upstream, file_id))


def _trim(kept: dict[tuple[Url, str], T]) -> T | None:
    return kept.pop(next(iter(kept))) if len(kept) > _MAX_KEPT else None


def add(upstream: Url, started_at: Endpoint, job: Job) -> None:
    global _has_poller
    # Gemini names a batch from the top of its API, and the others from the path that made it.
    base = started_at.path.partition("/models/")[0]
    key = upstream, f"{base}/{job.id.lower()}"
    job.due = time.monotonic() + job.pause
    with _lock:
        forgotten = _jobs.pop(key, None)
        _jobs[key] = job
        forgotten = forgotten or _trim(_jobs)
        starts_poller, _has_poller = job.poll and not _has_poller, _has_poller or bool(job.poll)
    if starts_poller:
        threading.Thread(target=_poll_forever, daemon=True).start()
    if forgotten:
        forgotten.finish(None)


def fetched_by(upstream: Url, endpoint: Endpoint) -> Job | None:
    """Only the job's own address will do. Elsewhere the agent could have a forged result echoed."""
    if not (_jobs and endpoint.is_free and endpoint.is_plain) or endpoint.hides_usage:
        return None
    return _jobs.get((upstream, re.sub(r"/(results|cancel)$", "", endpoint.path)))


def finish_if_over(job: Job, reply: Reply) -> None:
    is_its_own = reply.form == "results" or reply.id == job.id
    has_ended = 0 < job.requests == len(reply.results) or (reply.status and not reply.is_running)
    if is_its_own and has_ended and (reply.is_whole or reply.is_final):
        _finish(job, reply)


def _finish(job: Job, reply: Reply | None) -> None:
    with _lock:
        keys = [key for key, other in _jobs.items() if other is job]
        for key in keys:
            del _jobs[key]
    if keys:
        job.finish(reply)


class Poller:
    """Fetches the result of a call with that call's own key. The agent sees nothing of it."""

    def __init__(self, config: Config, dialer: Dialer, outgoing: Outgoing) -> None:
        self._config, self._dialer, self._outgoing = config, dialer, outgoing

    def for_job(self, job_id: str) -> Poll | None:
        """None if the key's rules would deny that request, or want it in the ledger."""
        outgoing = self._outgoing
        if not _ID.fullmatch(job_id):
            return None
        headers = [pair for pair in outgoing.headers if not pair[0].lower().startswith(_NOT_FOR_POLLS)]
        headers.append((b"Accept-Encoding", b"identity"))
        target, beneath = _with_id(outgoing.target, job_id), _with_id(outgoing.beneath, job_id)
        fetch = replace(outgoing, target=target, beneath=beneath, headers=headers)
        return functools.partial(self._fetch, fetch) if self._is_allowed(fetch) else None

    def _is_allowed(self, fetch: Outgoing) -> bool:
        if not (lists := [one for one in self._config.key_rules if one.secret in fetch.names]):
            return True
        from agent_run._policy.rules import judging, reading

        try:
            verdict = judging.judge(lists, reading.Request("GET", fetch.beneath, [], _NoBody()))
        except reading.Unclear:
            return False
        return not (verdict.denied or verdict.entries())

    def _fetch(self, fetch: Outgoing) -> tuple[int, Reply]:
        reply = Reply("json")
        peer = Peer(self._dialer.to_upstream(fetch.upstream, fetch.name), h11.CLIENT)
        try:
            peer.socket.settimeout(_TIMEOUT_SECONDS)
            peer.send_request(b"GET", fetch.target, fetch.headers)
            peer.flush()
            response = peer.receive_head()
            while (piece := peer.receive_piece()) is not None:
                reply.feed(piece)
            reply.end()
            return response.status_code if isinstance(response, h11.Response) else 0, reply
        finally:
            close_gently(peer.socket)


class _NoBody:
    def start(self, size: int) -> bytes:
        return b""

    def whole(self) -> bytes:
        return b""


def _with_id(target: str, job_id: str) -> str:
    path, _, query = target.partition("?")
    kept = "&".join(part for part in query.split("&") if part.startswith("api-version="))
    return f"{path.rstrip('/')}/{job_id}{'?' * bool(kept)}{kept}"


def _poll_forever() -> None:
    while True:
        time.sleep(_MIN_POLL_SECONDS / 2)
        with _lock:
            due = [job for job in _jobs.values() if job.poll and job.due <= time.monotonic()]
        for job in due:
            with contextlib.suppress(OSError, Refusal):  # the next call is refused if the books are damaged
                _poll(job)


def _poll(job: Job) -> None:
    assert job.poll is not None
    job.pause = min(job.pause * 1.5, _MAX_POLL_SECONDS)
    job.due, job.failures, status = time.monotonic() + job.pause, job.failures + 1, 0
    with contextlib.suppress(OSError, Refusal, h11.ProtocolError):
        status, reply = job.poll()
    if status == 200 and reply.id == job.id and reply.status:
        job.failures = 0
        finish_if_over(job, reply)
    elif status == 404 or job.failures >= _MAX_FAILED_POLLS:
        _finish(job, None)
