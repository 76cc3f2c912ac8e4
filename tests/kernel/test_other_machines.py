"""Where system calls would have other numbers, or no filter, nothing starts, and `off` still works."""

import errno
import json

import pytest

from support.account import refusal, succeeded
from support.fake_answer import answering


@pytest.mark.parametrize(("kind", "fix"), [("linux32", "without linux32"), ("emulator", "Rosetta or QEMU")])
def test_every_way_to_launch_is_refused_and_off_stops_what_runs(me, kind, fix):
    wrapper, _ = me.start_sleeper("--isolation", "landlock")
    # QEMU's user mode answers seccomp like this.
    me.prefix = ["setarch", "linux32"] if kind == "linux32" else answering(me, "seccomp", errno.ENOSYS)
    for options in ((), ("--detach",), ("--dry-run",)):
        assert fix in refusal(me.run(*options, "true"))
    me.check(f"with pytest.raises(agent_run.Unenforceable, match={fix!r}): agent_run.Sandbox().__enter__()")
    done = me.ctl("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["isolation"]) == (1, None)
    assert [fix in check["fix"] for check in report["checks"]] == [True, True]
    succeeded(me.ctl("off"))
    assert wrapper.wait(60) == 123
