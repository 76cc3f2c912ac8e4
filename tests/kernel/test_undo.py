"""--snapshot, `agent-ctl diff` and `agent-ctl undo`, as a person uses them."""

import json
import os
import shutil
import subprocess

import pytest

from support.account import CODING, SECRET, refusal, succeeded
from support.tree_contents import contents

SNAPSHOT = ("--snapshot", "--name", "job")
REPOSITORY = """
git init -q -b main; git config user.name A; git config user.email a@example.com
echo '*.log' > .gitignore; mkdir -p src/deep empty; echo one > src/a.py; echo deep > src/deep/b.py
git add .; git commit -qm one; echo two >> src/a.py; git commit -qam two
echo unsaved >> src/a.py; echo notes > untracked; echo ignored > run.log; ln -s src/a.py link; chmod 750 src
"""


def changes(account, *words, **options):
    document = json.loads(succeeded(account.ctl("diff", *words, "--json", **options)))
    return {change["path"]: change["change"] for change in document["changes"]}


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_removing_everything_is_undone(user, needs, isolation):
    needs("git")
    user.shell(REPOSITORY)
    user.write(".env", f"KEY={SECRET}\n")
    before = contents(user.workspace)
    succeeded(user.run_shell("rm -rf ./* .[a-z]* || true", *SNAPSHOT, "--isolation", isolation))
    assert not (user.workspace / ".git/objects").exists()
    shown = succeeded(user.ctl("diff", "job"))
    assert "-unsaved\n" in shown and SECRET not in shown
    assert len([line for line in shown.splitlines() if " .git " in line or ".git/" in line]) == 1
    succeeded(user.ctl("undo", "job"))
    assert contents(user.workspace) == before
    assert user.shell("git fsck --strict; git log --format=%s") == "two\none\n"


def test_a_hard_reset_is_undone_though_a_person_has_looked_since(account, backend, needs):
    needs("git")
    account.shell(REPOSITORY)
    before = contents(account.workspace)
    script = "git reset -q --hard HEAD~1; git clean -qfdx; git branch -q --track other main"
    succeeded(account.run_shell(script, *SNAPSHOT, *backend))
    assert "other" in (account.workspace / ".git/config").read_text()
    account.shell("git status")
    succeeded(account.ctl("undo", "job"))
    assert contents(account.workspace) == before


def test_a_later_change_is_refused_until_forced_and_an_undo_can_be_undone(me):
    for name in "abc":
        me.write(name, "old\n")
    succeeded(me.run_shell("echo run > a; echo run > b; echo run > new", *SNAPSHOT))
    me.write("a", "mine\n"), me.write("c", "mine\n"), me.write("d", "mine\n")
    assert changes(me, "job") == {"a": "modified", "b": "modified", "new": "added"}
    at_first = contents(me.workspace)
    dry = me.ctl("undo", "job", "--dry-run")
    assert (dry.returncode, dry.stdout) == (1, "would restore b\nwould remove new\n")
    assert contents(me.workspace) == at_first

    done = me.ctl("undo", "job")
    assert done.returncode == 1 and "refused a:" in done.stderr and "--force" in done.stderr
    assert me.shell("ls; cat a b c d").split() == [*"abcd", "mine", "old", "mine", "mine"]
    forced = json.loads(succeeded(me.ctl("undo", "job", "--force", "--json")))
    assert me.shell("cat a b c d").split() == ["old", "old", "mine", "mine"]
    assert succeeded(me.ctl("undo", "job")) == "Nothing to undo.\n"

    assert changes(me, forced["undo"]) == changes(me, "job.undo2") == {"a": "modified"}
    succeeded(me.ctl("undo", forced["undo"]))
    me.shell(done.stdout.splitlines()[-1].removeprefix("To undo this undo: "))
    assert contents(me.workspace) == at_first
    logged = me.events("--type", "undone")
    assert [(event["restored"], event["refused"]) for event in logged[:2]] == [(2, 1), (1, 0)]


EDITS = r"""
sed -i 's/^5$/five/; s/^25$/x/' long; printf 'no end' > ends; echo ended > open; : > blank; rm void gone
chmod +x tool; chmod 600 private; ln -sfn ends link; ln -s long added-link; rm swap; ln -s long swap
printf 'a\r\nc\r\n' > dos; echo x > 'two words'; echo x > 'é"q'; echo x > "$(printf 'new\nline')"
mkdir -p deep/er; echo x > deep/er/file; chmod +x both; echo more >> both
"""
NOT_IN_A_PATCH = "; printf '\\0\\1' > binary; mkdir hollow; mkfifo pipe; truncate -s 5M huge"


@pytest.mark.parametrize("tool", [("git", "apply"), ("patch", "-p1")], ids=["git", "patch"])
def test_the_diff_applies(me, needs, tool):
    needs(tool[0])
    me.shell(r"""
        seq 30 > long; echo ended > ends; printf open > open; : > void; echo x > gone; echo x > tool
        echo x > private; ln -s long link; echo x > swap; printf 'a\r\nb\r\n' > dos; echo x > both
    """)
    shutil.copytree(me.workspace, copy := me.outside / "copy", symlinks=True)
    succeeded(me.run_shell(EDITS.strip() + NOT_IN_A_PATCH, *SNAPSHOT))
    patch = succeeded(me.ctl("diff", "job", text=False))
    subprocess.run(tool, input=patch, cwd=copy, check=True)
    me.shell("rm -r binary hollow pipe huge; chmod 644 private")
    assert contents(copy) == contents(me.workspace)
    for said in (b"b/binary differ", b"hollow (folder)", b"pipe (FIFO)", b"too large", b"0644 -> 0600"):
        assert said in patch
    assert succeeded(me.ctl("diff", "job", "long", "--stat")).split() == ["modified", "long", "+2", "-2"]


def test_names_and_contents_stay_text(me):
    name, content = b"\x1b[2J\xff\n\xe2\x80\xae", b"seen \x1b]0;title\x07 \xff \rover\n"
    succeeded(me.run_python(f"open({name!r}, 'wb').write({content!r})", *CODING, *SNAPSHOT))
    for words in (["diff"], ["diff", "--stat"], ["diff", "--json"], ["undo", "--dry-run"]):
        done = me.ctl(*words, "job", text=False)
        assert "[2J" in (said := (succeeded(done) + done.stderr).decode())
        assert said.replace("\n", "").isprintable()
    assert "seen \\x1b]0;title" in succeeded(me.ctl("diff", "job"))
    me.shell("agent-ctl diff job > ../exact.patch")
    assert b"+" + content in (me.home / "exact.patch").read_bytes()


def test_paths_are_taken_as_people_type_them(me):
    me.write("src/a", "old\n"), me.write("src/same", "old\n"), me.write("same", "old\n")
    (me.home / "way").symlink_to(me.workspace)
    script = f"echo new | tee src/a src/b same {me.outside}/far; ln -s {me.outside} out"
    succeeded(me.run_shell(script, *SNAPSHOT, "--grant", f"write:{me.outside}"))
    in_src = {"src/a": "modified", "src/b": "added"}
    assert changes(me, "job", "./src/") == changes(me, "job", ".", cwd=me.workspace / "src") == in_src
    assert changes(me, "job", "src", cwd="/") == changes(me, "job", f"{me.home}/way/src") == in_src
    assert changes(me, "job", "same", cwd=me.workspace / "src") == {}
    assert changes(me, "job", "out", me.outside) == {"out": "added", "../../outside/far": "added"}
    assert "matches no file" in refusal(me.ctl("undo", "job", "src/a", "typo"))
    assert "outside what the run could write" in refusal(me.ctl("undo", "job", "/etc"))
    succeeded(me.ctl("undo", "job", "a", me.outside, cwd=me.workspace / "src"))
    assert me.shell("cat src/a src/b same").split() == ["old", "new", "new"] and not os.listdir(me.outside)


def test_what_was_skipped_is_said(me):
    me.write("node_modules/x", "old\n"), me.write("data/big.bin", "old\n")
    succeeded(
        me.run_shell("rm node_modules/x; echo new > data/big.bin", *SNAPSHOT, "--snapshot-skip", "*.bin")
    )
    for verb in ("diff", "undo"):
        done = me.ctl(verb, "job")
        assert done.returncode == 0 and "node_modules" in done.stderr and "data/big.bin" in done.stderr


def test_the_repository_of_a_linked_worktree_is_said_to_be_left_out(me, needs):
    needs("git")
    me.shell(REPOSITORY + "git worktree add -q ../linked")
    succeeded(me.run_shell("git reset -q --hard HEAD~1", *SNAPSHOT, cwd=me.home / "linked"))
    report = me.ctl_json("undo", "job")
    assert [one["path"] for one in report["changes"]] == ["src/a.py"]
    assert [one["path"] for one in report["skipped"]] == [f"../{me.workspace.name}/.git"]


def test_a_secret_that_was_moved_is_not_shown(me):
    me.write(".env", f"KEY={SECRET}\n")
    succeeded(me.run_shell("mv .env moved", *SNAPSHOT, "--isolation", "landlock"))
    assert "added moved (a secret" in succeeded(me.ctl("diff", "job", "moved"))


def test_a_tree_past_the_limit_is_refused_unless_the_snapshot_is_auto(me):
    me.write("videos/film", os.urandom(200_000))
    small, auto = ("--snapshot-max", "100K"), me.write(me.outside / "auto.toml", 'snapshot = "auto"')
    said = refusal(me.run_shell("touch ran", "--profile", auto, *SNAPSHOT, *small))
    assert "videos" in said and "--snapshot-skip" in said and not (me.workspace / "ran").exists()
    done = me.run_shell("touch ran", "--profile", auto, "--name", "job", *small)
    assert done.returncode == 0 and "videos" in done.stderr and (me.workspace / "ran").exists()
    assert "past the limit" in refusal(me.ctl("diff", "job"))
    assert "cannot be undone" in me.events("--type", "launched")[-1]["warnings"][-1]
    succeeded(me.run_shell("rm ran", "--profile", auto, "--name", "job", *small, "--snapshot-skip", "videos"))
    assert changes(me, "job") == {"ran": "deleted"}
    succeeded(me.run_shell("true", "--profile", auto, "--name", "job", "--no-snapshot"))
    assert "no snapshot" in refusal(me.ctl("undo", "job"))


def test_the_guarded_profiles_take_a_snapshot(me):
    def planned(*words):
        return json.loads(succeeded(me.run("--dry-run", "--json", *words, "--", "true")))["snapshot"]

    guarded = [one["name"] for one in me.ctl_json("profiles") if one["name"].startswith("guarded-")]
    keys = ("--entrypoint", "")
    assert [planned("--profile", name, *keys) for name in guarded] == ["auto"] * 5
    assert planned("--snapshot", "--no-snapshot") is False and planned("--no-snapshot", "--snapshot") is True


def test_gc_drops_the_snapshots_of_the_runs_that_it_forgets(me):
    me.write("file", content := os.urandom(100_000))
    succeeded(me.run_shell("rm file", *SNAPSHOT))
    assert me.ctl_json("gc")["snapshot_bytes"] >= len(content) and changes(me, "job") == {"file": "deleted"}
    (history := me.state_file("history.db")).rename(aside := me.outside / "history.db")
    assert me.ctl_json("gc")["snapshots_dropped"] == 0
    aside.replace(history)
    tidied = me.ctl_json("gc", "--older-than", "0")
    assert tidied["snapshots_dropped"] == 1 and tidied["snapshot_bytes"] < len(content)
    assert not any(me.state.glob("v1/*/ends/*"))
