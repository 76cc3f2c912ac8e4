"""The judge: a process outside the sandbox that reads a traced attempt's records, and reports denials."""

import os
import pickle
from collections import Counter

from msgspec import structs

from agent_run._policy import paths
from agent_run._policy.tracing.access import ON_AN_ADDRESS, Access, FileDenial
from agent_run._policy.tracing.connections import Connections
from agent_run._policy.tracing.judgement import Judgement
from agent_run._sandbox.posix import trace_records
from agent_run._sandbox.posix.polling import readable
from agent_run._sandbox.posix.wire import Channel
from agent_run._sandbox.system.redirects import ports_in_use
from agent_run._supervisor.tracing.host_files import HostFiles

_MAX_DENIALS = 1000
_MAX_ROUTINE = 200
_MAX_IN_A_FOLDER = 250  # so that one flood leaves room for the rest
_BATCH_BYTES = 1 << 16


class Judge:
    def __init__(self, supervisor: Channel, launch: bytes) -> None:
        policy, facts, plan, proxy_ports, earlier, began = pickle.loads(launch)
        self._supervisor, self._host = supervisor, HostFiles(began)
        self._judgement = Judgement(policy, facts, plan, self._host)
        self._connections = Connections(plan, proxy_ports, lambda port: port in ports_in_use(os.getpid()))
        self._reported: dict[tuple[str, str], FileDenial] = {}
        self._counts: Counter[object] = Counter()
        self._gaps: dict[str, str] = {}
        self._unread = b""
        for denial in earlier:
            self._admit(denial)

    def read(self, pipe: int) -> bool:
        """Judges one batch. False if there was none."""
        try:
            data = os.read(pipe, _BATCH_BYTES)
        except BlockingIOError:
            return False
        records, self._unread = trace_records.decode(self._unread + data)
        self._host.forget()
        denials: list[FileDenial] = []
        for access in (Access(*record) for record in records):
            if access.action == "opaque":
                self._gaps["opaque"] = f"{access.program} does not let its memory be read"
            elif access.action in ON_AN_ADDRESS:
                self._judgement.usage.note_power("network")
                for log in self._connections.judge(access):
                    self._supervisor.send_value(("log", structs.astuple(log)))
            else:
                denials += filter(self._admit, self._judgement.judge(access))
        if denials:
            self._supervisor.send_value(("denied", list(map(structs.astuple, denials))))
        return bool(data)

    def _admit(self, denial: FileDenial) -> bool:
        """Each file counts once, unless a routine denial of it is followed by one that matters."""
        known = self._reported.get((denial.code, denial.path))
        if known and (denial.is_routine or not known.is_routine):
            return False
        limits: dict[object, int] = {"routine": _MAX_ROUTINE}
        if not denial.is_routine:
            limits = {"all": _MAX_DENIALS, paths.parent(denial.path): _MAX_IN_A_FOLDER}
        if any(self._counts[group] >= limit for group, limit in limits.items()):
            self._gaps["flood"] = "more files were denied than are logged"
            return False
        self._counts.update(limits.keys())
        self._reported[denial.code, denial.path] = denial
        return True

    def finish(self) -> None:
        self._host.forget()
        self._supervisor.send_value(("used", (self._judgement.usage.fields(), list(self._gaps.values()))))


def main() -> None:
    """Any word from the supervisor, or its death, means that the attempt is over."""
    supervisor = Channel(os.dup(0))
    launch, pipes = supervisor.receive_value()
    if launch is not None:
        judge = Judge(supervisor, launch)
        while supervisor.fileno() not in readable([supervisor.fileno(), *pipes]) and judge.read(pipes[0]):
            pass
        while judge.read(pipes[0]):
            pass
        judge.finish()
    os._exit(0)
