"""The filter of a traced run: the enforcing one, which also shows init the file calls that it allows."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

from agent_run._policy.plan import Plan
from agent_run._policy.syscalls import AF_INET, Condition, Rule, equals
from agent_run._sandbox.linux.seccomp_compiler import compiled_filter
from agent_run._sandbox.linux.tracing import calls

if TYPE_CHECKING:
    from agent_run._sandbox.linux.init import Confinement

_INSTRUCTION = struct.Struct("HBBI")
_RETURN_ALLOW = (0x06, 0, 0, 0x7FFF0000)
_JUMP = 0x05


def with_tracing(confinement: Confinement, plan: Plan, cache_directory: str) -> Confinement:
    tracing = compiled_filter(_rules(plan), cache_directory)
    before = confinement["conditions"]
    enforced = {name: before.get(name, []) for name in tracing.conditions}
    return confinement | {
        "filter": _chained(confinement["filter"], tracing.program),
        "syscall_names": confinement["syscall_names"] | tracing.names,
        "conditions": {**before, **{name: [*enforced[name], *tracing.conditions[name]] for name in enforced}},
        "traced": enforced,
    }


def _rules(plan: Plan) -> tuple[Rule, ...]:
    when = {name: (Condition(index, flag, 0),) for name, (index, flag) in calls.ON_A_DESCRIPTOR.items()}
    names = [*calls.FILE_CALLS, *calls.SOCKET_CALLS, calls.AFTER_A_FORK]
    rules = [Rule(name, "trace", when.get(name, ())) for name in names]
    if plan.network:
        rules.append(Rule("socket", "trace", (equals(0, AF_INET),)))
    return tuple(rules)


def _chained(first: bytes, second: bytes) -> bytes:
    """The second program is asked only where the first allows a call, so it can lift no denial."""
    instructions = list(_INSTRUCTION.iter_unpack(first))
    for index, instruction in enumerate(instructions):
        if instruction == _RETURN_ALLOW:
            instructions[index] = (_JUMP, 0, 0, len(instructions) - index - 1)
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in instructions) + second
