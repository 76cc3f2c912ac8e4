"""--home: what is kept, for whom, and that nothing planted there reaches further."""

import json
import os
from pathlib import Path

import pytest

from agent_run._sandbox.linux import landlock_rules
from support.account import CODING, SECRET, refusal, succeeded, wait_until

COUNT = 'echo >> "$HOME/visits"; wc -l < "$HOME/visits"'


def visits(account, *options, **more):
    return int(succeeded(account.run_shell(COUNT, *options, **more)))


def home_of(account, name):
    (home,) = [home for home in account.ctl_json("homes") if home["name"] == name]
    return Path(home["path"])


def test_a_home_is_kept_only_when_asked(account, backend):
    assert [visits(account, *backend) for _ in range(2)] == [1, 1]
    assert account.ctl_json("homes") == []
    assert [visits(account, *backend, "--home", "project") for _ in range(2)] == [1, 2]
    assert visits(account, *backend, "--home", "throwaway") == 1
    assert not (account.home / "visits").exists()


def test_a_home_has_the_same_path_on_both_backends(me):
    show = ("--home", "kept", "printenv", "HOME")
    first, second = (succeeded(me.run("--isolation", name, *show)) for name in ("namespaces", "landlock"))
    assert first == second == f"{home_of(me, 'kept')}\n"


def test_who_shares_a_home(me):
    elsewhere = ("--workspace", me.outside)
    project, named = ("--home", "project"), ("--home", "caches")
    assert visits(me, *project) == visits(me, *named) == 1
    for other in (elsewhere, ("--agent", "other"), ("--tenant", "acme")):
        assert visits(me, *project, *other) == 1
    assert visits(me, *named, "--tenant", "acme") == 1
    assert visits(me, "--home", " Caches", *elsewhere, "--agent", "other") == 2
    (me.workspace / "deeper").mkdir()
    assert visits(me, *project, "--workspace", me.workspace, cwd=me.workspace / "deeper") == 2


def test_a_run_sees_no_other_home_and_no_state(account, backend):
    succeeded(account.run_shell(f"echo {SECRET} > ~/login", *backend, "--home", "theirs"))
    theirs = home_of(account, "theirs")
    read = f"open('{theirs}/login').read()"
    assert account.errno_of(read, *backend, "--home", "theirs") == "OK"
    wide = ("--grant", f"read:{account.directory}")
    for options in ((), ("--home", "mine"), ("--home", "mine", *wide)):
        assert account.errno_of(read, *backend, *options) in ("ENOENT", "EACCES")
    for path in (theirs.parent / "about.json", account.state_file("switch")):
        assert account.errno_of(f"open('{path}')", *backend, "--home", "theirs") in ("ENOENT", "EACCES")
    assert "no run may see" in refusal(account.run("--grant", f"read:{theirs}", "true"))


def test_two_runs_share_a_home_and_it_is_not_removed_under_them(account, backend):
    options = (*CODING, *backend, "--home", "shared")
    wrapper, _ = account.start(*options, "sh", "-c", "echo up; read _; cat ~/note", stdin=-1)
    succeeded(account.run_shell("echo hello > ~/note", *backend, "--home", "shared"))
    assert [home["in_use"] for home in account.ctl_json("homes")] == [True]
    assert "is in use" in refusal(account.ctl("homes", "rm", "shared"), 1)
    assert wrapper.communicate("\n")[0] == "hello\n"
    assert account.ctl_json("homes", "rm", "shared") == {"removed": ["shared"], "in_use": []}
    assert list((account.state / "v1/homes").iterdir()) == []
    assert visits(account, *backend, "--home", "shared") == 1


def test_a_home_whose_supervisor_was_killed_can_be_removed(me):
    wrapper, _ = me.start_sleeper(*CODING, "--home", "left")
    wrapper.kill()
    wait_until(lambda: me.ctl("homes", "rm", "left").returncode == 0)


def test_the_list_gives_size_last_use_and_workspace(me):
    succeeded(me.run_shell("head -c 300000 /dev/zero > ~/big; ln ~/big ~/same", "--home", "project"))
    visits(me, "--home", "caches", "--tenant", "acme")
    newer, older = me.ctl_json("homes")
    assert (newer["name"], newer["tenant"], older["agent"]) == ("acme/caches", "acme", "sh")
    assert newer["last_used"] > older["last_used"] and older["workspace"] == str(me.workspace)
    assert newer["size"] < 100_000 and 300_000 <= older["size"] < 400_000
    assert older["name"] in succeeded(me.ctl("homes"))


def test_rm_takes_a_short_name_only_if_it_is_clear(me):
    for options in (("project",), ("a", "--tenant", "x"), ("a", "--tenant", "y")):
        visits(me, "--home", *options)
    assert "could mean x/a or y/a" in refusal(me.ctl("homes", "rm", "project", "a"))
    for name in ("missing", "..", "../..", ""):
        assert "no kept home" in refusal(me.ctl("homes", "rm", name))
    assert "no kept home" in refusal(me.ctl("homes", "rm", "project", cwd=me.outside))
    assert len(me.ctl_json("homes")) == 3
    succeeded(me.ctl("homes", "rm", "project", "x/a"))
    from_nowhere = me.call("sh", "-c", "mkdir gone; cd gone; rmdir ../gone; agent-ctl homes rm a")
    assert succeeded(from_nowhere) == "the home y/a is removed.\n"


@pytest.mark.parametrize("name", ["../up", "/tmp/home", "~", ".hidden", "a b", "a:b", "x" * 65, ""])
def test_a_name_is_not_a_path(me, name):
    assert "--home" in refusal(me.run("--home", name, "true"))
    assert not (me.state / "v1/homes").exists()


PLANT = """
import os, sys
os.chdir(os.environ["HOME"])
os.system("rm -rf .tool .local settings .gitconfig")
for name in (".tool", ".local"):
    os.symlink(sys.argv[1], name)
for name in ("settings", ".gitconfig"):
    os.symlink(sys.argv[1] + "/" + name, name)
os.mkfifo("pipe")
top = os.open(".", os.O_RDONLY)
for _ in range(1500):
    os.mkdir("d"), os.chdir("d")
os.chmod(".", 0), os.fchmod(top, 0)
"""


def test_the_launcher_follows_no_link_that_an_agent_planted(account, backend):
    files = '[home_files]\n".tool/config" = "new"\nsettings = "new"\npipe = "new"'
    profile = account.write(account.outside / "tool.toml", f'home = "kept"\n{files}')
    account.write(account.home / ".local/bin/tool", "#!/bin/sh\n", 0o755)
    target = account.write(account.outside / "target/mine", "x" * 5_000_000).parent
    succeeded(account.run(*CODING, *backend, "--home", "kept", "python", "-c", PLANT, target))
    assert account.ctl_json("homes")[0]["size"] < 5_000_000
    assert visits(account, *backend, "--profile", profile) == 1
    assert account.ctl_json("homes")[0]["size"] < 5_000_000
    succeeded(account.ctl("homes", "rm", "kept"))
    assert os.listdir(target) == ["mine"] and list((account.state / "v1/homes").iterdir()) == []


def test_what_is_allowed_in_the_real_home_is_there_only_while_it_is_allowed(account, backend):
    account.write(account.home / ".local/bin/tool", "#!/bin/sh\necho tool\n", 0o755)
    account.write(account.home / ".cache/data/file", "data\n")
    options, grant = (*backend, "--home", "kept"), ("--grant", f"read:{account.home}/.cache/data")
    script = "~/.local/bin/tool; cat ~/.cache/data/file; mkdir -p ~/.local/share"
    assert succeeded(account.run_shell(script, *options, *grant)) == "tool\ndata\n"
    assert succeeded(account.run_shell("mkdir ~/.cache/data; ls ~/.cache/data", *options)) == ""


def test_a_wider_grant_replaces_the_directory_that_held_a_link(me):
    me.write(me.home / ".cache/data/file", "data\n")
    for path in (".cache/data", ".cache"):
        options = ("--home", "kept", "--grant", f"read:{me.home}/{path}")
        assert succeeded(me.run_shell("cat ~/.cache/data/file", *options)) == "data\n"


def test_git_has_the_callers_identity_and_keeps_the_runs_own_settings(account, backend, needs):
    needs("git")
    options, show = (*backend, "--home", "kept"), "git config user.name; git config alias.st"
    for name in ("First", "Second"):
        account.write(account.home / ".gitconfig", f"[user]\nname = {name}\n")
        script = f"git config alias.st >/dev/null || git config --global alias.st {name}; {show}"
        assert succeeded(account.run_shell(script, *options)) == f"{name}\nFirst\n"


def test_a_home_outlasts_restarts_and_serves_the_api(me):
    restarting = ("--home", "kept", "--restart", "on-crash", "--backoff", "0")
    assert succeeded(me.run_shell(f"[ $({COUNT}) = 3 ]", *restarting)) == ""
    me.check(f"""
        options = dict(profile="coding", home="kept")
        assert [int(agent_run.run(["sh", "-c", {COUNT!r}], **options).stdout) for _ in range(2)] == [4, 5]
        with agent_run.Sandbox(**options) as box:
            assert int(box.exec(["sh", "-c", {COUNT!r}]).stdout) == 6
        until(lambda: not json.loads(ctl("homes", "--json"))[0]["in_use"])
    """)


def test_a_dry_run_names_the_home_and_makes_none(me):
    plan = json.loads(succeeded(me.run("--dry-run", "--json", "--home", "kept", "true")))
    assert plan["kept_home"] == "kept" and not os.path.exists(plan["home"])


def test_a_damaged_description_loses_nothing_and_a_newer_one_is_refused(me):
    visits(me, "--home", "kept")
    about = home_of(me, "kept").parent / "about.json"
    about.write_text("{")
    assert me.ctl_json("homes")[0]["name"].startswith("damaged:")
    assert visits(me, "--home", "kept") == 2
    about.write_text('{"version": 2}')
    assert "newer agent-run" in refusal(me.run("--home", "kept", "true"))
    visits(me, "--home", "other", "--tenant", "Acme")
    assert me.ctl_json("homes", "rm", "Acme/OTHER")["removed"] == ["Acme/other"]
    assert me.ctl_json("homes")[0]["name"].startswith("newer:")


def test_one_home_cannot_be_moved_out_of_the_state_directory(me):
    visits(me, "--home", "kept")
    home, moved = home_of(me, "kept"), me.outside / "moved"
    for path in (home, home.parent):
        path.rename(moved)
        for target in (moved, me.outside / "gone"):
            path.symlink_to(target)
            assert "is a link" in refusal(me.run("--home", "kept", "true"))
            path.unlink()
        moved.rename(path)
    assert visits(me, "--home", "kept") == 2


def test_a_restart_gets_into_a_home_that_the_last_attempt_closed(account):
    script = f"[ $({COUNT}) = 2 ] || ! chmod 0 ~"
    succeeded(account.run_shell(script, "--home", "kept", "--restart", "on-crash", "--backoff", "0"))


def mint(account, *words):
    return {"AGENT_RUN_TOKEN": succeeded(account.ctl("token", *words))}


def test_a_token_allows_only_the_home_that_it_was_given(me):
    without, given = mint(me, "mint", *CODING), mint(me, "mint", *CODING, "--home", "caches")
    assert [visits(me, env=given) for _ in range(2)] == [1, 2]
    assert visits(me, "--home", "throwaway", env=given) == visits(me, env=without) == 1
    refused = [
        (without, ("--home", "caches")),
        (without, ("--home", "project")),
        (given, ("--home", "other")),
        (given, ("--tenant", "acme")),
    ]
    for token, options in refused:
        assert "does not allow the home" in refusal(me.run(*options, "true", env=token))
    assert [home["name"] for home in me.ctl_json("homes")] == ["caches"]


def test_attenuating_a_token_gains_no_home(me):
    file = me.write(me.outside / "token", succeeded(me.ctl("token", "mint", *CODING, "--home", "caches")))
    for options in (("--home", "other"), ("--home", "caches", "--tenant", "acme")):
        assert "does not allow the home" in refusal(me.ctl("token", "attenuate", file, *options))
    for options in (("--home", "throwaway"), ("--tenant", "acme")):
        narrow = mint(me, "attenuate", file, *options)
        assert "does not allow the home" in refusal(me.run("--home", "caches", "true", env=narrow))
    assert [visits(me, env=mint(me, "attenuate", file, "--ttl", "1h")) for _ in range(2)] == [1, 2]


def test_a_sub_agent_can_have_only_its_parents_home(me, backend):
    visits(me, "--home", "other")
    script = """
        echo parent > ~/note
        agent-run --home project --agent helper cat "$HOME/note"
        agent-run cat "$HOME/note" 2>/dev/null || echo unseen
        agent-run --home other true 2>&1 || :
        agent-run --grant "read:$HOME" true 2>&1 || :
    """
    options = (*backend, "--grant", "delegate")
    lines = succeeded(me.run_shell(script, *options, "--home", "project")).splitlines()
    assert lines[:2] == ["parent", "unseen"]
    assert "cannot have the home other" in lines[2] and "cannot have the grant read" in lines[3]
    assert "cannot have the home" in me.run_shell("agent-run --home project true", *options).stderr


def test_homes_that_were_moved_to_another_disk_are_still_hidden(me, backend):
    succeeded(me.run_shell(f"echo {SECRET} > ~/login", "--home", "theirs"))
    (me.state / "v1/homes").rename(me.outside / "homes")
    (me.state / "v1/homes").symlink_to(me.outside / "homes")
    read = f"open('{home_of(me, 'theirs')}/login').read()"
    options = (*backend, "--grant", f"read:{me.outside}")
    assert me.errno_of(read, *options, "--home", "theirs") == "OK"
    assert me.errno_of(read, *options, "--home", "mine") in ("ENOENT", "EACCES")


def test_a_grant_that_the_homes_own_files_stand_in_front_of_is_mentioned(me):
    me.write(me.home / "data/file", "")
    options = ("--home", "kept", "--grant", f"write:{me.home}/data")
    succeeded(me.run_shell("mkdir ~/data; touch ~/data/own", "--home", "kept"))
    assert f"~/data is not your {me.home}/data" in me.run_shell("mv ~/data ~/aside", *options).stderr
    done = me.run_shell("ls ~/data", *options)
    assert (done.stdout, done.stderr) == ("file\n", "")


LINK = """
import errno, multiprocessing, os, pty, tty
def outcome(call, old, new):
    try:
        return call(old, new) or "OK"
    except OSError as error:
        return errno.errorcode[error.errno]
home, here = os.environ["HOME"], os.getcwd()
for top in (home, here):
    os.makedirs(f"{top}/folder"), open(f"{top}/file", "w").close()
    print(outcome(os.link, f"{top}/file", f"{top}/folder/file"))
for old, new in ((home, here), (here, home)):
    print(outcome(os.link, f"{old}/file", f"{new}/link"), outcome(os.rename, f"{old}/folder", f"{new}/moved"))
tty.setraw(pty.openpty()[1]), multiprocessing.Lock()
"""


def test_no_file_is_both_in_a_home_and_on_the_host(account, backend):
    is_enforceable = "landlock" not in backend or landlock_rules.abi() >= 5
    done = account.run_python(LINK, *CODING, *backend, "--home", "kept")
    assert succeeded(done).split() == ["OK"] * 2 + ["EXDEV" if is_enforceable else "OK"] * 4


@pytest.mark.parametrize(("abi", "warnings"), [("4", 1), ("5", 0)])
def test_a_kernel_that_cannot_keep_a_home_apart_is_warned_of(me, abi, warnings):
    done = me.run("--isolation", "landlock", "--home", "kept", "true", env={"OLDER_LANDLOCK_ABI": abi})
    (launched,) = me.events("--type", "launched")
    assert done.stderr.count("hard-link") == len(launched["warnings"]) == warnings
