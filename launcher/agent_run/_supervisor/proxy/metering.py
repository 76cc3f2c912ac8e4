"""Keeping one call's cost on the books, from before it is sent until the provider has finished."""

import time
from collections.abc import Callable, Sequence

import h11
from msgspec.structs import replace

from agent_run._policy import budgets
from agent_run._policy.metering import charges, replies
from agent_run._policy.metering.replies import Reply
from agent_run._policy.metering.requests import BATCH_TERMS, Batch, tokens_in
from agent_run._policy.metering.usage import Usage
from agent_run._state.live.booking import Booking
from agent_run._supervisor.proxy import jobs
from agent_run._supervisor.proxy.credentials import Outgoing
from agent_run._supervisor.proxy.http import header
from agent_run._supervisor.proxy.inspection import Inspection, Unmeterable
from agent_run._supervisor.proxy.pricing import Pricing

_WRITING = ("chat", "response", "model")
_RESERVED_TOKENS = 4096
_BOOKED_EVERY_BYTES = 768  # of a stream's text
_MAX_TOKENS_PER_SECOND = 500


class Meter:
    """The cost is on the books before the agent has the reply, so that its next call finds it there."""

    def __init__(
        self,
        found: Inspection,
        outgoing: Outgoing,
        booking: Booking,
        pricing: Pricing,
        poller: jobs.Poller | None,
    ) -> None:
        """It gets a poller only under a budget in tokens or usd."""
        self._is_text_of_unknown_size, self._upload = found.is_text_of_unknown_size, found.batch
        self._outgoing, self._booking, self._pricing = outgoing, booking, pricing
        self._endpoint, self._asked, self._poller = found.endpoint, found.asked, poller
        self._batch = found.batch if found.endpoint.kind == "batch" else None
        self._fetched = jobs.fetched_by(outgoing.upstream, found.endpoint)
        self._reply, self._status = Reply("binary"), 0
        self._started = time.monotonic()
        self._booked = (0, 0)  # the reply's revision and the size of its text
        self._is_settled = False

    def admit(self, on_refusal: Callable[[str], None]) -> None:
        """Raises Unmeterable, or booking.Refused."""
        if self._endpoint.is_free:
            self._booking.admit(budgets.METERED, {}, {}, on_refusal)
            return
        pending = reserved = self._if_killed()
        if self._batch:
            self._check_room(pending)
        else:
            reserved = self._estimated(charges.estimate(self._asked, (), "", _RESERVED_TOKENS))
        self._booking.admit(budgets.METERED, pending, reserved, on_refusal)
        self._started = time.monotonic()

    def _check_room(self, most: dict[str, float]) -> None:
        for key, left in self._booking.room().items():
            if most.get(key, 0) > left:
                cost, room = (
                    f"${n:.2f}" if key == "usd" else f"{n:.0f} tokens" for n in (most[key], max(left, 0))
                )
                raise Unmeterable(
                    f"this batch can cost up to {cost}, and the budget has {room} left. "
                    "Send fewer requests, or limit the output of each"
                )

    def on_sent(self, size: int) -> None:
        """For a body whose length was not announced."""
        if self._is_text_of_unknown_size and tokens_in(size) > self._asked.counts["input_tokens"]:
            self._asked = replace(self._asked, counts={"input_tokens": tokens_in(size)})
            self._booking.book({}, self._if_killed())

    def on_head(self, response: h11.Response) -> None:
        self._status, content_type = response.status_code, header(response, b"content-type")
        form = replies.form_of(content_type)
        if self._fetched and self._fetched.requests and self._endpoint.path.endswith("/results"):
            form = "results"
        elif self._endpoint.is_free and form != "events":
            is_download = self._endpoint.path.endswith(("/content", ":download", "/results"))
            form = "binary" if is_download or b"json" not in content_type.lower() else form
        self._reply = Reply(form)

    def on_data(self, data: bytes) -> None:
        reply = self._reply
        reply.feed(data)
        if reply.form != "events":
            return
        revision, text_bytes = self._booked
        if reply.is_final and reply.revision != revision:
            self._booked = reply.revision, text_bytes
            self._book_result(is_over=False)
        elif reply.is_final or self._endpoint.is_free:
            return
        elif reply.revision != revision or reply.text_bytes() - text_bytes >= _BOOKED_EVERY_BYTES:
            self._booked = reply.revision, reply.text_bytes()
            self._booking.book({}, self._if_killed())

    def on_end(self) -> None:
        self._reply.end()
        self.settle(was_sent=True)

    def settle(self, *, was_sent: bool) -> None:
        if not self._is_settled:
            self._is_settled = True
            if was_sent:
                self._book_result(is_over=True)
            else:
                self._booking.book({}, {})

    def unlisted_model(self) -> str:
        """The model that has answered, if its price is a guess."""
        model = self._reply.model or self._asked.model
        has_answered = 200 <= self._status < 300 and not self._endpoint.is_free
        is_unlisted = model and has_answered and self._pricing.must_guess(model)
        is_billed = is_unlisted and any(part.cost is not None for part in self._reply.usage(model))
        return model if is_unlisted and not is_billed else ""

    def _book_result(self, *, is_over: bool) -> None:
        reply, is_success = self._reply, 200 <= self._status < 300
        used = reply.usage(self._asked.model)
        if self._endpoint.is_free:
            self._book_free_call(used if is_success else [])
        elif self._batch and is_success:
            self._book_batch(self._batch)
        elif used and reply.is_final:
            self._booking.book(self._pricing.amounts(used, is_estimate=False), {})
        elif not is_over:
            pass
        elif is_success and self._is_in_background and reply.id:
            self._follow()
        elif used or not self._status or self._may_have_worked():
            self._booking.book(self._so_far(), {})
        else:
            self._booking.book({}, {})

    def _may_have_worked(self) -> bool:
        return charges.did_work(self._status, time.monotonic() - self._started, self._reply.text_bytes())

    def _book_free_call(self, used: Sequence[Usage]) -> None:
        """One that reports tokens was not free after all, unless it only shows a stored result again."""
        reply, upstream = self._reply, self._outgoing.upstream
        if self._fetched and self._status == 200:
            jobs.finish_if_over(self._fetched, reply)
        elif any(part.tokens for part in used) and not self._endpoint.names(reply.id):
            self._booking.book(self._pricing.amounts(used, is_estimate=False), {})
        elif self._upload and reply.id:
            jobs.note_upload(upstream, reply.id, self._upload)

    @property
    def _is_in_background(self) -> bool:
        reply = self._reply
        is_left_running = reply.is_running and reply.is_whole and reply.form == "json"
        is_asked = self._asked.is_background or reply.is_background
        return self._endpoint.kind == "response" and (is_asked or is_left_running)

    def _estimated(self, parts: Sequence[Usage]) -> dict[str, float]:
        return self._pricing.amounts(parts, is_estimate=True)

    def _if_killed(self) -> dict[str, float]:
        """Under a budget it keeps its reserve, or an agent could exit each time just before the usage."""
        keeps_reserve = self._poller and self._endpoint.kind in _WRITING
        return self._so_far(min(self._asked.max_output, _RESERVED_TOKENS) if keeps_reserve else 0)

    def _so_far(self, least_output: float = 0) -> dict[str, float]:
        """What it is charged if nothing more is learned of it."""
        asked, reply = self._asked, self._reply
        if self._batch:
            return self._estimated(self._batch.most)
        written = reply.size if self._is_unreadable else reply.text_bytes()
        output = asked.max_output if self._is_in_background else max(least_output, tokens_in(written))
        return self._estimated(charges.estimate(asked, reply.usage(asked.model), reply.model, output))

    @property
    def _is_unreadable(self) -> bool:
        """An agent can ask for a model's reply in a form that is not known here, such as protobuf."""
        reply = self._reply
        is_from_model = self._asked.model and self._endpoint.kind in _WRITING and 200 <= self._status < 300
        return bool(is_from_model and reply.is_whole and not reply.revision and not reply.text_bytes())

    def _follow(self) -> None:
        """It stays a call under way if the proxy can wait for its result. If not, it is like a batch."""
        most, booking, pricing, started = self._so_far(), self._booking, self._pricing, self._started
        asked = replace(self._asked, model=self._reply.model or self._asked.model)

        def finish(result: Reply | None) -> None:
            if result is None:
                booking.book(most, {})
            elif used := result.usage(asked.model):
                booking.book(pricing.amounts(used, is_estimate=False), {})
            else:  # it was cancelled, or failed
                output = min(asked.max_output, round((time.monotonic() - started) * _MAX_TOKENS_PER_SECOND))
                booking.book(pricing.amounts(charges.estimate(asked, (), "", output), is_estimate=True), {})

        poll = self._poller.for_job(self._reply.id) if self._poller else None
        if poll:
            booking.book({}, most)
        else:
            booking.book(most, {})
        jobs.add(self._outgoing.upstream, self._endpoint, jobs.Job(self._reply.id, finish, poll=poll))

    def _book_batch(self, batch: Batch) -> None:
        """It is charged the most that it can cost, until the agent fetches its result."""
        booking, pricing = self._booking, self._pricing
        model = batch.most[0].model if len(batch.most) == 1 else ""

        def finish(result: Reply | None) -> None:
            if result is None:
                return
            if len(result.results) == batch.requests:
                used = [part for parts in result.results for part in parts]
            else:
                used = [replace(part, calls=batch.requests) for part in result.usage(model)]
                if not used and result.status != "failed":  # then none of its requests has run
                    return
            used = [replace(part, model=part.model or model, terms=BATCH_TERMS) for part in used]
            booking.book(pricing.amounts(used, is_estimate=False), {})

        booking.book(self._so_far(), {})
        if self._reply.id:
            jobs.add(
                self._outgoing.upstream, self._endpoint, jobs.Job(self._reply.id, finish, batch.requests)
            )
