"""Limits that the kernel would otherwise report late, and in its own words."""

import errno
import json
import os

import pytest

from agent_run._cli import output
from agent_run._policy.facts import Kernel
from agent_run._policy.known_paths import LINUX
from agent_run._policy.options import build_policy
from agent_run._sandbox.host import mount_limit
from agent_run._sandbox.host.survey import Surroundings, survey
from agent_run._supervisor.launch_failures import build_failure
from agent_run.errors import PolicyError, Unenforceable


@pytest.mark.parametrize("where", ["command", "env"])
def test_a_command_that_no_kernel_would_start_is_refused_before_it_is_stored(where):
    def policy_with(text):
        settings = {"env": (("A", text),)} if where == "env" else {}
        return build_policy(settings, ("true", *[text] * (where == "command")), cwd="/work")

    assert policy_with("a" * (5 << 20)).workspace == "/work"
    with pytest.raises(PolicyError, match=r"limit of 6 MiB\. Pass long text as input"):
        policy_with("a" * (6 << 20))


def test_more_hidden_paths_than_mounts_are_refused_with_a_fix_that_works(tmp_path, monkeypatch):
    monkeypatch.setattr("agent_run._sandbox.host.survey._SURELY_FEW_MOUNTS", 5)
    monkeypatch.setattr(mount_limit, "most_mounts", lambda: 10)
    (keys := tmp_path / "keys").mkdir()
    for number in range(11):
        (keys / f".env.{number}").touch()

    def facts_with(*hide, scratch=""):
        policy = build_policy({"hide": hide}, ("true",), cwd=str(tmp_path))
        return survey(policy, Surroundings({"PATH": "/bin"}, Kernel(), scratch=scratch), LINUX)

    with pytest.raises(Unenforceable, match=f"11 paths must be hidden.* 10 mounts.*--hide {keys},"):
        facts_with()
    assert [guarded.path for guarded in facts_with(str(keys)).hidden] == [str(keys)]
    without_mounts = facts_with(scratch="/scratch")
    assert sum(secret.path.startswith(str(keys)) for secret in without_mounts.secrets) == 11


@pytest.mark.parametrize(
    ("number", "fix"),
    [(errno.EMFILE, "ulimit -n"), (errno.ETOOMANYREFS, "ulimit -n"), (errno.ENOSPC, "fs.mount-max")],
)
def test_a_sandbox_that_ran_out_of_something_says_what_to_raise(number, fix):
    assert fix in build_failure("failed", f"/some/path: {os.strerror(number)}", None).reason


@pytest.mark.parametrize("count", [0, 1, 500, 1001])
def test_a_long_list_is_printed_in_pieces_as_it_would_be_whole(count, capfd):
    rows = [{"id": number, "grants": ["a"]} for number in range(count)]
    output.document(rows)
    whole = capfd.readouterr().out
    output.long_list(iter(rows))
    assert capfd.readouterr().out == whole and len(json.loads(whole)) == count


@pytest.mark.parametrize("last", [None, "5"])
def test_an_optional_column_is_shown_only_if_some_row_fills_it(last, capfd):
    rows = [("ID", "SPENT", "COMMAND"), *[("a", None, "x\ty")] * 600, ("long", last, "z")]
    output.table(iter(rows), optional="SPENT")
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) == 602 and len(lines[1].split()) == len(lines[0].split())
    assert (lines[0], lines[-1]) == (
        ("ID    SPENT  COMMAND", "long  5      z") if last else ("ID    COMMAND", "long  z")
    )
