"""Landlock rules that the kernel accepts and that grant nothing. tests/guest/test_shares.py has 9p."""

import os

import pytest

from support.account import succeeded
from support.fake_answer import answering

# A remount empties the cache of names for this one file system, as a shortage of memory would.
ON_AN_OVERLAY = """
mount -t tmpfs tmpfs "$LAYERS" && cd "$LAYERS" && mkdir lower upper work
echo content >lower/file && echo dummy >lower/.env
for number in $(seq "$LINKS"); do ln lower/file lower/link$number; done
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay "$WORKSPACE" && cd "$WORKSPACE"
mkfifo "$LAYERS/turn"
ulimit -n 256
agent-run --isolation landlock --grant subprocess -- sh -c "$1" <>"$LAYERS/turn" | {
    read -r up && mount -o remount "$WORKSPACE" && echo 1<>"$LAYERS/turn" && cat
}
"""


def run_on_an_overlay(me, script, links):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    places = {"LAYERS": str(me.outside), "WORKSPACE": str(me.workspace), "LINKS": str(links)}
    return me.call(*unshare, "sh", "-ec", ON_AN_OVERLAY, "sh", f"echo up; read turn; {script}", env=places)


def test_a_rule_on_a_hard_link_in_an_overlay_lasts_and_no_command_gets_its_descriptor(me):
    done = run_on_an_overlay(me, "cat link1 .env; ls /proc/$$/fd", links=1)
    assert succeeded(done).split() == ["content", "0", "1", "2"]
    assert ".env: Permission denied" in done.stderr


def test_more_such_rules_than_open_files_leave_init_room_to_work(me):
    done = run_on_an_overlay(me, 'cd "$TMPDIR" && touch new && chmod 600 new && echo changed', links=300)
    assert succeeded(done) == "changed\n"


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_a_launch_whose_rules_grant_nothing_is_refused(me, isolation):
    me.prefix = answering(me, "landlock_add_rule", 0)
    done = me.run("--isolation", isolation, "true")
    assert done.returncode == 125
    assert "is granted, but Landlock denies it, as " in done.stderr
    me.check(f"""
        try:
            with agent_run.Sandbox(isolation={isolation!r}) as box:
                reasons = [box.exec(["true"]).reason for _ in range(2)]
        except agent_run.Unenforceable as error:  # where init confines itself for all of them
            reasons = [str(error)]
        assert all("Landlock denies it" in reason for reason in reasons), reasons
    """)


def test_a_file_that_the_host_saves_before_a_sandboxs_first_command_bars_none(me):
    me.write(".env", "dummy"), me.write("only.txt", "old")
    me.check("""
        with agent_run.Sandbox(isolation="landlock") as box:
            Path("saved").write_text("new"), os.rename("saved", "only.txt")
            assert (result := box.exec(["true"])).exit_code == 0, result
    """)


def test_a_tree_that_its_mode_closes_or_the_host_replaces_bars_no_command(user):
    (user.outside / "closed").mkdir(mode=0)
    user.own()
    succeeded(user.run("--isolation", "landlock", "--grant", f"read:{user.outside}/closed", "true"))
    user.check("""
        os.mkdir(tree := "/dev/shm/" + MARKER)
        try:
            with agent_run.Sandbox(isolation="landlock", grants=["read:" + tree]) as box:
                assert box.exec(["ls", tree]).exit_code == 0
                os.rmdir(tree), os.mkdir(tree)
                assert box.exec(["sleep", "60"], timeout=0.1).code == "timeout"  # the next is confined anew
                assert box.exec(["true"]).exit_code == box.exec(["true"]).exit_code == 0
        finally:
            os.rmdir(tree)
    """)
