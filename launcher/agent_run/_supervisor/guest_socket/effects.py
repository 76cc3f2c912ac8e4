"""An attempt's writes to the ledger. Each is on disk before the run hears that it is."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from agent_run._policy import budgets
from agent_run._policy.lifecycle.breaker import Breaker
from agent_run._policy.lifecycle.model import Log
from agent_run._state.history.events import new_id, timestamp
from agent_run._state.history.ledger import Effect, Ledger
from agent_run._state.live import spending
from agent_run._supervisor.guest_socket import requests as asked
from agent_run._supervisor.guest_socket.connections import Connection
from agent_run._supervisor.guest_socket.requests import Refusal
from agent_run._supervisor.run_state import RunState
from agent_run._text import duration, shorten
from agent_run.errors import Error, describe

MAX_ENTRIES = 10_000  # of each kind, in a run
MAX_HELD = 100  # claims, and deferred commands
_MOST_WATCHED = 100  # so that connections are left for their results
_MOST_REFUSALS_LOGGED = 100
_STOPPING = "the run is being stopped, so no new effect may start"
Answer = dict[str, Any]


class Effects:
    def __init__(
        self, run: RunState, on_change: Callable[[], None], start_standby: Callable[[], None]
    ) -> None:
        self._run, self._on_change = run, on_change
        self._policy, self._run_id = run.policy, run.identity.id
        self._start_standby = start_standby
        self._refusals_logged: set[tuple[str, str]] = set()
        self.under_way: set[str] = set()
        self.waiting: dict[str, Connection] = {}  # for approval
        self.by_rule: set[str] = set()  # those that the proxy recorded
        self._to_watch: set[str] = set()  # once they are approved

    @property
    def _ledger(self) -> Ledger:
        return Ledger(self._run.store.history.open())

    def answer(
        self, request: asked.ForTheLedger | asked.Checkpoint | asked.LastCheckpoint, connection: Connection
    ) -> Answer | None:
        if self._policy.followup:  # or a stopped agent could go on for ever, one release after another
            raise Refusal("errand", "a release, a counter-action or a deferred command has no ledger")
        match request:
            case asked.LastCheckpoint():
                return {"state": msgspec.Raw(self._ledger.checkpoint(self._run_id) or b"null")}
            case asked.Checkpoint(state):
                with self._ledger.database.durable_transaction():
                    self._ledger.save_checkpoint(self._run_id, bytes(state))
                return {}
            case asked.Effect():
                return self._begin(request, connection)
            case asked.Result():
                return self._end(request)
            case asked.Claim(name, release):
                return self._hold("claim", name, name, release)
            case asked.Defer(name, command, key):
                self._check_not_stopping()
                return self._hold("deferred", name, key, command)
            case asked.Unclaim(name):
                if (claim := self._ledger.latest(self._run_id, "claim", name)) and claim.state == "held":
                    self._ledger.commit(replace(claim, state="dropped"))
                return {}

    def answer_proxy(self, request: asked.Effect | asked.Result, connection: Connection) -> Answer | None:
        """For a request that a rule marks. It leaves no command behind, so a follow-up may have one too."""
        if isinstance(request, asked.Effect):
            return self._begin(request, connection, by_rule=True)
        return self._end(request, by_rule=True)

    def _new(self, kind: str, name: str, key: str | None, state: str, **more: Any) -> Effect:
        if self._ledger.count(self._run_id, kind) >= MAX_ENTRIES:
            raise Refusal("too-many", f"a run's ledger holds at most {MAX_ENTRIES} entries of a kind")
        # Before its first entry, so that whoever ends the run looks there.
        if not self._run.status.has_ledger:
            self._run.publish(has_ledger=True)
        effect_id = new_id()
        more |= {"run": self._run_id, "attempt": self._run.lifecycle.attempt, "time": timestamp()}
        key = effect_id if key is None else key
        return Effect(id=effect_id, kind=kind, name=name, key=key, state=state, **more)

    def _check_not_stopping(self) -> None:
        self._run.refresh()
        if self._run.lifecycle.cause:
            raise Refusal("stopping", _STOPPING)

    def _hold(self, kind: str, name: str, key: str | None, command: list[str]) -> Answer:
        earlier = None if key is None else self._ledger.latest(self._run_id, kind, key)
        if earlier and kind == "deferred" and earlier.state != "held":
            return {"effect": earlier.id, "state": earlier.state}
        if earlier and earlier.state == "held":
            effect = replace(earlier, command=tuple(command))
        elif self._ledger.count(self._run_id, kind, "held") >= MAX_HELD:
            raise Refusal("too-many", f"a run holds at most {MAX_HELD} claims, and as many deferred commands")
        else:
            effect = self._new(kind, name, key, "held", command=tuple(command))
        self._start_standby()
        self._ledger.commit(effect)
        return {"effect": effect.id, "state": "held"}

    def _begin(self, request: asked.Effect, connection: Connection, by_rule: bool = False) -> Answer | None:
        earlier = None if request.key is None else self._ledger.latest(self._run_id, "effect", request.key)
        if earlier and earlier.state == "done":
            return {"effect": earlier.id, "state": "done", "result": earlier.result}
        if earlier and (earlier.id in self.waiting or earlier.id in self.under_way):
            raise Refusal("under-way", f"{earlier.title} has this key, and no result yet", effect=earlier.id)
        if earlier and earlier.state in ("started", "unknown"):
            fix = f"Find out, then: agent-ctl resolve {earlier.id} done|failed"
            reason = f"{earlier.title} may or may not have happened. {fix}"
            raise Refusal("unknown", reason, effect=earlier.id)
        self._check_not_stopping()
        more = {
            "tier": request.tier,
            "detail": request.detail,
            "residue": request.residue,
            "by_rule": by_rule,
        }
        undo = tuple(request.compensate or ())
        effect = self._new("effect", request.name, request.key, "awaiting-approval", command=undo, **more)
        self.by_rule |= {effect.id} if by_rule else set()
        # A launch must not be able to waive the `ask` of its token.
        is_waived = not by_rule and {"*", request.name} & {*self._policy.allow_irreversible}
        if request.tier < 3 or is_waived:
            return self._start(effect, connection if request.watch else None)
        self._ledger.commit(effect)
        self.waiting[effect.id] = connection
        self._to_watch |= {effect.id} if request.watch else set()
        connection.on_close = lambda: self._withdraw(effect)
        self._on_change()
        what = f"is the request {shorten(effect.detail or '', 300)}" if by_rule else "cannot be undone"
        reason = f"{effect.title} {what}, and waits for: agent-ctl approve {effect.id}"
        fields = {"effect": effect.id, "name": effect.name, "key": effect.key, "detail": effect.detail}
        self._run.log(Log("approval-requested", None, reason, fields))
        return None

    def _start(self, effect: Effect, watched: Connection | None) -> Answer:
        """It is marked as under way before the stops are read, as with a launch and the switch."""
        ledger, tenant, now = self._ledger, self._policy.tenant, time.time()
        self.under_way.add(effect.id)
        self._on_change()
        try:
            self._check_not_stopping()
            with ledger.database.durable_transaction():
                breaker = ledger.breaker(tenant, effect.name)
                if breaker.is_open(now):
                    wait = duration((breaker.retry_at or now) - now)
                    problem = f"{effect.name} has failed {breaker.failures} times in a row"
                    raise Refusal("breaker-open", f"{problem}. It is tried again in {wait}")
                if self._run.quotas and (budget := spending.use(self._run.quotas, f"tool:{effect.name}")):
                    raise Refusal("budget", f"the budget {budgets.spell(budget)} is spent")
                ledger.set_breaker(tenant, effect.name, breaker.on_start(now, self._policy.breaker_cooldown))
                ledger.put(replace(effect, state="started"))
        except BaseException as error:
            self.under_way.discard(effect.id)
            self._on_change()
            if isinstance(error, Refusal) and error.answer["code"] in ("budget", "breaker-open"):
                self._log_refusal(effect.name, str(error.answer["code"]), str(error.answer["reason"]))
                self._run.refresh()  # so that whoever is refused finds the run's ending in its record
            raise
        if watched is None or len(self.under_way) > _MOST_WATCHED:
            return {"effect": effect.id, "state": "started"}
        watched.on_close = lambda: self._on_worker_gone(effect.id)
        return {"effect": effect.id, "state": "started", "watched": True}

    def _log_refusal(self, name: str, code: str, reason: str) -> None:
        """Once for each tool, since an agent may try again without end."""
        if (name, code) not in self._refusals_logged and len(self._refusals_logged) < _MOST_REFUSALS_LOGGED:
            self._refusals_logged.add((name, code))
            self._run.log(Log("denied", code, f"the effect {name} was refused: {reason}", {"name": name}))

    def _on_worker_gone(self, effect_id: str) -> None:
        if effect_id in self.under_way:
            self.under_way.discard(effect_id)
            self._give_up(effect_id, "unknown", "its process went away")

    def _give_up(self, effect_id: str, state: str, note: str) -> None:
        """After a stop it stays as it is, to be logged as unknown or parked."""
        self._run.refresh()
        self._on_change()
        with contextlib.suppress(Error, OSError):
            if self._run.lifecycle.cause is None and (effect := self._ledger.get(effect_id)):
                self._ledger.commit(replace(effect, state=state, note=note))

    def _end(self, request: asked.Result, by_rule: bool = False) -> Answer:
        ledger, policy = self._ledger, self._policy
        # Otherwise the agent settles an unknown one.
        is_own = request.effect in self.under_way and by_rule == (request.effect in self.by_rule)
        try:
            with ledger.database.durable_transaction():
                effect = ledger.get(request.effect)
                is_ours = effect and (effect.run, effect.kind) == (self._run_id, "effect")
                is_ours = is_ours and effect and effect.by_rule == by_rule
                if not (effect and is_ours and effect.state in ("started", "unknown")):
                    raise Refusal("bad-request", "this run has no such effect that lacks a result")
                command = tuple(request.compensate or effect.command)
                ledger.put(replace(effect, state=request.state, result=request.result, command=command))
                before = ledger.breaker(policy.tenant, effect.name)
                after = before.on_failure(time.time(), policy.breaker_failures, policy.breaker_cooldown)
                if is_own:
                    now = Breaker() if request.state == "done" else after
                    ledger.set_breaker(policy.tenant, effect.name, now)
        finally:
            self.under_way -= {request.effect} if is_own else set()
            self._on_change()
        if is_own and request.state != "done":
            if before.retry_at is None and after.retry_at is not None:
                wait = duration(policy.breaker_cooldown)
                reason = (
                    f"{effect.name} has failed {after.failures} times in a row, and is refused for {wait}"
                )
                self._run.log(Log("breaker-opened", None, reason, {"name": effect.name}))
            spending.report(self._run.open_quota(), {"errors": 1})
            self._run.refresh()
        return {}

    def take_in_decisions(self) -> None:
        for effect_id, connection in list(self.waiting.items()):
            try:
                effect = self._ledger.get(effect_id)
                if effect and effect.state == "awaiting-approval":
                    continue
                if effect is None or effect.state != "approved":
                    raise Refusal("denied", (effect and effect.note) or "it is no longer in the ledger")
                self.waiting.pop(effect_id, None)
                watched = connection if effect_id in self._to_watch else None
                answer = {"ok": True, **self._start(effect, watched)}
            except Refusal as refusal:
                answer = refusal.answer
            except (Error, OSError) as error:
                answer = Refusal("unavailable", describe(error)).answer
            self.waiting.pop(effect_id, None)
            self._on_change()
            connection.tell(answer)

    def turn_away_the_waiting(self) -> None:
        while self.waiting:
            self.waiting.popitem()[1].tell(Refusal("stopping", _STOPPING).answer)

    def _withdraw(self, effect: Effect) -> None:
        if self.waiting.pop(effect.id, None):
            self._give_up(effect.id, "failed", "it never started")
