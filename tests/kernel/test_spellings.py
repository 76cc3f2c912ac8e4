"""Launches on a file system that ignores case in its server, as Docker Desktop's and WSL's shared ones do."""

import pytest

from support.account import CODING, SECRET, refusal, succeeded
from support.caseless import caseless

NAMESPACES, LANDLOCK = ("--isolation", "namespaces"), ("--isolation", "landlock")


@pytest.fixture
def top(me):
    with caseless(me.directory) as top:
        me.workspace = top / "Project"
        me.write("notes", "plain")
        yield top
        me.workspace = me.directory


def test_a_mount_that_another_spelling_leads_past_is_admitted_to(me, top):
    succeeded(me.run(*NAMESPACES, *CODING, "true"))
    me.write(".env", SECRET)
    me.write(".git/hooks/pre-commit")
    done = me.run(*NAMESPACES, *CODING, "cat", ".ENV")
    assert succeeded(done) == SECRET
    assert f"{me.workspace}/.env and its like can be read" in done.stderr
    lacking = [set(event["missing"]) - {"cgroup"} for event in me.events("--type", "launched")]
    assert lacking == [set(), {"workspace-secrets", "protected-paths"}]
    assert "--strict refuses" in refusal(me.run(*NAMESPACES, "--strict", "true"))


def test_what_must_be_hidden_and_cannot_be_refuses_the_launch(me, top):
    me.write("private/key", SECRET)
    assert "(hidden by --hide) cannot be hidden" in refusal(me.run(*NAMESPACES, "--hide", "PRIVATE", "true"))
    state = {"AGENT_RUN_HOME": str(me.workspace / "state")}
    (me.workspace / "STATE").mkdir()
    assert "state) cannot be hidden" in refusal(me.run(*NAMESPACES, "--dry-run", "--", "true", env=state))


def test_landlock_keeps_a_secret_from_every_spelling(me, top):
    me.write(".ENV", SECRET)
    script = "cat notes; for name in .env .ENV .Env; do cat $name; done"
    assert me.run(*LANDLOCK, "--grant", "subprocess", "sh", "-c", script).stdout == "plain"
    assert succeeded(me.run(*LANDLOCK, "--grant", "read:.env", "cat", ".ENV")) == SECRET


def test_a_directory_that_was_entered_in_another_case_is_the_same_workspace(me, top):
    assert succeeded(me.run("pwd", cwd=top / "PROJECT")) == f"{me.workspace}\n"
    dangerous = me.run("--dry-run", *CODING, "true", cwd=top / "PROJECT", env={"HOME": f"{top}/project"})
    assert "is the home directory" in refusal(dangerous)


def test_an_undo_takes_back_a_change_of_spelling(me, top):
    me.write("Readme", "old"), me.write("src/a", "a"), me.write("lib/b", "b")
    before = {str(path): path.is_file() and path.read_text() for path in me.workspace.rglob("*")}
    script = "mv notes x; mv x NOTES; rm Readme; echo new >readme; mv src x; mv x SRC; rm -r lib; echo >LIB"
    succeeded(me.run_shell(script, *NAMESPACES, "--snapshot", "--name", "job"))
    assert sorted(path.name for path in me.workspace.iterdir()) == ["LIB", "NOTES", "SRC", "readme"]
    succeeded(me.ctl("undo", "job"))
    assert {str(path): path.is_file() and path.read_text() for path in me.workspace.rglob("*")} == before
