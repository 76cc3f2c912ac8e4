"""Damaged requests against a real supervisor, which carries out those that are still valid."""

import os
import random

import msgspec
import pytest

from support.account import succeeded
from unit.fuzz.mutation import mutated
from unit.fuzz.targets import TARGETS

COUNT = int(os.environ.get("FUZZ_LIVE_COUNT", "1000"))
ASKING = """
import os, socket, sys
for line in open("requests", "rb"):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["AGENT_RUN_SOCKET"])
        connection.sendall(line)
        sys.stdout.buffer.write(connection.makefile("rb").readline())
"""


class Answer(msgspec.Struct):
    ok: bool
    code: str = ""
    reason: str = ""


@pytest.mark.thorough
def test_each_gets_an_answer_and_none_an_error_of_pythons(me):
    target, source, lines = TARGETS["guest-socket"], random.Random(0), []
    while len(lines) < COUNT:
        lines += filter(bytes.strip, mutated(target, source).split(b"\n"))
    me.write("requests", b"\n".join([*lines, b""]))
    answers = [
        msgspec.json.decode(line, type=Answer) for line in succeeded(me.run_python(ASKING)).split("\n")[:-1]
    ]
    unexpected = [
        (line, answer)
        for line, answer in zip(lines, answers, strict=True)
        if answer.code == "launcher-failed"
    ]
    assert unexpected == []
    assert len(lines) // 10 < sum(answer.ok for answer in answers) < len(lines)
    (run,) = [run for run in me.ps("--all") if not run["for_run"]]  # the others release its claims
    for verb in (("show", run["id"]), ("show", run["id"], "--json"), ("events",)):
        succeeded(me.ctl(*verb))
