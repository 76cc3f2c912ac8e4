"""Launches on a file system that ignores case in its server, as Docker Desktop's and WSL's shared ones do."""

import os

import pytest

from support.account import CODING, SECRET, refusal, succeeded
from support.caseless import caseless
from support.set_aside import PLANT, contents, git_runs_a_plant, with_repository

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


@pytest.mark.parametrize("isolation", [NAMESPACES, LANDLOCK])
def test_what_is_planted_under_another_spelling_is_put_back(me, top, isolation):
    with_repository(me)
    before = contents(me.workspace / ".git/hooks", me.workspace / ".git/config")
    script = f"{PLANT} plant .GIT/HOOKS/POST-COMMIT; plant .GIT/Hooks/pre-commit"
    respelling = "; mv .git/hooks x; mv x .git/HOOKS; mv .git x; mv x .GIT" * (isolation == LANDLOCK)
    assert "taken back" in me.run_shell(script + respelling, *isolation).stderr
    assert ".git" in os.listdir(me.workspace) and "hooks" in os.listdir(me.workspace / ".git")
    assert contents(me.workspace / ".git/hooks", me.workspace / ".git/config") == before
    assert not git_runs_a_plant(me) and not list(me.state.glob("v1/*/baselines/*"))


def test_a_profile_that_another_spelling_opens_is_not_trusted(me, top):
    profile = me.write("agent.toml", 'grants = ["workspace_rw"]\n')
    succeeded(me.run(*NAMESPACES, "--profile", profile, "--name", "job", "true"))
    assert "could have changed" in me.ctl("resume", "job", "--grant", "secret:KEY").stderr
    done = me.run(*NAMESPACES, "--profile", profile, "--on-stop", "/bin/true", "true")
    assert f"could change {profile}" in refusal(done)
